package flows

import (
	"iter"
	"math/bits"
	"net/netip"
	"slices"

	of "github.com/plait-net/plait/ovs/openflow"
)

// The clauses of a conjunction. A rule without ports has only the first two.
const (
	clausePods = 1 + iota
	clausePeers
	clausePorts
)

var portFields = map[Protocol]of.Field{TCP: of.TCPDst, UDP: of.UDPDst, SCTP: of.SCTPDst}

// Bands returns over how many priorities the rules are spread: a rule's is its ID modulo
// that. Rules that share a match and a band share a flow, which has room for 4,000 of
// them. When the number changes, so do the flows of all members.
func (p Policies) Bands() int {
	const usualLoad = 2500
	return min(1+len(p.Rules)/usualLoad, priorityHigh-priorityNormal)
}

// RuleFlows returns those of Flows that match the rules' pods, and that pass what fits a whole rule.
func (p Policies) RuleFlows() []of.Flow {
	c := p.clauses()
	r := &rules{}
	for i := range p.Rules {
		rule := &p.Rules[i]
		r.cookie = cookie(KindPolicy, uint64(rule.ID))
		d := rule.Direction
		allow := of.Do(of.Set(d.ruleRegister().Is(uint64(rule.ID)))).Goto(d.next())
		r.add(d.table(), c.priority(rule), of.Where(of.ConjID.Is(uint64(rule.ID))), allow)
		for _, addr := range rule.Pods {
			c.add(rule, clausePods, d.pod(addr))
		}
	}
	return append(r.flows, c.flows()...)
}

// PortFlows returns those of Flows that match the rules' ports. Of the rules' pods, only the address families matter to them.
func (p Policies) PortFlows() []of.Flow {
	c := p.clauses()
	for i := range p.Rules {
		for _, f := range p.Rules[i].families() {
			c.addPorts(&p.Rules[i], f)
		}
	}
	return c.flows()
}

// BlockFlows returns those of Flows that match the rules' Blocks and ExceptBlocks.
// Of the rules' pods, only the address families matter to them.
func (p Policies) BlockFlows() []of.Flow {
	c := p.clauses()
	for i := range p.Rules {
		rule := &p.Rules[i]
		served := rule.families()
		for _, block := range rule.Blocks {
			if slices.Contains(served, familyOf(block.Addr())) {
				c.add(rule, clausePeers, rule.Direction.peer(block))
			}
		}
	}
	var numbering []of.Flow
	for _, d := range directions {
		numbering = append(numbering, p.addExceptBlocks(c, d)...)
	}
	return append(c.flows(), numbering...)
}

// Member returns the flows that make an address a peer of the given rules: one for each direction and band.
func (p Policies) Member(addr netip.Addr, rules []*Rule) []of.Flow {
	host := netip.PrefixFrom(addr, addr.BitLen())
	var matches [2]of.Match
	for _, d := range directions {
		matches[d] = d.peer(host)
	}
	c := p.clauses()
	for _, rule := range rules {
		c.add(rule, clausePeers, matches[rule.Direction])
	}
	return c.flows()
}

// Members yields what Member returns for each of some addresses, in less time and room.
func (p Policies) Members(addrs []netip.Addr, rules []*Rule) iter.Seq2[netip.Addr, []of.Flow] {
	return func(yield func(netip.Addr, []of.Flow) bool) {
		// The flows differ only in their match.
		pattern := p.Member(netip.IPv4Unspecified(), rules)
		for _, addr := range addrs {
			flows := slices.Clone(pattern)
			for i, flow := range flows {
				d := Ingress
				if flow.Table == Egress.table() {
					d = Egress
				}
				flows[i].Match = d.peer(netip.PrefixFrom(addr, addr.BitLen()))
			}
			if !yield(addr, flows) {
				return
			}
		}
	}
}

// families returns those in which the rule's pods have addresses.
func (r *Rule) families() (served []*family) {
	if slices.ContainsFunc(r.Pods, netip.Addr.Is4) {
		served = append(served, ipv4)
	}
	if slices.ContainsFunc(r.Pods, netip.Addr.Is6) {
		served = append(served, ipv6)
	}
	return served
}

// clauses collects the conjunctions of each match.
type clauses struct {
	bands   int
	order   []of.Flow
	actions map[of.Key][]of.Action
}

func (p Policies) clauses() *clauses {
	return &clauses{bands: p.Bands(), actions: map[of.Key][]of.Action{}}
}

func (c *clauses) priority(rule *Rule) uint16 {
	return priorityNormal + uint16(rule.ID%uint32(c.bands))
}

// add makes a match one alternative of a rule's clause. All of a rule's must be added in a row.
func (c *clauses) add(rule *Rule, clause uint8, match of.Match) {
	flow := of.Flow{Table: rule.Direction.table(), Priority: c.priority(rule), Cookie: KindPolicy.Cookie(), Match: match}
	c.join(flow, of.Conjunction(rule.ID, clause, clauseCount(rule.Ports)))
}

func clauseCount(ports []Ports) uint8 {
	if len(ports) == 0 {
		return clausePeers
	}
	return clausePorts
}

// join adds a conjunction to those of a flow.
func (c *clauses) join(flow of.Flow, action of.Action) {
	have := c.actions[flow.Key()]
	switch {
	case len(have) == 0:
		c.order = append(c.order, flow)
	case have[len(have)-1] == action:
		return // ranges of one rule may overlap
	}
	c.actions[flow.Key()] = append(have, action)
}

func (c *clauses) addPorts(rule *Rule, f *family) {
	for terms := range portTerms(rule.Ports) {
		c.add(rule, clausePorts, of.Where(append(terms, f.packets())...))
	}
}

// portTerms yields the protocol and the masked port of each match that some ranges of ports take.
func portTerms(ranges []Ports) iter.Seq[[]of.Term] {
	return func(yield func([]of.Term) bool) {
		for _, ports := range ranges {
			protocol := of.IPProto.Is(uint64(ports.Protocol))
			for port := range cover(portFields[ports.Protocol], uint64(ports.First), uint64(ports.Last)) {
				if !yield([]of.Term{protocol, port}) {
					return
				}
			}
		}
	}
}

func (c *clauses) flows() []of.Flow {
	for i, flow := range c.order {
		c.order[i].Instructions = of.Do(c.actions[flow.Key()]...)
	}
	return c.order
}

// cover yields the fewest masked values of a field that make up the range from first to last.
func cover(field of.Field, first, last uint64) iter.Seq[of.Term] {
	return func(yield func(of.Term) bool) {
		for next := first; next <= last; {
			aligned := bits.TrailingZeros64(next)
			fitting := bits.Len64(last+1-next) - 1
			size := uint64(1) << min(aligned, fitting)
			if !yield(field.Masked(next, ^(size - 1))) {
				return
			}
			next += size
		}
	}
}
