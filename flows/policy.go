package flows

import (
	"math/bits"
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

func (d Direction) String() string { return [...]string{"ingress", "egress"}[d] }

// Drop returns the reason for which packets are dropped in that direction.
func (d Direction) Drop() Drop { return dropIngress + Drop(d) }

func (d Direction) table() of.Table { return [...]of.Table{tableIngressPolicy, tableEgressPolicy}[d] }

func (d Direction) pass() of.Instructions {
	return of.Goto([...]of.Table{tableCommit, tableIngressPolicy}[d])
}

// own matches the pod's end of a packet, and far the other.
func (d Direction) own(addr netip.Addr) of.Match {
	f := familyOf(addr)
	return of.Where(f.packets(), [...]of.Field{f.dst, f.src}[d].Addr(addr))
}

func (d Direction) far(block netip.Prefix) of.Match {
	f := familyOf(block.Addr())
	return of.Where(f.packets(), [...]of.Field{f.src, f.dst}[d].Prefix(block))
}

// HostTTL marks what the node's own processes send to its pods. Forwarding lowers
// every TTL, so nothing from elsewhere has it, and unlike a packet mark it
// survives the way into the userspace datapath.
const HostTTL = 255

// Protocol is an IP protocol with ports.
type Protocol uint8

// The protocols that policies name.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

var portFields = map[Protocol]of.Field{TCP: of.TCPDst, UDP: of.UDPDst, SCTP: of.SCTPDst}

// Ports is a range of destination ports.
type Ports struct {
	Protocol    Protocol
	First, Last uint16
}

// Rule allows connections between some of this node's pods and their peers.
type Rule struct {
	// ID is not 0, and no other rule has it.
	ID        uint32
	Direction Direction
	Pods      []netip.Addr
	// Blocks are the peers of more than one address. The others are members.
	Blocks []netip.Prefix
	// Ports is empty to allow every protocol.
	Ports []Ports
}

// Policies is what the NetworkPolicies ask of this node. A rule is a conjunction
// of its pods, its peers and its ports, so it costs the sum of their flows.
type Policies struct {
	// Isolated has, for each direction, the pods that only rules let anything reach or leave.
	Isolated [2][]netip.Addr
	Rules    []Rule
	// Audit counts what would be dropped, and lets it pass.
	Audit bool
}

// The clauses of a conjunction.
const (
	clausePods = 1 + iota
	clausePeers
	clausePorts
)

// Bands returns over how many priorities the rules are spread. Rules that share a
// match share its flow, and one flow has room for only some 4,000 of them. When
// it changes, so do the flows of all members.
func (p Policies) Bands() int { return min(1+len(p.Rules)/2500, priorityHigh-priorityNormal) }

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

func (c *clauses) add(rule *Rule, clause uint8, match of.Match) {
	f := of.Flow{Table: rule.Direction.table(), Priority: c.priority(rule), Cookie: KindPolicy.Cookie(), Match: match}
	action, have := of.Conjunction(rule.ID, clause, clausePeers+uint8(min(len(rule.Ports), 1))), c.actions[f.Key()]
	if len(have) == 0 {
		c.order = append(c.order, f)
	} else if have[len(have)-1] == action { // ranges of one rule may overlap
		return
	}
	c.actions[f.Key()] = append(have, action)
}

func (c *clauses) flows() []of.Flow {
	for i, f := range c.order {
		c.order[i].Instructions = of.Do(c.actions[f.Key()]...)
	}
	return c.order
}

// Flows returns all flows of the policies but those of members.
func (p Policies) Flows() []of.Flow {
	r, c := &rules{cookie: KindPolicy.Cookie()}, p.clauses()
	for _, d := range []Direction{Ingress, Egress} {
		p.isolate(r, d)
	}
	for i := range p.Rules {
		rule, families := &p.Rules[i], map[*family]bool{}
		r.cookie = cookie(KindPolicy, uint64(rule.ID))
		r.add(rule.Direction.table(), c.priority(rule), of.Where(of.ConjID.Is(uint64(rule.ID))), rule.Direction.pass())
		for _, addr := range rule.Pods {
			families[familyOf(addr)] = true
			c.add(rule, clausePods, rule.Direction.own(addr))
		}
		for _, block := range rule.Blocks {
			if families[familyOf(block.Addr())] {
				c.add(rule, clausePeers, rule.Direction.far(block))
			}
		}
		for _, f := range []*family{ipv4, ipv6} {
			for _, ports := range rule.Ports {
				for port := range ports.terms {
					if families[f] {
						c.add(rule, clausePorts, of.Where(f.packets(), of.IPProto.Is(uint64(ports.Protocol)), port))
					}
				}
			}
		}
	}
	return append(r.flows, c.flows()...)
}

// Member returns the flows that make an address a peer of the given rules: one for each direction.
func (p Policies) Member(addr netip.Addr, rules []*Rule) []of.Flow {
	c := p.clauses()
	for _, rule := range rules {
		c.add(rule, clausePeers, rule.Direction.far(netip.PrefixFrom(addr, addr.BitLen())))
	}
	return c.flows()
}

// isolate judges every packet of a connection's forward direction, so that a
// permission ends when its rule or its peer goes.
func (p Policies) isolate(r *rules, d Direction) {
	if len(p.Isolated[d]) == 0 {
		return
	}
	r.add(d.table(), priorityOverride, of.Where(state(of.CTReply, 0)), d.pass())
	r.add(d.table(), priorityOverride, of.Where(state(of.CTRelated, of.CTReply)), d.pass())
	if d == Egress {
		r.add(d.table(), priorityHigh, of.Where(from(sideGateway)), d.pass()) // the host has judged it
	}
	for _, f := range []*family{ipv4, ipv6} {
		// These come from conntrack behind their first fragment, and are of no use without it.
		r.add(d.table(), priorityHigher, of.Where(f.packets(), of.LaterFragment()), d.pass())
		if d == Ingress {
			r.add(d.table(), priorityHigh, of.Where(f.packets(), from(sideGateway), of.IPTTL.Is(HostTTL)), d.pass())
		}
	}
	for _, addr := range p.Isolated[d] {
		if r.drop(d.table(), priorityLow, d.own(addr), d.Drop()); p.Audit {
			last := &r.flows[len(r.flows)-1]
			last.Cookie, last.Instructions = cookie(KindAudit, uint64(d.Drop())), d.pass()
		}
	}
}

// terms yields the fewest masked ports that cover the range.
func (p Ports) terms(yield func(of.Term) bool) {
	for next, end := uint32(p.First), uint32(p.Last)+1; next < end; {
		size := uint32(1) << min(bits.TrailingZeros32(next), bits.Len32(end-next)-1)
		if !yield(portFields[p.Protocol].Masked(uint64(next), uint64(^uint16(size-1)))) {
			return
		}
		next += size
	}
}

// OfPolicies reports whether a flow that was read from a switch is one of Policies' or its members'.
func OfPolicies(f of.Flow) bool {
	kind := KindOf(f.Cookie)
	return (f.Table == tableIngressPolicy || f.Table == tableEgressPolicy) && (kind == KindPolicy || kind == KindAudit || kind == KindDrop)
}
