package flows

import (
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// arp answers for the gateway and the next hop; each pod adds its own answer.
func (n Node) arp(r *rules) {
	for _, subnet := range n.Subnets {
		if subnet.Addr().Is4() {
			r.answerARP(Gateway(subnet), GatewayMAC())
			r.answerARP(NextHop(subnet.Addr()), NextHopMAC())
		}
	}
	probes := of.Where(arpPackets, of.ARPSpa.Addr(netip.IPv4Unspecified()))
	r.drop(tableARP, priorityHigh, probes, dropUnanswered)
	r.drop(tableARP, priorityMiss, everything, dropUnanswered)
}

// answerARP turns a request for addr into the reply. The owner's announcement
// gets none, since it would take that for a conflict.
func (r *rules) answerARP(addr netip.Addr, mac of.MAC) {
	const request, reply = 1, 2
	r.drop(tableARP, priorityHigh, of.Where(arpPackets, of.ARPSpa.Addr(addr), of.ARPTpa.Addr(addr)), dropUnanswered)
	r.add(tableARP, priorityNormal, of.Where(arpPackets, of.ARPOp.Is(request), of.ARPTpa.Addr(addr)), of.Do(
		of.Move(of.EthSrc, of.EthDst),
		of.Set(of.EthSrc.MAC(mac)),
		of.Set(of.ARPOp.Is(reply)),
		of.Move(of.ARPSha, of.ARPTha),
		of.Set(of.ARPSha.MAC(mac)),
		of.Move(of.ARPSpa, of.ARPTpa),
		of.Set(of.ARPSpa.Addr(addr)),
		of.Output(of.PortIngress),
	))
}
