package flows

import (
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// Wire is a port by which packets go to peers. Whichever it is, they meet the same tables on their way.
// The flows that an agent finds hold these values, so they are fixed.
type Wire uint8

// The wires. WireTunnel is that of Node.TunnelPort, and the three values after it are for further tunnels.
const (
	WireTunnel Wire = 0
	// WireFlannel is a tunnel too, but each peer's flow picks the source of its packets.
	WireFlannel Wire = 4
	// WireDirect leads to the node's own link, and WireEncrypted to WireGuard.
	WireDirect    Wire = 5
	WireEncrypted Wire = 6
)

// side is what Route puts into regTo. Each wire has its own, so that no packet takes another when its own is missing.
func (w Wire) side() side {
	if w == WireTunnel {
		return sideTunnel
	}
	return firstWireSide + side(w)
}

func (s side) isWire() bool { return s == sideTunnel || s > firstWireSide }

// entry matches, in Guard, the packets that came by a wire which is no tunnel.
func (w Wire) entry() of.Term { return regEntry.Is(uint64(w)) }

// Path is one subnet of another node, with the way to it and the ways from it. With nothing
// but its Peer set, it has that Peer's flows.
type Path struct {
	Peer
	// Wire is the one that packets are sent by.
	Wire Wire
	// MAC is the peer's own, for WireDirect and AdmitsDirect, or that of its VXLAN device, for WireFlannel.
	MAC of.MAC
	// Source is this node's end of WireFlannel.
	Source netip.Addr
	// These say which ways the subnet's packets may come.
	RefusesTunnels, AdmitsDirect, AdmitsEncrypted bool
}

// Flows returns one flow that sends packets to the subnet, and one for each way that admits packets from it.
func (p Path) Flows() []of.Flow {
	inner := familyOf(p.Subnet.Addr())
	r := rules{cookie: PeerCookie(p.Subnet), flows: make([]of.Flow, 0, 2)}
	packets := inner.packets()
	source := inner.src.Prefix(p.Subnet)
	if !p.RefusesTunnels {
		r.add(tableGuard, priorityNormal, of.Where(packets, source, familyOf(p.Address).tunSrc.Addr(p.Address)), admit)
	}
	if p.AdmitsDirect {
		r.add(tableGuard, priorityRaised, of.Where(packets, source, WireDirect.entry(), of.EthSrc.MAC(p.MAC)), admit)
	}
	if p.AdmitsEncrypted {
		r.add(tableGuard, priorityRaised, of.Where(packets, source, WireEncrypted.entry()), admit)
	}
	r.add(tableRoute, priorityNormal, of.Where(packets, inner.dst.Prefix(p.Subnet)), p.send().Goto(tableEgressPolicy))
	return r.flows
}

// send sets the far end for every wire, since PeerOf knows a peer by it.
func (p Path) send() of.Instructions {
	outer := familyOf(p.Address)
	farEnd := of.Set(outer.tunDst.Addr(p.Address))
	switch p.Wire {
	case WireTunnel:
		return of.Do(farEnd, toTunnel)
	case WireDirect:
		return of.Do(farEnd, of.Set(of.EthDst.MAC(p.MAC)), of.Set(to(p.Wire.side())))
	case WireFlannel:
		return of.Do(farEnd, of.Set(outer.tunSrc.Addr(p.Source)), of.Set(of.EthDst.MAC(p.MAC)), of.Set(to(p.Wire.side())))
	}
	return of.Do(farEnd, of.Set(to(p.Wire.side())))
}

// PathsOf recovers the paths from the flows of a switch. Like PeerOf, it relies on no table number or priority.
func PathsOf(found []of.Flow) []Path {
	var paths []Path
	byCookie := map[of.Cookie]int{}
	for _, f := range found {
		if peer, ok := PeerOf(f); ok {
			byCookie[f.Cookie] = len(paths)
			paths = append(paths, pathOf(peer, f.Instructions))
		}
	}
	for _, f := range found {
		if i, ok := byCookie[f.Cookie]; ok {
			paths[i].readGuard(f.Match)
		}
	}
	for i, p := range paths {
		// Only encryption refuses the tunnels. Otherwise their flow has been lost.
		paths[i].RefusesTunnels = p.RefusesTunnels && p.Wire == WireEncrypted
	}
	return paths
}

func pathOf(peer Peer, send of.Instructions) Path {
	p := Path{Peer: peer, RefusesTunnels: true}
	if t, ok := send.Sets(regTo); ok && side(t.Uint()) > firstWireSide {
		p.Wire = Wire(side(t.Uint()) - firstWireSide)
	}
	if t, ok := send.Sets(of.EthDst); ok {
		p.MAC = macOf(t)
	}
	if p.Wire == WireFlannel {
		p.Source = peer.Address // of the right family, should the flow have been tampered with
	}
	if t, ok := send.Sets(familyOf(peer.Address).tunSrc); ok {
		host, _ := t.Prefix()
		p.Source = host.Addr()
	}
	return p
}

func (p *Path) readGuard(match of.Match) {
	if _, ok := match.Get(familyOf(p.Address).tunSrc); ok {
		p.RefusesTunnels = false
	}
	entry, _ := match.Get(regEntry)
	if entry == WireEncrypted.entry() {
		p.AdmitsEncrypted = true
	}
	if mac, ok := match.Get(of.EthSrc); ok && entry == WireDirect.entry() {
		p.AdmitsDirect = true
		p.MAC = macOf(mac)
	}
}

func macOf(t of.Term) (mac of.MAC) {
	for i := range mac {
		mac[len(mac)-1-i] = byte(t.Uint() >> (8 * i))
	}
	return mac
}
