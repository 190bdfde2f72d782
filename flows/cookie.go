package flows

import (
	"hash/fnv"
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// A cookie is the byte 0x70, a byte for the kind of owner, and 48 bits that tell
// owners of that kind apart. Later releases read these, so the values are fixed.
const (
	cookieMagic = 0x70
	idMask      = 1<<48 - 1
)

// KindMask selects the part of a cookie that Kind.Cookie fills.
const KindMask of.Cookie = 0xffff << 48

// Kind is a kind of owner of flows.
type Kind uint8

// The kinds of owner.
const (
	KindForeign  Kind = 0    // not a cookie of ours
	KindPipeline Kind = 1    // the flows that every node has
	KindDrop     Kind = 2    // a counted drop, identified by its Drop
	KindPeer     Kind = 3    // a peer's subnet
	KindPod      Kind = 4    // a local pod, identified by its first address
	KindPolicy   Kind = 5    // a policy's rule, identified by its id; id 0 is for what rules share
	KindAudit    Kind = 6    // a Drop that only counts
	KindOperator Kind = 0xff // added by hand, and left alone
)

// KindOf returns the kind of owner that a cookie names.
func KindOf(c of.Cookie) Kind {
	if c>>56 != cookieMagic {
		return KindForeign
	}
	return Kind(c >> 48)
}

// Cookie returns the bits that all cookies of the kind share.
func (k Kind) Cookie() of.Cookie { return cookie(k, 0) }

func cookie(k Kind, id uint64) of.Cookie {
	return cookieMagic<<56 | of.Cookie(k)<<48 | of.Cookie(id&idMask)
}

// PeerCookie returns the cookie of the flows for a peer's subnet.
func PeerCookie(subnet netip.Prefix) of.Cookie { return cookie(KindPeer, addressID(subnet.Addr())) }

// PodCookie returns the cookie of the flows for the pod whose first address is addr.
func PodCookie(addr netip.Addr) of.Cookie { return cookie(KindPod, addressID(addr)) }

// addressID is an IPv4 address itself, or a hash of an IPv6 address.
func addressID(addr netip.Addr) uint64 {
	b := addr.As16()
	if addr.Is4() {
		return uint64(b[12])<<24 | uint64(b[13])<<16 | uint64(b[14])<<8 | uint64(b[15])
	}
	h := fnv.New64a()
	h.Write(b[:])
	return h.Sum64() | 1<<47
}

// Drop is a reason why the pipeline drops packets.
type Drop uint8

// The reasons. Cookies hold them, so the values are fixed.
const (
	dropUnknownPort Drop = 1 + iota
	dropMisdirected
	dropUnknownPeer
	dropSpoofed
	dropMulticast
	dropUnanswered
	dropUnsupported
	dropInvalid
	dropNoRoute
	dropIngress
	dropEgress
	dropLoopback
)

var drops = map[Drop]struct{ name, meaning string }{
	dropUnknownPort: {"unknown_port", "it came from a port that is no pod, gateway or tunnel of this node"},
	dropMisdirected: {"misdirected", "it came through the tunnel but is not for this node's subnet"},
	dropUnknownPeer: {"unknown_peer", "it came through the tunnel from a node that does not own its source address"},
	dropSpoofed:     {"spoofed", "the pod sent it under an address or MAC that is not its own"},
	dropMulticast:   {"multicast", "multicast and broadcast are not forwarded"},
	dropUnanswered:  {"unanswered_arp", "it is an ARP packet that needs no answer, or asks for an address that nobody here has"},
	dropUnsupported: {"unsupported", "it is of a protocol or address family that this node does not carry"},
	dropInvalid:     {"invalid", "conntrack finds that it fits no connection"},
	dropNoRoute:     {"no_route", "no pod or peer has its destination address"},
	dropIngress:     {"ingress_policy", "a NetworkPolicy isolates the destination, and no rule allows this"},
	dropEgress:      {"egress_policy", "a NetworkPolicy isolates the source, and no rule allows this"},
	dropLoopback:    {"loopback", "it is for a loopback address, which only the node's own processes may call"},
}

// DropOf returns the reason that a cookie names, if it names one.
func DropOf(c of.Cookie) (Drop, bool) {
	_, known := drops[Drop(c)]
	return Drop(c), known && c == cookie(KindDrop, uint64(Drop(c)))
}

// String returns the reason's short name.
func (d Drop) String() string { return drops[d].name }

// Meaning says why such a packet is dropped.
func (d Drop) Meaning() string { return drops[d].meaning }

// AuditOf returns the reason for which a flow with that cookie would drop, if policies were enforced.
func AuditOf(c of.Cookie) (Drop, bool) {
	d, known := DropOf(cookie(KindDrop, uint64(c)))
	return d, known && KindOf(c) == KindAudit
}

// RuleOf returns the id of the rule that a cookie names, or 0.
func RuleOf(c of.Cookie) uint32 {
	if KindOf(c) != KindPolicy {
		return 0
	}
	return uint32(c)
}
