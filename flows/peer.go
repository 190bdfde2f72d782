package flows

import (
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// Peer is one subnet of another node.
type Peer struct {
	Subnet netip.Prefix
	// Address is the far end of the tunnel.
	Address netip.Addr
}

var (
	admit    = of.Goto(tableTrack)
	toTunnel = of.Set(to(sideTunnel))
)

// Flows returns the two flows that a peer's subnet costs: one admits packets
// from it, and one sends packets to it.
func (p Peer) Flows() []of.Flow { return Path{Peer: p}.Flows() }

// PeerOf recovers a peer from the flow that sends packets to it. It relies on no
// table number or priority, so it reads the pipelines of other releases too.
func PeerOf(f of.Flow) (Peer, bool) {
	if KindOf(f.Cookie) != KindPeer {
		return Peer{}, false
	}
	var p Peer
	for _, fam := range families {
		if t, ok := f.Match.Get(fam.dst); ok {
			if subnet, ok := t.Prefix(); ok {
				p.Subnet = subnet
			}
		}
		if t, ok := f.Instructions.Sets(fam.tunDst); ok {
			host, _ := t.Prefix()
			p.Address = host.Addr()
		}
	}
	return p, p.Subnet.IsValid() && p.Address.IsValid()
}
