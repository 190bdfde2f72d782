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
	n.services(r)
	n.hairpin(r)
	n.route(r)
	r.add(tableEgressPolicy, priorityMiss, everything, of.Goto(tableIngressPolicy))
	r.add(tableIngressPolicy, priorityMiss, everything, of.Goto(tableCommit))
	n.commit(r)
	n.output(r)
	n.copies(r)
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
	n.tooBig(r)
	return r.flows
}

// TunnelFlows returns those of Flows that name the tunnel port.
func (n Node) TunnelFlows() []of.Flow {
	return WirePort{Node: n, Wire: WireTunnel, Port: n.TunnelPort}.Flows()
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

func toGateway(next of.Table) of.Instructions { return of.Do(of.Set(to(sideGateway))).Goto(next) }

// route sends to the host what no pod's or peer's flow claims.
func (n Node) route(r *rules) {
	for _, subnet := range n.Subnets {
		f := familyOf(subnet.Addr())
		r.add(tableRoute, priorityHigher, of.Where(f.packets(), f.dst.Addr(Gateway(subnet))), toGateway(tableEgressPolicy))
		// Peers' pods see the clients that are routed through this host under the subnet's own address.
		toRoutedClient := of.Where(f.packets(), from(sideTunnel), f.dst.Addr(subnet.Addr()))
		r.add(tableRoute, priorityHigher, toRoutedClient, toGateway(tableCommit))
		r.drop(tableRoute, priorityHigh, of.Where(f.packets(), f.dst.Prefix(subnet)), dropNoRoute)
	}
	r.add(tableRoute, priorityLow, of.Where(from(sidePod)), toGateway(tableEgressPolicy))
	r.drop(tableRoute, priorityMiss, everything, dropNoRoute)
}

// output delivers to pods. The gateway and the tunnel add flows of their own.
func (n Node) output(r *rules) {
	r.add(tableOutput, priorityNormal, of.Where(to(sidePod)), of.Do(of.Set(of.EthSrc.MAC(GatewayMAC())), of.OutputTo(regPort)))
	r.drop(tableOutput, priorityMiss, everything, dropNoRoute)
}
