package flows

import (
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// A pod that a Service leads to itself must see another source address, or its answer would never leave it.
// Such a connection is therefore tracked twice: once to translate its destination, and once to give it the
// gateway's address. Both are in the one zone, so that the second never takes a port which the host is using.

// hairpinRoute sends both directions of a pod's connection to itself past all policies.
func (r *rules) hairpinRoute(port of.Port, addr netip.Addr, mac of.MAC) {
	f := familyOf(addr)
	toItself := of.Where(inPort(port), f.packets(), f.dst.Addr(addr))
	r.add(tableRoute, priorityOverride, toItself, of.Do(of.Set(of.EthDst.MAC(mac)), of.Set(to(sideSender))).Goto(tableCommit))
}

// hairpin adds the second translation, and its reverse.
func (n Node) hairpin(r *rules) {
	for _, subnet := range n.Subnets {
		f := familyOf(subnet.Addr())
		first := of.Where(f.packets(), to(sideSender), marked(originUnjudged))
		r.add(tableCommit, priorityOverride, first, of.Do(of.CommitThen(Zone, tableCommit, of.Set(marked(originService)))))

		requests := of.Where(f.packets(), to(sideSender), state(0, of.CTReply), marked(originService))
		asGateway := of.CommitThen(Zone, tableOutput, of.SourceNAT(Gateway(subnet)), of.Set(marked(originHairpin)))
		r.add(tableCommit, priorityOverride, requests, of.Do(of.ClearConntrack(), asGateway))

		replies := of.Where(f.packets(), state(of.CTReply, 0), marked(originHairpin))
		r.add(tableSteer, priorityNormal, replies, of.Do(of.ClearConntrack(), of.TrackNAT(Zone, tableRoute)))
	}
	r.add(tableOutput, priorityNormal, of.Where(to(sideSender)), of.Do(
		of.Set(of.EthSrc.MAC(GatewayMAC())),
		of.Output(of.PortIngress),
	))
}
