package overlay

import (
	"net/netip"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/hello"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/plan"
)

// Self is this node, as far as a path depends on it.
type Self struct {
	Underlay host.Underlay
	// Tunnel is the one that it wants to be reached by, and Open has all its tunnels.
	Tunnel config.Encapsulation
	Open   plan.Tunnels
	// Usable has those that work, and that it has announced it may send by.
	Usable  cluster.Tunnels
	Flannel cluster.Flannel
}

// Peer is one subnet of another node.
type Peer struct {
	*cluster.Node
	Subnet netip.Prefix
	// LastTunnel is the one that it has been reached by so far, if any.
	LastTunnel config.Encapsulation
	// Direct and Encrypted say how far this node has moved onto each of those wires, towards the subnet.
	Direct, Encrypted Agreement
}

// Agreement is a stage on a wire. The zero value is for a wire that one of the two nodes lacks.
type Agreement struct {
	Shared bool
	Stage  hello.Stage
}

// Path is the way to a peer's subnet, and the ways from it.
type Path struct {
	flows.Path
	// Tunnel is the one that is used, or that would be without a better wire.
	Tunnel config.Encapsulation
	// MTU is the size of the largest packet that arrives.
	MTU int
}

// Choose returns the path to a peer. It prefers WireGuard, then the link that the two share, and then a tunnel.
func Choose(self Self, peer Peer, settings config.Settings) Path {
	path := Path{Path: flows.Path{Peer: flows.Peer{Subnet: peer.Subnet, Address: peer.Underlay}}}
	if settings.MigrateFrom == config.Flannel && peer.RunsFlannel() {
		return asFlannel(self, peer, path)
	}
	path.Tunnel = chooseTunnel(self, peer.Node, peer.LastTunnel)
	path.Wire, _ = self.Open.Wire(path.Tunnel)
	overhead := path.Tunnel.Overhead(peer.Underlay)

	path.AdmitsEncrypted = peer.Encrypted.Shared
	path.RefusesTunnels = peer.Encrypted.Stage == hello.Exclusive
	if peer.Direct.Shared && !path.RefusesTunnels {
		path.AdmitsDirect = true
		path.MAC = peer.Offered().MAC
	}
	switch {
	case peer.Encrypted.Stage >= hello.Sending:
		path.Wire = flows.WireEncrypted
		overhead = config.WireGuardOverhead(peer.Underlay)
	case peer.Direct.Stage >= hello.Sending:
		path.Wire = flows.WireDirect
		overhead = 0
	}
	path.MTU = narrowest(peer, self.Underlay.MTU-overhead)
	return path
}

// chooseTunnel returns the peer's own tunnel once that is safe, and until then another that the peer still has open.
func chooseTunnel(self Self, peer *cluster.Node, last config.Encapsulation) config.Encapsulation {
	own, announced := tunnelOf(peer)
	if !announced {
		return self.Tunnel
	}
	if self.Usable.Has(own) {
		return own
	}
	receives := peer.Offered().Receives
	for _, tunnel := range self.Usable {
		if receives.Has(tunnel) {
			return tunnel
		}
	}
	// The peer has withdrawn this one before it saw our announcement of it, and will keep it open.
	if self.Usable.Has(last) {
		return last
	}
	// No way is safe, as between a node that has just joined and the others. Any that may work is better than none.
	if _, open := self.Open.Wire(own); open {
		return own
	}
	for _, tunnel := range self.Open {
		if receives.Has(tunnel) {
			return tunnel
		}
	}
	return self.Tunnel
}

// tunnelOf returns the tunnel that a node has announced, if it has.
func tunnelOf(n *cluster.Node) (config.Encapsulation, bool) {
	if n.Tunnel == "" {
		return config.Encapsulation{}, false
	}
	tunnel, err := config.ParseEncapsulation(n.Tunnel)
	return tunnel, err == nil
}

// asFlannel sends what a flannel device expects, between the addresses that flannel knows the two nodes by.
func asFlannel(self Self, peer Peer, path Path) Path {
	far := peer.Flannel.End(peer.Subnet)
	path.Wire = flows.WireFlannel
	path.Tunnel = config.FlannelVXLAN
	path.MAC = far.MAC
	path.Source = self.Underlay.Address
	if near := self.Flannel.End(peer.Subnet); sameFamily(near.Address, far.Address) {
		path.Source = near.Address
	}
	if sameFamily(path.Source, far.Address) {
		path.Address = far.Address
	}
	path.MTU = narrowest(peer, self.Underlay.MTU-path.Tunnel.Overhead(path.Address))
	return path
}

func sameFamily(a, b netip.Addr) bool { return a.IsValid() && a.BitLen() == b.BitLen() }

// narrowest lowers an MTU to what the peer's pods take. That also allows for a peer whose link has a lower MTU than ours.
func narrowest(peer Peer, mtu int) int {
	for _, announced := range []int{peer.MTU, peer.Offered().SmallestMTU} {
		if announced > 0 {
			mtu = min(mtu, announced)
		}
	}
	if peer.Subnet.Addr().Is6() {
		return max(mtu, config.MinIPv6MTU)
	}
	return max(mtu, config.MinIPv4MTU)
}

// offersDirect reports whether a peer takes packets without a tunnel, on a link that this node is on too.
func offersDirect(self Self, peer *cluster.Node) bool {
	return peer.Offered().MAC != openflow.MAC{} && self.Underlay.Network.Contains(peer.Underlay)
}
