package probe

import (
	"strings"

	"github.com/prometheus/client_golang/prometheus"
)

var (
	probesTotal = prometheus.NewDesc("plait_peer_probes_total",
		"Probes of peers through the tunnel.", []string{"result"}, nil)
	unreachablePeers = prometheus.NewDesc("plait_unreachable_peers",
		"Peers that keep leaving this node's probes unanswered.", nil, nil)
	peerUnreachable = prometheus.NewDesc("plait_peer_unreachable",
		"1 for each of those peers.", []string{"peer"}, nil)
)

// Describe implements prometheus.Collector.
func (*Prober) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (p *Prober) Collect(out chan<- prometheus.Metric) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for r, count := range p.probes {
		out <- prometheus.MustNewConstMetric(probesTotal, prometheus.CounterValue, float64(count), string(r))
	}
	unreachable := 0
	for _, s := range p.suspects {
		if s.unreachable() {
			unreachable++
			out <- prometheus.MustNewConstMetric(peerUnreachable, prometheus.GaugeValue, 1, strings.ToValidUTF8(s.Name, "?"))
		}
	}
	out <- prometheus.MustNewConstMetric(unreachablePeers, prometheus.GaugeValue, float64(unreachable))
}
