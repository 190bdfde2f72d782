package flows

import (
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// Uplink is a userspace bridge that shares the node's link with the host. The
// host keeps its addresses there and hears every packet itself, so the node stays
// reachable without OVS. The bridge only encapsulates and decapsulates.
type Uplink struct {
	Port    of.Port
	MAC     of.MAC
	Address netip.Addr
	// TunnelPort is the tunnel's UDP port, or 0 for GRE.
	TunnelPort uint16
}

// Flows returns all flows of that bridge.
func (u Uplink) Flows() []of.Flow {
	const udp, gre, icmpv6 = 17, 47, 58
	r := &rules{cookie: KindPipeline.Cookie()}
	link := inPort(u.Port)
	f := familyOf(u.Address)
	// What OVS sends enters by the port of the link that the host's route names.
	r.add(tableClassify, priorityHigh, of.Where(link, of.EthSrc.MAC(u.MAC)), of.Do(of.Output(of.PortIngress)))
	// On the way to the bridge's own port, OVS unwraps tunnel packets and learns neighbours.
	local := of.Do(of.Output(of.PortLocal))
	tunnel := of.Where(link, f.packets(), f.dst.Addr(u.Address), of.IPProto.Is(gre))
	if u.TunnelPort != 0 {
		tunnel = of.Where(link, f.packets(), f.dst.Addr(u.Address), of.IPProto.Is(udp), of.UDPDst.Is(uint64(u.TunnelPort)))
	}
	r.add(tableClassify, priorityNormal, tunnel, local)
	neighbours := of.Where(link, arpPackets)
	if u.Address.Is6() {
		neighbours = of.Where(link, f.packets(), of.IPProto.Is(icmpv6))
	}
	r.add(tableClassify, priorityNormal, neighbours, local)
	return r.flows
}
