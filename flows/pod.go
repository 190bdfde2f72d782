package flows

import (
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// Pod is a pod on this node.
type Pod struct {
	Port of.Port
	// Addresses has one or two, IPv4 first.
	Addresses []netip.Addr
}

// Flows returns the flows that let the pod send as itself, and be reached.
func (p Pod) Flows() []of.Flow { return p.flows(of.Goto(tableTrack)).flows }

// flows takes the instructions for the IP packets that the pod may send.
func (p Pod) flows(send of.Instructions) *rules {
	r := &rules{cookie: PodCookie(p.Addresses[0])}
	mac := PodMAC(p.Addresses[0])
	port := inPort(p.Port)
	ownMAC := of.EthSrc.MAC(mac)
	deliver := of.Do(of.Set(of.EthDst.MAC(mac)), of.Set(regPort.Is(uint64(p.Port))), of.Set(to(sidePod)))
	r.add(tableClassify, priorityNormal, of.Where(port), enter(sidePod))
	for _, addr := range p.Addresses {
		f := familyOf(addr)
		r.add(tableGuard, priorityNormal, of.Where(port, ownMAC, f.packets(), f.src.Addr(addr)), send)
		if addr.Is4() {
			ownARP := of.Where(port, ownMAC, arpPackets, of.ARPSha.MAC(mac), of.ARPSpa.Addr(addr))
			r.add(tableGuard, priorityNormal, ownARP, of.Goto(tableARP))
			r.answerARP(addr, mac)
		}
		r.add(tableRoute, priorityHigher, of.Where(f.packets(), f.dst.Addr(addr)), deliver.Goto(tableEgressPolicy))
		r.hairpinRoute(p.Port, addr, mac)
	}
	return r
}
