package policy

import (
	"fmt"
	"hash/fnv"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/plait-net/plait/flows"
)

// rule is a grant as it applies to this node. One with named ports gives a rule for each of their numbers.
type rule struct {
	flows.Rule
	grant *grant
	// named is the named port that it stands for, if any.
	named NamedPort
}

// needsPort reports whether its peers must have the named port. Only pods have one.
func (r *rule) needsPort() bool { return r.Direction == flows.Egress && r.named.Number != 0 }

// matches returns how many flows it is part of, apart from those of peers that selectors pick.
func (r *rule) matches() int {
	return len(r.Pods) + r.grant.blocks.count + countPortMatches(r.Ports)
}

func countPortMatches(ranges []flows.Ports) (count int) {
	const mostForRange = 30
	for _, ports := range ranges {
		count += min(1+int(ports.Last-ports.First), mostForRange)
	}
	return count
}

// ruleBuilder makes a node's rules, and counts what they come to.
type ruleBuilder struct {
	// numbersOf returns those that a named port has in any pod, in order.
	numbersOf func(PortName) []uint16
	// hostChains has how many chains in nftables repeat each policy's egress rules.
	hostChains map[*Policy]int

	rules                     []*rule
	count, matches, hostRules *budget
}

// servers has, for each named port and each of its numbers, the addresses of the pods that have it.
type servers map[PortName]map[uint16][]netip.Addr

func serversOf(pods []*Pod) servers {
	s := servers{}
	for _, pod := range pods {
		for _, port := range pod.Ports {
			if s[port.PortName] == nil {
				s[port.PortName] = map[uint16][]netip.Addr{}
			}
			if have := s[port.PortName][port.Number]; !slices.Contains(have, pod.Addresses[0]) {
				s[port.PortName][port.Number] = append(have, pod.Addresses...)
			}
		}
	}
	return s
}

// buildRules returns the rules of the policies that are not refused, in a fixed order and without ids.
// It refuses those that would take the node past its limits.
func (s *Store) buildRules(pods []*localPod) []*rule {
	numbersOf := s.ports.lookup(pods)
	for {
		b := ruleBuilder{
			numbersOf:  numbersOf,
			hostChains: s.countHostChains(pods),
			count:      newBudget("rules", mostRules),
			matches:    newBudget("matches", mostMatches),
			hostRules:  newBudget("egress rules in the host", mostHostRules),
		}
		targets := s.targetsOf(pods)
		for _, p := range slices.SortedFunc(maps.Keys(targets), byName) {
			b.addPolicy(p, targets[p])
		}
		if !s.enforce(b.count) && !s.enforce(b.matches) && !s.enforce(b.hostRules) {
			return b.rules
		}
	}
}

// countHostChains goes by the way of the host's table: pods with the same egress policies share a chain for each address family.
func (s *Store) countHostChains(pods []*localPod) map[*Policy]int {
	chains := map[*Policy]int{}
	seen := map[string]bool{}
	for _, pod := range pods {
		var policies []*Policy
		var names []string
		for _, p := range pod.selectedBy {
			if p.isolates[flows.Egress] && s.refusalOf(p) == nil {
				policies = append(policies, p)
				names = append(names, p.name)
			}
		}
		slices.Sort(names)
		if key := strings.Join(names, " "); !seen[key] {
			seen[key] = true
			for _, p := range policies {
				chains[p] += len(pod.Addresses)
			}
		}
	}
	return chains
}

func (b *ruleBuilder) addPolicy(p *Policy, targets []*Pod) {
	var addresses []netip.Addr
	for _, pod := range targets {
		addresses = append(addresses, pod.Addresses...)
	}
	targetPorts := serversOf(targets)
	for _, g := range p.expand().grants {
		if g.anyPort || len(g.ports) > 0 {
			b.add(&rule{grant: g, Rule: flows.Rule{Pods: addresses, Ports: g.ports}})
		}
		// A name is looked up in the pod that the connection goes to.
		for _, name := range g.names {
			switch {
			case b.count.farOver():
				return
			case g.direction == flows.Ingress:
				for _, number := range slices.Sorted(maps.Keys(targetPorts[name])) {
					b.addNamed(g, NamedPort{name, number}, targetPorts[name][number])
				}
			default:
				for _, number := range b.numbersOf(name) {
					b.addNamed(g, NamedPort{name, number}, addresses)
				}
			}
		}
	}
}

func (b *ruleBuilder) addNamed(g *grant, port NamedPort, pods []netip.Addr) {
	ports := []flows.Ports{{Protocol: port.Protocol, First: port.Number, Last: port.Number}}
	b.add(&rule{grant: g, named: port, Rule: flows.Rule{Pods: pods, Ports: ports}})
}

func (b *ruleBuilder) add(r *rule) {
	r.Direction = r.grant.direction
	if !r.needsPort() {
		r.Blocks = r.grant.blocks.prefixes
		r.ExceptBlocks = r.grant.blocks.withHoles
	}
	b.rules = append(b.rules, r)
	b.count.add(r.grant.policy, 1)
	b.matches.add(r.grant.policy, r.matches())
	if r.Direction == flows.Egress {
		b.hostRules.add(r.grant.policy, max(len(r.Ports), 1)*b.hostChains[r.grant.policy])
	}
}

// bandRoom is how many rules may share a band, and so a flow.
const bandRoom = 4000

// assignIDs gives each rule the hash of its name, so that it keeps its id while others come and go.
// If that is taken, or its band is full, the rule gets the next id that is neither.
func assignIDs(rules []*rule, bands int) map[uint32]*rule {
	byID := make(map[uint32]*rule, len(rules))
	load := make([]int, bands)
	band := func(id uint32) uint32 { return id % uint32(bands) }
	for _, r := range rules {
		hash := fnv.New32a()
		g, port := r.grant, r.named
		name := fmt.Sprintf("%s %d %d %s %d %d", g.policy.name, g.direction, g.number, port.Name, port.Protocol, port.Number)
		hash.Write([]byte(name))
		r.ID = hash.Sum32()
		for r.ID == 0 || byID[r.ID] != nil || load[band(r.ID)] == bandRoom {
			r.ID++
		}
		byID[r.ID] = r
		load[band(r.ID)]++
	}
	return byID
}
