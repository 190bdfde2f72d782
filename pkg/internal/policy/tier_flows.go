package policy

import (
	"fmt"
	"net/netip"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
)

// Part names some flows of the cluster policies, which are made together. It has the fields of the engine's Owner.
type Part struct {
	// Kind is a noun, and Prefix tells the parts of one kind apart. It may be zero.
	Kind   string
	Prefix netip.Prefix
}

func hostPrefix(addr netip.Addr) netip.Prefix { return netip.PrefixFrom(addr, addr.BitLen()) }

// levelPart is the flows of a level that match one subject, or one peer. With neither, it is all its other flows.
type levelPart struct {
	level
	subject netip.Addr
	peer    flows.Identity
}

func (l levelPart) name() Part {
	kind := fmt.Sprintf("%s priority %d", l.tier, l.priority)
	switch {
	case l.subject.IsValid():
		return Part{Kind: kind + " for", Prefix: hostPrefix(l.subject)}
	case l.peer.Kind != flows.NoPod:
		return Part{Kind: fmt.Sprintf("%s peer %x/%x", kind, l.peer.Namespace, l.peer.Workload)}
	}
	return Part{Kind: kind}
}

// flows takes the policies of the part's level, and the node's subnets.
func (l levelPart) flows(policies []*placement, subnets []netip.Prefix) []openflow.Flow {
	t := flows.NewTierFlows(subnets)
	for _, p := range policies {
		switch {
		case l.subject.IsValid():
			p.addSubjectFlows(t, l.subject)
		case l.peer.Kind != flows.NoPod:
			for _, use := range p.peers[l.peer] {
				t.AddPeer(use.match.TierMatch, l.peer, use.ports...)
			}
		default:
			p.addOtherFlows(t)
		}
	}
	return t.Flows()
}

func (p *placement) addSubjectFlows(t *flows.TierFlows, addr netip.Addr) {
	subject, selected := p.subjects[addr]
	if !selected {
		return
	}
	for _, m := range p.matches {
		switch {
		case p.takesEverySubject(m) || !m.isFor(subject):
		case !m.namesSubjectPorts():
			t.AddSubject(m.TierMatch, addr)
		case len(m.rule.namedAmong(subject.ports)) > 0:
			t.AddSubject(m.TierMatch, addr, m.rule.namedAmong(subject.ports)...)
		}
	}
}

func (p *placement) addOtherFlows(t *flows.TierFlows) {
	for _, m := range p.inForce() {
		t.AddRule(m.TierMatch)
		if p.takesEverySubject(m) {
			t.AddEverySubject(m.TierMatch)
		}
		if m.takesEveryPeerPod() {
			t.AddPeer(m.TierMatch, flows.Identity{Kind: flows.KnownPod})
		}
		if m.Case == flows.ByDoubt {
			t.AddPeer(m.TierMatch, flows.Identity{Kind: flows.UnknownPod})
		}
		for _, network := range m.networks() {
			t.AddNetwork(m.TierMatch, network)
		}
		// These belong here since a network may be a single address too.
		for _, addr := range m.nodes {
			t.AddNetwork(m.TierMatch, hostPrefix(addr))
		}
	}
}

func (m *tierMatch) networks() []netip.Prefix {
	switch m.Case {
	case flows.ByDefault:
		return anywhere.prefixes
	case flows.ByNumber:
		return m.rule.networks
	}
	return nil
}

// flowsAt returns the part that says who has an address, in some directions.
func (x identities) flowsAt(addr netip.Addr, inUse []flows.Direction) (part Part, all []openflow.Flow) {
	if id, hasPod := x.at(addr); hasPod {
		for _, d := range inUse {
			all = append(all, id.Flow(d, hostPrefix(addr)))
		}
	}
	return Part{Kind: "the identity of", Prefix: hostPrefix(addr)}, all
}

// subnetFlows is flowsAt for the addresses of a peer's subnet that no known pod has.
func subnetFlows(subnet netip.Prefix, inUse []flows.Direction) (part Part, all []openflow.Flow) {
	for _, d := range inUse {
		all = append(all, flows.SubnetIdentityFlows(d, subnet)...)
	}
	return Part{Kind: "the unknown pods in", Prefix: subnet}, all
}
