package flows

import (
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// Direction is the way that a connection goes, seen from a pod of this node.
type Direction uint8

// The directions.
const (
	Ingress Direction = iota
	Egress
)

var directions = []Direction{Ingress, Egress}

func (d Direction) String() string {
	if d == Ingress {
		return "ingress"
	}
	return "egress"
}

// Drop returns the reason for which NetworkPolicies drop packets in that direction.
func (d Direction) Drop() Drop {
	if d == Ingress {
		return dropIngress
	}
	return dropEgress
}

// TierDrop is Drop for ClusterNetworkPolicies.
func (d Direction) TierDrop() Drop {
	if d == Ingress {
		return dropIngressTier
	}
	return dropEgressTier
}

func (d Direction) peerTable() of.Table {
	if d == Ingress {
		return tableIngressPeer
	}
	return tableEgressPeer
}

// ruleRegister gets the id of the NetworkPolicy's rule that allows a packet.
func (d Direction) ruleRegister() of.Field {
	if d == Ingress {
		return regIngressRule
	}
	return regEgressRule
}

func (d Direction) table() of.Table {
	if d == Ingress {
		return tableIngressPolicy
	}
	return tableEgressPolicy
}

// next returns the table after the direction's.
func (d Direction) next() of.Table {
	if d == Ingress {
		return tableCommit
	}
	return tableIngressPolicy
}

// pass sends a packet on from the direction's table.
func (d Direction) pass() of.Instructions { return of.Goto(d.next()) }

// audit is pass for a packet that would be dropped. The Audit table may copy it first.
func (d Direction) audit(why Drop) of.Instructions {
	return of.Do(of.Set(why.term()), of.Resubmit(tableAudit)).Goto(d.next())
}

// pod matches the local pod's end of a packet, and more terms.
func (d Direction) pod(addr netip.Addr, more ...of.Term) of.Match {
	f := familyOf(addr)
	field := f.src
	if d == Ingress {
		field = f.dst
	}
	return of.Where(append([]of.Term{f.packets(), field.Addr(addr)}, more...)...)
}

// peer matches the other end, and more terms.
func (d Direction) peer(block netip.Prefix, more ...of.Term) of.Match {
	f := familyOf(block.Addr())
	field := f.dst
	if d == Ingress {
		field = f.src
	}
	return of.Where(append([]of.Term{f.packets(), field.Prefix(block)}, more...)...)
}

// blockRegister holds the number of the other end's prefix.
func (d Direction) blockRegister() of.Field {
	if d == Ingress {
		return regSourceBlock
	}
	return regDestinationBlock
}
