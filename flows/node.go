package flows

import (
	"net/netip"
	"slices"

	of "github.com/plait-net/plait/ovs/openflow"
)

// Node is the node that the pipeline runs on.
type Node struct {
	// Address is the source of its tunnel packets.
	Address netip.Addr
	// Subnets has at most one prefix of each family.
	Subnets                 []netip.Prefix
	GatewayPort, TunnelPort of.Port
}

// Flows returns the part of the pipeline that depends on no pod or peer.
func (n Node) Flows() []of.Flow {
	return slices.Concat(n.CoreFlows(), n.GatewayFlows(), n.TunnelFlows())
}

// CoreFlows returns those of Flows that name no port.
func (n Node) CoreFlows() []of.Flow {
	r := &rules{cookie: KindPipeline.Cookie()}
	r.drop(tableClassify, priorityMiss, everything, dropUnknownPort)
	n.guard(r)
	n.arp(r)
	n.track(r)
	n.steer(r)
	n.route(r)
	r.add(tableEgressPolicy, priorityMiss, everything, of.Goto(tableIngressPolicy))
	r.add(tableIngressPolicy, priorityMiss, everything, of.Goto(tableCommit))
	n.commit(r)
	n.output(r)
	return r.flows
}

// GatewayFlows returns those of Flows that name the gateway port.
func (n Node) GatewayFlows() []of.Flow {
	r := &rules{cookie: KindPipeline.Cookie()}
	r.add(tableClassify, priorityNormal, of.Where(inPort(n.GatewayPort)), enter(sideGateway))
	r.add(tableOutput, priorityNormal, of.Where(to(sideGateway)), of.Do(
		of.Set(of.EthSrc.MAC(NextHopMAC())),
		of.Set(of.EthDst.MAC(GatewayMAC())),
		of.Output(n.GatewayPort),
	))
	return r.flows
}

// TunnelFlows returns those of Flows that name the tunnel port.
func (n Node) TunnelFlows() []of.Flow {
	r := &rules{cookie: KindPipeline.Cookie()}
	// Tunnel packets are admitted only for our own subnets, so none can go back into the tunnel.
	for _, subnet := range n.Subnets {
		f := familyOf(subnet.Addr())
		forUs := of.Where(inPort(n.TunnelPort), of.TunID.Is(tunnelID), f.packets(), f.dst.Prefix(subnet))
		r.add(tableClassify, priorityNormal, forUs, enter(sideTunnel))
	}
	r.drop(tableClassify, priorityLow, of.Where(inPort(n.TunnelPort)), dropMisdirected)
	r.add(tableOutput, priorityNormal, of.Where(to(sideTunnel)), of.Do(
		// Peers know us by Address, whichever source our routes prefer.
		of.Set(familyOf(n.Address).tunSrc.Addr(n.Address)),
		of.Set(of.TunID.Is(tunnelID)),
		// A packet mark would pass to the outer packet, where kube-proxy's asks for masquerade.
		of.Set(of.PktMark.Is(0)),
		of.Output(n.TunnelPort),
	))
	return r.flows
}

var everything of.Match

func inPort(port of.Port) of.Term { return of.InPort.Is(uint64(port)) }

// enter notes which side a packet came from, and passes it on.
func enter(s side) of.Instructions { return of.Do(of.Set(from(s))).Goto(tableGuard) }

// guard trusts the host, and drops whatever no pod's or peer's flow vouches for.
func (n Node) guard(r *rules) {
	// Every IPv6 interface chatters on multicast, which must not count as spoofing.
	for _, group := range multicast {
		f := familyOf(group.Addr())
		r.drop(tableGuard, priorityHigher, of.Where(f.packets(), f.dst.Prefix(group)), dropMulticast)
	}
	// The host would accept these once portmap or kube-proxy has set route_localnet.
	r.drop(tableGuard, priorityHigher, of.Where(ipv4.packets(), ipv4.dst.Prefix(loopback)), dropLoopback)
	r.add(tableGuard, priorityHigh, of.Where(from(sideGateway), arpPackets), of.Goto(tableARP))
	r.add(tableGuard, priorityLow, of.Where(from(sideGateway)), of.Goto(tableTrack))
	r.drop(tableGuard, priorityLow, of.Where(from(sideTunnel)), dropUnknownPeer)
	r.drop(tableGuard, priorityMiss, everything, dropSpoofed)
}

// arp answers for the gateway and the next hop; each pod adds its own answer.
func (n Node) arp(r *rules) {
	for _, subnet := range n.Subnets {
		if subnet.Addr().Is4() {
			r.answerARP(Gateway(subnet), GatewayMAC())
			r.answerARP(NextHop(subnet.Addr()), NextHopMAC())
		}
	}
	r.drop(tableARP, priorityHigh, of.Where(arpPackets, of.ARPSpa.Addr(netip.IPv4Unspecified())), dropUnanswered) // a probe
	r.drop(tableARP, priorityMiss, everything, dropUnanswered)
}

