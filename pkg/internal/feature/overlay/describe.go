package overlay

import (
	"fmt"
	"maps"
	"net/http"
	"net/netip"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/hello"
)

func (o *overlay) listNodes(*http.Request) ([]api.Node, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	members := o.source.view.Members()
	nodes := make([]api.Node, len(members))
	for i, m := range members {
		nodes[i] = api.Node{Name: m.Name, Address: m.Underlay, Subnets: m.Subnets, Tunnel: m.Tunnel, MTU: m.MTU}
		if key := m.Offered().Key; key.Valid() {
			nodes[i].PublicKey = key.String()
		}
		switch {
		case m.Problem != nil:
			nodes[i].Problem = m.Problem.Error()
		case m.Name != o.peers.self.Name && o.paths.plan.Valid():
			for _, subnet := range m.Subnets {
				nodes[i].Paths = append(nodes[i].Paths, o.paths.describe(&m.Node, subnet))
			}
		}
	}
	return nodes, nil
}

func (p *paths) describe(node *cluster.Node, subnet netip.Prefix) api.Path {
	path := p.choose(node, subnet)
	return api.Path{
		Via:         p.via(path.Wire),
		MTU:         min(path.MTU, p.plan.LargestMTU),
		Change:      p.change(node, path),
		Unencrypted: p.isUnencrypted(path.Path),
	}
}

func (p *paths) via(wire flows.Wire) string {
	switch {
	case wire == flows.WireDirect:
		return api.PathDirect
	case wire == flows.WireEncrypted:
		return api.PathWireGuard
	case wire == flows.WireFlannel:
		return api.PathFlannel
	case int(wire) < len(p.plan.Tunnels) && p.plan.Tunnels[wire].Valid():
		return p.plan.Tunnels[wire].String()
	}
	return p.plan.Tunnel.String()
}

func (p *paths) isUnencrypted(path flows.Path) bool {
	carriesPackets := agentAddress(p.plan.Subnets, path.Subnet).IsValid()
	return p.settings.Encryption == config.WireGuard && carriesPackets && !path.RefusesTunnels
}

// change says what a path is waiting for, or is "".
func (p *paths) change(node *cluster.Node, path Path) string {
	if path.Wire == flows.WireFlannel {
		return "it still runs flannel"
	}
	if !agentAddress(p.plan.Subnets, path.Subnet).IsValid() {
		return ""
	}
	if change := p.encryptionChange(node, path); change != "" || path.Wire == flows.WireEncrypted {
		return change
	}
	if change := p.directChange(node, path); change != "" || path.Wire == flows.WireDirect {
		return change
	}
	switch own, announced := tunnelOf(node); {
	case announced && path.Tunnel != own:
		return fmt.Sprintf("moving to its tunnel %s", own)
	case announced && own != p.plan.Tunnel:
		return fmt.Sprintf("it has the tunnel %s, and this node %s", own, p.plan.Tunnel)
	}
	return ""
}

func (p *paths) encryptionChange(node *cluster.Node, path Path) string {
	n, asked := p.encrypted, p.settings.Encryption == config.WireGuard
	switch pair := n.pair(path.Subnet); {
	case !asked && (pair == nil || pair.settled(n.stance)):
		return ""
	case !asked:
		return "leaving WireGuard; waiting for its agent to follow"
	case !n.usable:
		return "this node cannot encrypt"
	case pair == nil:
		return "it offers no key"
	case !node.Offered().Key.Valid():
		return "waiting for it to announce a key"
	case pair.peerLeaves():
		return "it is turning encryption off"
	case pair.stage == hello.Admitting || pair.greet:
		return "waiting for its agent to answer through WireGuard"
	case pair.stage == hello.Sending:
		return "its plaintext is taken until it encrypts too"
	}
	return ""
}

