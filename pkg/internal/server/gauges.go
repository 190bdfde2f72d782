package server

import "github.com/prometheus/client_golang/prometheus"

// statusCollector serves the status as gauges, which it reads at each scrape.
type statusCollector struct {
	server *Server
}

var agentInfo = prometheus.NewDesc("plait_info", "The agent's version and set-up.",
	[]string{"version", "tunnel", "datapath", "settings_hash"}, nil)

func (statusCollector) Describe(chan<- *prometheus.Desc) {}

func (c statusCollector) Collect(out chan<- prometheus.Metric) {
	gauge := func(name, help string, value int) {
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, nil, nil), prometheus.GaugeValue, float64(value))
	}
	deps := c.server.deps
	s := c.server.status()
	gauge("plait_ready", "1 if the node can serve new pods.", oneIf(s.Ready))
	gauge("plait_warnings", "Faults that do not keep the node from serving pods.", len(s.Warnings))
	gauge("plait_peers", "Subnets of other nodes that the switch routes to.", s.Peers)
	gauge("plait_pods", "Pods on this node.", s.Pods)
	gauge("plait_free_addresses", "How many more pods the node's subnets can hold.", s.FreeAddresses)
	gauge("plait_services", "Services that the node serves or has refused.", s.Services)
	gauge("plait_flows", "Flows that the switch should hold.", s.Flows)
	gauge("plait_settings_pending", "Changes of settings that wait for a restart or a confirmation.", len(s.Pending))
	gauge("plait_settings_refused", "1 if the settings file is invalid.", oneIf(deps.Engine.State().Settings.Refused != nil))
	gauge("plait_repair_paused", "1 while repair is paused.", oneIf(!s.PausedUntil.IsZero()))
	gauge("plait_repair_fights", "Subjects that another program keeps changing.", len(deps.Journal.Summary().Fights))
	out <- prometheus.MustNewConstMetric(agentInfo, prometheus.GaugeValue, 1, s.Version, s.Tunnel, s.Datapath, s.SettingsHash)
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}
