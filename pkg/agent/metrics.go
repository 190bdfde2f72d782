package agent

import (
	"context"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/host"
)

type metrics struct {
	registry                                             *prometheus.Registry
	batchSize, commitTime, eventToSwitch, policyToSwitch prometheus.Histogram
	repairs                                              *prometheus.CounterVec
	cni                                                  *prometheus.HistogramVec
}

func newMetrics(a *agent) *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), statusCollector{a})
	with := promauto.With(registry)
	seconds := prometheus.ExponentialBuckets(0.00025, 2, 17)
	m := &metrics{
		registry: registry,
		batchSize: with.NewHistogram(prometheus.HistogramOpts{
			Name: "plait_bundle_flow_changes", Help: "Flow changes in each bundle.", Buckets: prometheus.ExponentialBuckets(2, 4, 9),
		}),
		commitTime: with.NewHistogram(prometheus.HistogramOpts{
			Name: "plait_commit_seconds", Help: "Time that the switch takes to commit a bundle.", Buckets: seconds,
		}),
		eventToSwitch: with.NewHistogram(prometheus.HistogramOpts{
			Name: "plait_event_to_switch_seconds", Help: "Time from the oldest node event of a batch until it is committed.", Buckets: seconds,
		}),
		policyToSwitch: with.NewHistogram(prometheus.HistogramOpts{
			Name: "plait_policy_to_switch_seconds", Help: "Time from the oldest policy, pod or namespace event of a bundle until it is committed.", Buckets: seconds,
		}),
		repairs: with.NewCounterVec(prometheus.CounterOpts{
			Name: "plait_repairs_total", Help: "Outside changes that the agent undid.",
		}, []string{"subject"}),
		cni: with.NewHistogramVec(prometheus.HistogramOpts{
			Name: "plait_cni_seconds", Help: "Time that the agent takes to serve the CNI plugin.", Buckets: seconds,
		}, []string{"verb", "result"}),
	}
	// A series that starts at zero lets a rate see its first increase.
	m.repairs.WithLabelValues(subjectFlows)
	m.repairs.WithLabelValues(subjectBridge)
	m.cni.WithLabelValues("add", "ok")
	m.cni.WithLabelValues("add", "error")
	return m
}

func (m *metrics) handler() http.Handler {
	return promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4, DisableCompression: true})
}

func timed[T any](a *agent, verb string, handle func(*http.Request) (T, error)) func(*http.Request) (T, error) {
	return func(r *http.Request) (T, error) {
		start, result := time.Now(), "ok"
		value, err := handle(r)
		if err != nil {
			result = "error"
		}
		a.metrics.cni.WithLabelValues(verb, result).Observe(time.Since(start).Seconds())
		return value, err
	}
}

// statusCollector reads its values at each scrape.
type statusCollector struct {
	*agent
}

func (statusCollector) Describe(chan<- *prometheus.Desc) {}

func (c statusCollector) Collect(out chan<- prometheus.Metric) {
	gauge := func(name, help string, value int) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, nil), prometheus.GaugeValue, float64(value))
	}
	count := map[bool]int{true: 1}
	s := c.status()
	gauge("plait_ready", "1 if the node can serve new pods.", count[s.Ready])
	gauge("plait_warnings", "Faults that do not keep the node from serving pods.", len(s.Warnings))
	gauge("plait_peers", "Subnets of other nodes that the switch routes to.", s.Peers)
	gauge("plait_refused_nodes", "Nodes with a subnet that are left out of the overlay.", c.view.Refused())
	gauge("plait_pods", "Pods on this node.", s.Pods)
	gauge("plait_free_addresses", "How many more pods the node's subnets can hold.", s.FreeAddresses)
	gauge("plait_flows", "Flows that the switch should hold.", s.Flows)
	gauge("plait_settings_pending", "Changes of settings that wait for a restart or a confirmation.", len(s.Pending))
	gauge("plait_settings_refused", "1 if the settings file is invalid.", count[c.state.Load().config.Refused != nil])
	gauge("plait_repair_paused", "1 while repair is paused.", count[!s.PausedUntil.IsZero()])
	gauge("plait_repair_fights", "Subjects that another program keeps changing.", len(c.journal.Summary().Fights))
	out <- prometheus.MustNewConstMetric(
		prometheus.NewDesc("plait_info", "The agent's version and set-up.", []string{"version", "tunnel", "datapath", "settings_hash"}, nil),
		prometheus.GaugeValue, 1, s.Version, s.Tunnel, s.Datapath, s.SettingsHash)
	dropped, audited := c.drops()
	for reason, packets := range dropped {
		out <- prometheus.MustNewConstMetric(droppedPackets, prometheus.CounterValue, float64(packets), reason.String())
	}
	for reason, packets := range host.Dropped() {
		out <- prometheus.MustNewConstMetric(droppedPackets, prometheus.CounterValue, float64(packets), reason)
	}
	for reason, packets := range audited {
		out <- prometheus.MustNewConstMetric(auditedPackets, prometheus.CounterValue, float64(packets), reason.String())
	}
}

var (
	droppedPackets = prometheus.NewDesc("plait_dropped_packets_total", "Packets that were dropped.", []string{"reason"}, nil)
	auditedPackets = prometheus.NewDesc(
		"plait_audited_packets_total", "Packets that enforcing policies would drop.", []string{"reason"}, nil)
)

// drops reads the counters of the switch and the host. There are none while the switch is down.
func (a *agent) drops() (dropped, audited map[flows.Drop]uint64) {
	conn, err := a.bridge.get()
	if err != nil {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), workTime)
	defer cancel()
	count := func(kind flows.Kind, reasonOf func(openflow.Cookie) (flows.Drop, bool), inForce bool) map[flows.Drop]uint64 {
		packets := map[flows.Drop]uint64{flows.Ingress.Drop(): 0, flows.Egress.Drop(): 0}
		entries, _ := conn.Dump(ctx, kind.Cookie(), flows.KindMask)
		for _, e := range entries {
			if reason, ok := reasonOf(e.Cookie); ok {
				packets[reason] += e.Packets
			}
		}
		if inForce {
			packets[flows.Egress.Drop()] += host.Denied()
		}
		return packets
	}
	audit := a.state.Load().hostHas.audit
	return count(flows.KindDrop, flows.DropOf, !audit), count(flows.KindAudit, flows.AuditOf, audit)
}
