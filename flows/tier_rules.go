package flows

import (
	"net/netip"
	"slices"

	of "github.com/plait-net/plait/ovs/openflow"
)

// TierMatch is a rule with its ports. It is a conjunction of its subjects, its peers and those ports.
type TierMatch struct {
	TierRule
	// Ports is empty to match every protocol, and where each subject or peer brings its own.
	Ports []Ports
}

// TierFlows collects some of the flows of the tiers' rules. Rules of one tier and priority share the
// flow for a match, so one TierFlows must get all their uses of it, and all of one rule's in a row.
type TierFlows struct {
	families []*family
	clauses  clauses
	verdicts rules
	// added has the rules that AddRule has had.
	added map[TierRule]bool
}

// NewTierFlows takes the node's subnets, and leaves out the flows for an address family that it lacks.
func NewTierFlows(subnets []netip.Prefix) *TierFlows {
	t := &TierFlows{clauses: clauses{actions: map[of.Key][]of.Action{}}, added: map[TierRule]bool{}}
	for _, subnet := range subnets {
		t.families = append(t.families, familyOf(subnet.Addr()))
	}
	return t
}

// Flows returns all that were added.
func (t *TierFlows) Flows() []of.Flow { return append(t.clauses.flows(), t.verdicts.flows...) }

// AddRule adds the flow that carries out a rule's action, and those of its ports, unless they are there.
func (t *TierFlows) AddRule(m TierMatch) {
	if t.added[m.TierRule] {
		return
	}
	t.added[m.TierRule] = true
	t.verdicts.cookie = cookie(KindTier, uint64(m.ID()))
	t.verdicts.add(m.layout().table, m.priority(), of.Where(of.ConjID.Is(uint64(m.ID()))), m.verdict())
	for _, f := range t.families {
		for terms := range portTerms(m.Ports) {
			t.add(m, clausePorts, of.Where(append(terms, f.packets())...))
		}
	}
}

// AddEverySubject has a rule hold for all pods that have a gate.
func (t *TierFlows) AddEverySubject(m TierMatch) { t.add(m, clausePods, of.Where(state(0, 0))) }

// AddSubject has a rule hold for a local address. With ports, it holds only for those.
func (t *TierFlows) AddSubject(m TierMatch, addr netip.Addr, ports ...Ports) {
	if len(ports) == 0 {
		t.add(m, clausePods, m.Direction.pod(addr))
	}
	for terms := range portTerms(ports) {
		t.add(m, clausePods, m.Direction.pod(addr, terms...))
	}
}

// AddPeer makes the pods of an identity peers of a rule. With ports, they are so only for those.
func (t *TierFlows) AddPeer(m TierMatch, id Identity, ports ...Ports) {
	if len(ports) == 0 {
		t.add(m, clausePeers, of.Where(id.terms()...))
	}
	for terms := range portTerms(ports) {
		for _, f := range t.families {
			t.add(m, clausePeers, of.Where(slices.Concat(id.terms(), terms, []of.Term{f.packets()})...))
		}
	}
}

// AddNetwork makes a range of addresses a peer of a rule.
func (t *TierFlows) AddNetwork(m TierMatch, network netip.Prefix) {
	if slices.Contains(t.families, familyOf(network.Addr())) {
		t.add(m, clausePeers, m.Direction.peer(network))
	}
}

func (t *TierFlows) add(m TierMatch, clause uint8, match of.Match) {
	flow := of.Flow{Table: m.layout().table, Priority: m.priority(), Cookie: KindTier.Cookie(), Match: match}
	t.clauses.join(flow, of.Conjunction(m.ID(), clause, clauseCount(m.Ports)))
}
