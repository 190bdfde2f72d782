package flows

import (
	"encoding/binary"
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
	KindForeign   Kind = 0    // not a cookie of ours
	KindPipeline  Kind = 1    // the flows that every node has
	KindDrop      Kind = 2    // a counted drop, identified by its Drop
	KindPeer      Kind = 3    // a peer's subnet
	KindPod       Kind = 4    // a local pod, identified by its first address
	KindPolicy    Kind = 5    // a policy's rule, identified by its id; id 0 is for what rules share
	KindAudit     Kind = 6    // a Drop that only counts
	KindService   Kind = 7    // a Service, identified by a hash of its UID; id 0 is for what Services share
	KindLearned   Kind = 8    // a client's affinity to an endpoint, which the switch adds itself
	KindCopy      Kind = 9    // copies for the agent, identified by their meter; id 0 is for what leads to them
	KindSizeLimit Kind = 10   // the largest packet for a subnet or an address
	KindTier      Kind = 11   // a ClusterNetworkPolicy's TierRule, identified by its id; id 0 is for what rules share
	KindOperator  Kind = 0xff // added by hand, and left alone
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
		return uint64(binary.BigEndian.Uint32(b[12:]))
	}
	h := fnv.New64a()
	h.Write(b[:])
	const ipv6Bit = 1 << 47 // which no IPv4 address has
	return h.Sum64() | ipv6Bit
}

// RuleOf returns the id of the rule that a cookie names, or 0.
func RuleOf(c of.Cookie) uint32 {
	if KindOf(c) != KindPolicy {
		return 0
	}
	return uint32(c)
}