func (p *paths) directChange(node *cluster.Node, path Path) string {
	n := p.direct
	switch pair := n.pair(path.Subnet); {
	case !n.wants && (pair == nil || pair.settled(n.stance)):
		return ""
	case !n.wants:
		return "leaving direct routing; waiting for its agent to follow"
	case !p.plan.Underlay.Network.Contains(node.Underlay):
		return ""
	case pair == nil:
		return "it does not offer direct routing"
	case pair.peerLeaves():
		return "it is turning direct routing off"
	case pair.stage == hello.Admitting:
		return "waiting for its agent to answer on the link"
	}
	return ""
}

// tally counts the peers' subnets.
type tally struct {
	byPath      map[string]int
	unencrypted int

	// These say when it was made.
	version    int
	encryption config.Encryption
}

// countPaths may be called on any goroutine.
func (o *overlay) countPaths() tally {
	o.mu.Lock()
	defer o.mu.Unlock()
	p := o.paths
	if o.tally.version == p.version && o.tally.encryption == p.settings.Encryption {
		return o.tally
	}
	t := tally{byPath: map[string]int{}, version: p.version, encryption: p.settings.Encryption}
	count := func(path flows.Path) {
		t.byPath[p.via(path.Wire)]++
		if p.isUnencrypted(path) {
			t.unencrypted++
		}
	}
	allAlike := len(p.used) == 1 && p.used[p.plan.Tunnel] && o.peers.census.flannel == 0 &&
		!p.direct.open && !p.encrypted.open && p.settings.Encryption != config.WireGuard
	switch {
	case !o.peers.loaded():
		for _, path := range p.found {
			count(path)
		}
	case allAlike:
		t.byPath[p.plan.Tunnel.String()] = o.peers.count
	case p.plan.Valid():
		for _, node := range o.source.view.Peers() {
			for _, subnet := range node.Subnets {
				count(p.choose(node, subnet).Path)
			}
		}
	}
	o.tally = t
	return t
}

// describer returns what adds the overlay's present state to a status.
func (o *overlay) describer(encryptionRefused, directRefused bool) func(*api.Status) {
	p, offer := o.paths.plan, o.wireOffer()
	peers := o.peers.count + len(o.paths.found)
	return func(status *api.Status) {
		t := o.countPaths()
		status.Peers = peers
		status.PeersByPath = maps.Clone(t.byPath)
		status.UnencryptedPeers = t.unencrypted
		if p.Valid() {
			status.Tunnel = string(p.Tunnel.Tunnel)
			status.TunnelPort = int(p.Tunnel.Port)
		}
		for _, tunnel := range p.Tunnels.All {
			status.Tunnels = append(status.Tunnels, tunnel.String())
		}
		if offer.Key.Valid() {
			status.PublicKey = offer.Key.String()
		}
		if offer.MAC != (cluster.Offer{}).MAC {
			status.MAC = offer.MAC.String()
		}
		if encryptionRefused {
			status.Settings["encryption"] = string(config.NoEncryption)
		}
		if directRefused {
			status.Settings["directRouting"] = "false"
		}
	}
}

var (
	peerPaths = prometheus.NewDesc("plait_peer_paths",
		"Subnets of other nodes, by the path that leads to them.", []string{"via"}, nil)
	unencryptedPeers = prometheus.NewDesc("plait_unencrypted_peers",
		"Subnets of other nodes with which plaintext is exchanged, although the settings ask for encryption.", nil, nil)
)

// pathMetrics is a prometheus.Collector.
type pathMetrics func() tally

func (pathMetrics) Describe(out chan<- *prometheus.Desc) {
	out <- peerPaths
	out <- unencryptedPeers
}

func (count pathMetrics) Collect(out chan<- prometheus.Metric) {
	t := count()
	out <- prometheus.MustNewConstMetric(unencryptedPeers, prometheus.GaugeValue, float64(t.unencrypted))
	for via, subnets := range t.byPath {
		out <- prometheus.MustNewConstMetric(peerPaths, prometheus.GaugeValue, float64(subnets), via)
	}
}
