package observe

import (
	"context"
	"net/netip"
	"sync/atomic"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/beat"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/ping"
	"github.com/plait-net/plait/pkg/internal/probe"
)

var overlayNodes = prometheus.NewDesc("plait_nodes", "Nodes in the overlay, this one included.", nil, nil)

// peerMonitor probes the other nodes, and counts them so that an alert can tell when an agent is missing.
type peerMonitor struct {
	prober *probe.Prober
	// latest is nil until the switch has had the flows of all nodes.
	latest atomic.Pointer[peerInputs]
}

// peerInputs is what the peers follow from.
type peerInputs struct {
	view    *cluster.View
	version int
	probing bool
}

func newPeerMonitor(registry prometheus.Registerer) *peerMonitor {
	prober := probe.New(func(ctx context.Context, to netip.Addr) (bool, error) {
		return ping.Answers(ctx, to, ping.SmallSize)
	})
	m := &peerMonitor{prober: prober}
	registry.MustRegister(m, prober)
	return m
}

// follow is called on the engine's goroutine.
func (m *peerMonitor) follow(in *engine.Inputs, result engine.Result) {
	if in.ClusterVersion != 0 && result.Programmed {
		m.latest.Store(&peerInputs{view: in.Cluster, version: in.ClusterVersion, probing: in.Settings.ProbePeers})
	}
}

func (m *peerMonitor) run(ctx context.Context) {
	var ring []probe.Peer
	var ringFrom peerInputs
	for {
		select {
		case <-ctx.Done():
			return
		case now := <-beat.Next(probe.Interval):
			if in := m.latest.Load(); in != nil && *in != ringFrom {
				ring = in.ring()
				ringFrom = *in
			}
			m.prober.Round(ctx, now, ring)
		}
	}
}

// ring returns the peers to probe. A node that is left out of the overlay has none.
func (in peerInputs) ring() []probe.Peer {
	self, err := in.view.Self()
	if !in.probing || err != nil {
		return nil
	}
	var peers []probe.Peer
	for _, member := range in.view.Members() {
		gateway := probe.Gateway(self.Subnets, member.Subnets)
		if member.RunsFlannel() {
			// flannel makes the gateway with the first pod, but always has the address before it.
			gateway = gateway.Prev()
		}
		if member.Problem == nil && member.Name != self.Name && gateway.IsValid() {
			peers = append(peers, probe.Peer{Name: member.Name, Gateway: gateway})
		}
	}
	return probe.Ring(self.Name, peers)
}

func (*peerMonitor) Describe(chan<- *prometheus.Desc) {}

func (m *peerMonitor) Collect(out chan<- prometheus.Metric) {
	if in := m.latest.Load(); in != nil {
		out <- prometheus.MustNewConstMetric(overlayNodes, prometheus.GaugeValue, float64(in.view.InOverlay()))
	}
}

// isProbe reports whether a named call is a ping from one node to another. Lists of connections leave those out.
func isProbe(call api.Call) bool {
	isPing := call.Protocol == "ICMP" || call.Protocol == "ICMPv6"
	return isPing && call.Source.Kind == api.PartyNode && call.Destination.Kind == api.PartyNode
}