// answerARP turns a request for addr into the reply. The owner's announcement
// gets none, since it would take that for a conflict.
func (r *rules) answerARP(addr netip.Addr, mac of.MAC) {
	const request, reply = 1, 2
	r.drop(tableARP, priorityHigh, of.Where(arpPackets, of.ARPSpa.Addr(addr), of.ARPTpa.Addr(addr)), dropUnanswered)
	r.add(tableARP, priorityNormal, of.Where(arpPackets, of.ARPOp.Is(request), of.ARPTpa.Addr(addr)), of.Do(
		of.Move(of.EthSrc, of.EthDst), of.Set(of.EthSrc.MAC(mac)),
		of.Set(of.ARPOp.Is(reply)),
		of.Move(of.ARPSha, of.ARPTha), of.Set(of.ARPSha.MAC(mac)),
		of.Move(of.ARPSpa, of.ARPTpa), of.Set(of.ARPSpa.Addr(addr)),
		of.Output(of.PortIngress)))
}

func (n Node) track(r *rules) {
	for _, subnet := range n.Subnets {
		r.add(tableTrack, priorityNormal, of.Where(familyOf(subnet.Addr()).packets()), of.Do(of.Track(Zone, tableSteer)))
	}
	r.drop(tableTrack, priorityMiss, everything, dropUnsupported)
}

// state matches tracked packets by the conntrack bits that are set and clear.
func state(set, unset uint64) of.Term {
	return of.CTState.Masked(of.CTTracked|set, of.CTTracked|set|unset)
}

func toGateway(next of.Table) of.Instructions { return of.Do(of.Set(to(sideGateway))).Goto(next) }

// midStream matches the first packet seen of a TCP connection that is open already.
func midStream(f *family, more ...of.Term) of.Match {
	const tcp, syn = 6, 0x002
	return of.Where(append(more, f.packets(), of.IPProto.Is(tcp), state(of.CTNew, 0), of.TCPFlags.Masked(0, syn))...)
}

// steer returns replies to the host if their connection came through it, so that
// kube-proxy can undo its translation. That must not require +est, which ICMP errors lack.
func (n Node) steer(r *rules) {
	r.drop(tableSteer, priorityOverride, of.Where(state(of.CTInvalid, 0)), dropInvalid)
	for _, s := range []side{sidePod, sideTunnel} {
		r.add(tableSteer, priorityNormal, of.Where(from(s), state(of.CTReply, 0), marked(originGateway)), toGateway(tableOutput))
		// The host must see both directions of these, or it finds them invalid.
		r.add(tableSteer, priorityNormal, of.Where(from(s), state(0, of.CTNew), marked(originUnknown)), toGateway(tableOutput))
	}
	r.add(tableSteer, priorityMiss, everything, of.Goto(tableRoute))
}

// route sends to the host what no pod's or peer's flow claims. That skips the
// policy tables: only the host knows where a Service's address leads.
func (n Node) route(r *rules) {
	for _, subnet := range n.Subnets {
		f := familyOf(subnet.Addr())
		r.add(tableRoute, priorityHigher, of.Where(f.packets(), f.dst.Addr(Gateway(subnet))), toGateway(tableCommit))
		// Peers' pods see the clients that are routed through this host under the subnet's own address.
		r.add(tableRoute, priorityHigher, of.Where(f.packets(), from(sideTunnel), f.dst.Addr(subnet.Addr())), toGateway(tableCommit))
		r.drop(tableRoute, priorityHigh, of.Where(f.packets(), f.dst.Prefix(subnet)), dropNoRoute)
	}
	r.add(tableRoute, priorityLow, of.Where(from(sidePod)), toGateway(tableCommit))
	r.drop(tableRoute, priorityMiss, everything, dropNoRoute)
}

// commit marks each connection with its origin, for steer.
func (n Node) commit(r *rules) {
	mark := func(o origin, more ...of.Action) of.Instructions {
		return of.Do(append([]of.Action{of.Commit(Zone, of.Set(marked(o)))}, more...)...).Goto(tableOutput)
	}
	fresh, forward := state(of.CTNew, 0), state(of.CTEstablished, of.CTReply)
	for _, subnet := range n.Subnets {
		f := familyOf(subnet.Addr())
		// A connection whose origin changes is marked again: a UDP socket may
		// talk to a pod directly, and then to the same pod through a Service.
		r.add(tableCommit, priorityNormal, of.Where(f.packets(), from(sideGateway), fresh), mark(originGateway))
		r.add(tableCommit, priorityNormal, of.Where(f.packets(), from(sideGateway), forward, marked(originDirect)), mark(originGateway))
		r.add(tableCommit, priorityHigh, of.Where(f.packets(), from(sideGateway), fresh, marked(originUnknown)), of.Goto(tableOutput))
		for _, s := range []side{sidePod, sideTunnel} {
			r.add(tableCommit, priorityNormal, of.Where(f.packets(), from(s), fresh), mark(originDirect))
			r.add(tableCommit, priorityNormal, of.Where(f.packets(), from(s), forward, marked(originGateway)), mark(originDirect))
			// The userspace datapath forgets its connections when it restarts. What
			// it then first sees may be a Service's reply, which only the host can translate.
			r.add(tableCommit, priorityHigh, midStream(f, from(s), to(sidePod)), mark(originUnknown, of.Set(to(sideGateway))))
		}
	}
	r.add(tableCommit, priorityMiss, everything, of.Goto(tableOutput))
}

// output delivers to pods. The gateway and the tunnel add flows of their own.
func (n Node) output(r *rules) {
	r.add(tableOutput, priorityNormal, of.Where(to(sidePod)), of.Do(of.Set(of.EthSrc.MAC(GatewayMAC())), of.OutputTo(regPort)))
	r.drop(tableOutput, priorityMiss, everything, dropNoRoute)
}
