// Package flows is Plait's OpenFlow pipeline: plain state in, flows out.
// docs/architecture.md walks through the tables.
package flows

import (
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// The tables, in packet order. The gaps leave room for more. Until it has read the API, an agent keeps the flows of
// Services and policies that it finds, so the tables which those are in or lead to must keep their numbers.
// So must those in which conntrack continues: the datapath's cached flows lead there for a moment after a commit.
const (
	tableClassify        of.Table = 0
	tableGuard           of.Table = 10
	tableARP             of.Table = 20
	tableTrack           of.Table = 30
	tableSteer           of.Table = 35
	tableService         of.Table = 36
	tableAffinity        of.Table = 37
	tableSlot            of.Table = 38
	tableEndpoint        of.Table = 39
	tableRoute           of.Table = 40
	tableEgressPolicy    of.Table = 50
	tableEgressPeer      of.Table = 51
	tableEgressAdmin     of.Table = 52
	tableEgressBaseline  of.Table = 53
	tableIngressPolicy   of.Table = 60
	tableIngressPeer     of.Table = 61
	tableIngressAdmin    of.Table = 62
	tableIngressBaseline of.Table = 63
	tableCommit          of.Table = 70
	tableCollision       of.Table = 75
	tableOutput          of.Table = 80
	tableAudit           of.Table = 85
	tableCopy            of.Table = 90
)

// Tables returns the name of each table.
func Tables() map[of.Table]string {
	return map[of.Table]string{
		tableClassify:        "Classify",
		tableGuard:           "Guard",
		tableARP:             "ARP",
		tableTrack:           "Track",
		tableSteer:           "Steer",
		tableService:         "Service",
		tableAffinity:        "Affinity",
		tableSlot:            "Slot",
		tableEndpoint:        "Endpoint",
		tableRoute:           "Route",
		tableEgressPolicy:    "EgressPolicy",
		tableEgressPeer:      "EgressPeer",
		tableEgressAdmin:     "EgressAdmin",
		tableEgressBaseline:  "EgressBaseline",
		tableIngressPolicy:   "IngressPolicy",
		tableIngressPeer:     "IngressPeer",
		tableIngressAdmin:    "IngressAdmin",
		tableIngressBaseline: "IngressBaseline",
		tableCommit:          "Commit",
		tableCollision:       "Collision",
		tableOutput:          "Output",
		tableAudit:           "Audit",
		tableCopy:            "Copy",
	}
}

// Priorities. Flows of one table that can match the same packet never share one.
const (
	priorityMiss     = 0
	priorityLow      = 50
	priorityNormal   = 100
	priorityRaised   = 125
	priorityHigh     = 150
	priorityHigher   = 200
	priorityOverride = 250
	// These are above all others in the Output table.
	prioritySize   = 260
	priorityTooBig = 270
	// priorityCopy is above all others in the Commit table.
	priorityCopy = 275
	// priorityLongestPrefix is that of a prefix of length 0. Each further bit adds one.
	priorityLongestPrefix = 300
	// The tiers' flows in the NetworkPolicies' tables are above all others there.
	priorityBaselineGate = 500
	priorityAdminGate    = 510
	priorityDenial       = 520
	priorityTierHost     = 530
	priorityTierFragment = 540
	priorityTierReply    = 550
)

// Registers.
const (
	regFrom = of.Reg0 // the side that the packet came from
	regTo   = of.Reg1 // the side that it leaves by
	regPort = of.Reg2 // the port of the pod that it is for
	// Until Route, that register holds the Wire that the packet came by, unless that is a tunnel.
	regEntry = of.Reg2

	// The number of the longest prefix of an ExceptBlock that holds the packet's source or destination.
	regSourceBlock      = of.Reg3
	regDestinationBlock = of.Reg4

	regPoolSize   = of.Reg5 // how many endpoints its frontend has
	regEndpoint   = of.Reg6 // its slot, and then the index of its endpoint
	regRemembered = of.Reg7 // the key of the endpoint that its client had last, or 0

	regReason = of.Reg8 // the Drop for which it is dropped, or would be
	regTopic  = of.Reg9 // the Topic for which it is copied

	regSize = of.Reg10 // whether it fits its SizeLimit

	// The ids of the rules that it has met, or 0.
	regEgressAdmin    = of.Reg11
	regIngressAdmin   = of.Reg12
	regEgressRule     = of.Reg13
	regIngressRule    = of.Reg14
	regEgressBaseline = of.Reg15
	// Services are done with the following by then. They mean nothing until a gate has led it into the tiers.
	regIngressBaseline = of.Reg5
	// The Identity of its peer.
	fieldIdentity   = of.Metadata
	regWorkloadHigh = of.Reg6
	regWorkloadLow  = of.Reg7
)

// side is a kind of port.
type side uint64

const (
	sidePod side = 1 + iota
	sideGateway
	sideTunnel
	// sideSender is the pod that the packet came from.
	sideSender
	// firstWireSide plus a Wire stands for that wire in regTo. Packets from any wire come from sideTunnel.
	firstWireSide side = 0x10
)

func from(s side) of.Term { return regFrom.Is(uint64(s)) }
func to(s side) of.Term   { return regTo.Is(uint64(s)) }

// Zone is the conntrack zone of the pipeline.
const Zone of.Zone = 0x706c

// origin is a connection's conntrack mark. Connections outlive the agent, so the values are fixed.
type origin uint64

const (
	originDirect    origin = 0 // opened by a pod, here or on a peer
	originGateway   origin = 1 // opened through the host, which may have translated it
	originUnknown   origin = 2 // first seen in mid-stream
	originService   origin = 3 // opened by a pod here, translated by the switch, and allowed by policy
	originHairpin   origin = 4 // the second half of such a connection that leads to the same pod
	originUnjudged  origin = 5 // the same as originService, until policy has allowed it
	originNoService origin = 6 // opened by a pod here, to what was no frontend while the switch had them all
)

// IsCall reports whether a conntrack entry in Zone with that mark stands for a connection of its own.
// The others are calls to a Service that policy has not allowed, and the second halves of pods' calls to themselves.
func IsCall(mark uint32) bool { return origin(mark) != originUnjudged && origin(mark) != originHairpin }

func marked(o origin) of.Term { return of.CTMark.Is(uint64(o)) }

// tunnelID is the VNI or GRE key of the overlay.
const tunnelID = 1

// GatewayMAC returns the gateway port's address, which is the same on every node.
func GatewayMAC() of.MAC { return of.MAC{0x0e, 0x00, 0, 0, 0, 1} }

// NextHopMAC returns the address under which the host sees the switch.
func NextHopMAC() of.MAC { return of.MAC{0x0e, 0x00, 0, 0, 0, 2} }

// NextHop returns the neighbour through which the host routes to dst. No device
// has that address: it stands for the switch.
func NextHop(dst netip.Addr) netip.Addr {
	if dst.Is4() {
		return netip.AddrFrom4([4]byte{169, 254, 1, 1})
	}
	return netip.AddrFrom16([16]byte{0: 0xfe, 1: 0x80, 13: 1, 15: 1})
}

// Gateway returns the gateway's address in a node's subnet.
func Gateway(subnet netip.Prefix) netip.Addr { return subnet.Addr().Next() }

// PodMAC returns the address of the pod whose first IP address is addr. Because
// it follows from addr, no neighbour cache goes stale when addr passes to another pod.
func PodMAC(addr netip.Addr) of.MAC {
	b := addr.As16()
	if addr.Is4() {
		return of.MAC{0x0e, 0x04, b[12], b[13], b[14], b[15]}
	}
	return of.MAC{0x0e, 0x06, b[12], b[13], b[14], b[15]}
}

// family has the fields that differ between IPv4 and IPv6.
type family struct {
	ethType                  uint64
	src, dst, tunSrc, tunDst of.Field
}

var (
	ipv4 = &family{of.EthTypeIPv4, of.IPv4Src, of.IPv4Dst, of.TunIPv4Src, of.TunIPv4Dst}
	ipv6 = &family{of.EthTypeIPv6, of.IPv6Src, of.IPv6Dst, of.TunIPv6Src, of.TunIPv6Dst}

	families = []*family{ipv4, ipv6}
)

// multicast has the destinations that stand for more than one host.
var multicast = []netip.Prefix{
	netip.MustParsePrefix("224.0.0.0/4"), netip.MustParsePrefix("255.255.255.255/32"), netip.MustParsePrefix("ff00::/8"),
}

// loopback is IPv4's alone. No setting makes a host accept IPv6's from a link.
var loopback = netip.MustParsePrefix("127.0.0.0/8")

func familyOf(addr netip.Addr) *family {
	if addr.Is4() {
		return ipv4
	}
	return ipv6
}

func (f *family) packets() of.Term { return of.EthType.Is(f.ethType) }

var arpPackets = of.EthType.Is(of.EthTypeARP)

// rules collects the flows of one cookie.
type rules struct {
	cookie of.Cookie
	flows  []of.Flow
}

func (r *rules) add(table of.Table, priority uint16, match of.Match, do of.Instructions) {
	r.flows = append(r.flows, of.Flow{Table: table, Priority: priority, Cookie: r.cookie, Match: match, Instructions: do})
}

func (r *rules) drop(table of.Table, priority uint16, match of.Match, why Drop) {
	flow := of.Flow{Table: table, Priority: priority, Cookie: cookie(KindDrop, uint64(why)), Match: match}
	flow.Instructions = why.instructions()
	r.flows = append(r.flows, flow)
}
