package inspect

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// flannelWire is what a peer's flow puts into reg1 for flows.WireFlannel, which shares its port with a tunnel.
const flannelWire = "0x14"

// crossing says how a packet that leaves by a wire goes to the peer.
func (n *node) crossing(port string, hits []hit) Crossing {
	c := Crossing{Via: n.pathThrough(port)}
	for _, h := range hits {
		if h.sets("reg1") == flannelWire {
			c.Via = api.PathFlannel
		}
		if mac := h.sets("eth_src"); mac != "" && port == api.Direct {
			c.SourceMAC = mac
		}
		if mac := h.sets("eth_dst"); mac != "" && port == api.Direct {
			c.DestinationMAC = mac
		}
	}
	return c
}

// lostBeforeSwitch returns the leg of a packet from another node, if that does not get as far as the switch.
func (n *node) lostBeforeSwitch(p Packet) (leg Leg, isLost bool) {
	if p.Side != FromTunnel {
		return Leg{}, false
	}
	leg = Leg{Node: n.name(), Address: n.address(), Outcome: Dropped, Table: "the host", Steps: []Step{}}
	c := p.Crossing
	_, isOpen := n.wireFor(c.Via)
	status, _ := n.status() // without the agent, the MAC is taken to be right
	switch {
	case !isOpen:
		leg.Reason = fmt.Sprintf("it comes by %s, for which the switch has no port", DescribePath(c.Via))
	case c.Via == api.PathDirect && status.MAC != "" && c.DestinationMAC != status.MAC:
		leg.Reason = fmt.Sprintf("it is sent to the MAC %s, and this node has %s", c.DestinationMAC, status.MAC)
	default:
		leg.Reason = brokenForwarding(c.Via)
	}
	return leg, leg.Reason != ""
}

// brokenForwarding says why the host passes nothing between a path's port and its link. It returns "" if it should.
func brokenForwarding(via string) string {
	table, hasTable := netdevTables[via]
	if !hasTable {
		return ""
	}
	if err := nft.VerifyNetdev(table); err != nil {
		return fmt.Sprintf("%v; run plaitctl doctor", err)
	}
	return ""
}

// applyPaths adds to a leg what the tracer does not tell of the way that its packet comes or goes.
func (n *node) applyPaths(p Packet, hits []hit, leg Leg) Leg {
	switch {
	case leg.Outcome == Dropped && p.Side == FromTunnel && isRefusedByGuard(hits):
		if reason := n.whyNotAdmitted(p); reason != "" {
			leg.Reason = reason
		}
	case leg.Outcome == Tunnelled || leg.Outcome == Delivered:
		leg.MTU = n.sizeLimit(finalDestination(p, leg))
	}
	if reason := brokenForwarding(leg.Crossing.Via); reason != "" {
		return Leg{
			Node:        leg.Node,
			Address:     leg.Address,
			Outcome:     Dropped,
			Table:       "the host",
			Reason:      reason,
			Translation: leg.Translation,
			Steps:       leg.Steps,
		}
	}
	return leg
}

func finalDestination(p Packet, leg Leg) netip.Addr {
	if leg.Translation != nil {
		return leg.Translation.Backend.Addr()
	}
	return p.Destination.Addr()
}

func isRefusedByGuard(hits []hit) bool {
	return slices.ContainsFunc(hits, func(h hit) bool {
		drop, isDrop := flows.DropOf(h.cookie)
		return isDrop && drop.String() == "unknown_peer"
	})
}

// whyNotAdmitted explains the drop of a packet that a known peer has sent by a path that is closed to it.
// For any other it returns "".
func (n *node) whyNotAdmitted(p Packet) string {
	entries, _ := n.dumpKind(flows.KindPeer) // the drop's own meaning then stands
	paths := pathsOf(entries)
	i := slices.IndexFunc(paths, func(path flows.Path) bool { return path.Subnet.Contains(p.Source.Addr()) })
	if i < 0 || paths[i].Address != p.Peer {
		return ""
	}
	switch path, c := paths[i], p.Crossing; {
	case c.Via != api.PathWireGuard && path.RefusesTunnels:
		return fmt.Sprintf("it comes by %s, and this node takes only encrypted packets from that peer", DescribePath(c.Via))
	case c.Via == api.PathDirect && path.AdmitsDirect:
		return fmt.Sprintf("it comes from the MAC %s, and this node knows that peer by %s", c.SourceMAC, path.MAC)
	case c.Via == api.PathDirect || c.Via == api.PathWireGuard:
		return fmt.Sprintf("it comes by %s, which this node does not admit from that peer", DescribePath(c.Via))
	}
	return ""
}

// sizeLimit returns the MTU that the switch holds packets for an address to, or 0 if it has no such limit.
func (n *node) sizeLimit(destination netip.Addr) int {
	entries, _ := n.dumpKind(flows.KindSizeLimit) // no verdict rests on it
	for _, limit := range sizeLimitsOf(entries) {
		if limit.Destination.Contains(destination) {
			return limit.MTU
		}
	}
	return 0
}
