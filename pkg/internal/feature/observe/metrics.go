package observe

import (
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
)

const (
	// namespaceLabel is not "namespace", which Prometheus usually sets to that of the agent's own pod.
	namespaceLabel = "pod_namespace"
	// mostNamespaces bounds the values of the namespace label. Further ones count as otherNamespaces, which none is named.
	mostNamespaces  = 100
	otherNamespaces = "_other"
	// namespaceLife is how long a namespace keeps its series after its last drop.
	namespaceLife = time.Hour
)

// reasonForgedSource is that of the host's drops whose source address is not their sender's.
const reasonForgedSource = "forged_source"

// metrics counts drops by namespace. The counts come from the copies, since most flows that drop serve all pods.
type metrics struct {
	dropped, audited *prometheus.CounterVec
	leftOut          prometheus.Counter

	mu        sync.Mutex
	countedAt map[string]time.Time
}

func newMetrics(registry prometheus.Registerer) *metrics {
	with := promauto.With(registry)
	labels := []string{namespaceLabel, "reason"}
	return &metrics{
		dropped: with.NewCounterVec(prometheus.CounterOpts{
			Name: "plait_namespace_dropped_packets_total",
			Help: "Dropped packets of this node's pods, by the pod's namespace.",
		}, labels),
		audited: with.NewCounterVec(prometheus.CounterOpts{
			Name: "plait_namespace_audited_packets_total",
			Help: "Packets that enforcing policies would drop, as far as the agent has seen them, by the pod's namespace.",
		}, labels),
		leftOut: with.NewCounter(prometheus.CounterOpts{
			Name: "plait_copies_left_out_total",
			Help: "Packets that plaitctl watch would have shown, but for the limits on copies.",
		}),
		countedAt: map[string]time.Time{},
	}
}

// count takes any event, and the name of this node.
func (m *metrics) count(event api.Event, self string) {
	pod := event.Source
	atIngress := event.Reason == flows.Ingress.Drop().String() || event.Reason == flows.Ingress.TierDrop().String()
	if pod.Node != self || event.Reason == reasonForgedSource || atIngress {
		pod = event.Destination
	}
	namespace := pod.Namespace()
	if !isDrop(event) || pod.Node != self || namespace == "" {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, known := m.countedAt[namespace]; !known && len(m.countedAt) >= mostNamespaces {
		namespace = otherNamespaces
	}
	m.countedAt[namespace] = time.Now()
	counter := m.dropped
	if event.Verdict == api.VerdictAudited {
		counter = m.audited
	}
	counter.WithLabelValues(namespace, event.Reason).Add(float64(event.Count))
}

func (m *metrics) tick() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for namespace, at := range m.countedAt {
		if time.Since(at) > namespaceLife {
			delete(m.countedAt, namespace)
			m.dropped.DeletePartialMatch(prometheus.Labels{namespaceLabel: namespace})
			m.audited.DeletePartialMatch(prometheus.Labels{namespaceLabel: namespace})
		}
	}
}
