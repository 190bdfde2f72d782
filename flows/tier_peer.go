package flows

import (
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// PeerKind says how much is known of the other end of a connection.
type PeerKind uint8

// The kinds of peer.
const (
	NoPod PeerKind = iota
	KnownPod
	// UnknownPod is an address in a pod subnet whose pod, or that pod's labels, the node has not heard of.
	UnknownPod
)

// Identity is who has an address. The tiers' rules match that, and not the address,
// so a pod that comes or goes changes no rule's flows unless it is the only one of its workload.
type Identity struct {
	Kind PeerKind
	// Namespace and Workload are hashes, of which the lowest two bits of the first are left out.
	// A workload is the pods of a namespace that have the same labels and named ports.
	Namespace, Workload uint64
}

// kindMask selects the bits of fieldIdentity that hold the kind. The others hold the namespace.
const kindMask = 3

// Flow returns the one that gives the identity to some addresses, unless a longer prefix has another.
func (id Identity) Flow(d Direction, addresses netip.Prefix) of.Flow {
	return of.Flow{
		Table:        d.peerTable(),
		Priority:     priorityLongestPrefix + uint16(addresses.Bits()),
		Cookie:       KindTier.Cookie(),
		Match:        d.peer(addresses),
		Instructions: id.assign(d),
	}
}

// SubnetIdentityFlows returns those that take each address of a peer's subnet for an
// unknown pod, but for the first two, which stand for its node.
func SubnetIdentityFlows(d Direction, subnet netip.Prefix) []of.Flow {
	node := netip.PrefixFrom(subnet.Addr(), subnet.Addr().BitLen()-1)
	if subnet.Bits() >= node.Bits() {
		return nil // it has no room for a pod
	}
	return []of.Flow{Identity{Kind: UnknownPod}.Flow(d, subnet), Identity{}.Flow(d, node)}
}

func (id Identity) assign(d Direction) of.Instructions {
	terms := id.allTerms()
	return of.Do(of.Set(terms[0]), of.Set(terms[1]), of.Set(terms[2])).Goto(tierLayouts[d][Admin].table)
}

// allTerms has one for the kind and the namespace, and two for the workload.
func (id Identity) allTerms() []of.Term {
	return []of.Term{
		fieldIdentity.Is(id.Namespace&^kindMask | uint64(id.Kind)),
		regWorkloadHigh.Is(id.Workload >> 32),
		regWorkloadLow.Is(uint64(uint32(id.Workload))),
	}
}

// terms match the identity. A hash that is zero matches any.
func (id Identity) terms() []of.Term {
	switch {
	case id.Namespace == 0:
		return []of.Term{fieldIdentity.Masked(uint64(id.Kind), kindMask)}
	case id.Workload == 0:
		return id.allTerms()[:1]
	}
	return id.allTerms()
}
