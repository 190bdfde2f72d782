package policy

import (
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
)

// A member is a single address that is a peer of some rules: a pod's, or an ipBlock of one address.

// staleness is why an address needs another look.
type staleness uint8

const (
	// mayHaveOtherRules needs new flows only if the ids of its rules differ.
	mayHaveOtherRules staleness = 1 + iota
	// needsNewFlows does in any case, since an id may mean another rule now.
	needsNewFlows
)

// touch has some addresses looked at again.
func (s *Store) touch(addrs ...netip.Addr) {
	s.tiers.peers.touch(addrs...)
	if s.membersStale {
		return
	}
	for _, addr := range addrs {
		s.staleAddresses[addr] = max(s.staleAddresses[addr], mayHaveOtherRules)
	}
}

// touchPeers has the flows of a grant's peers made anew.
func (s *Store) touchPeers(g *grant, c *compiled) {
	for _, p := range g.peers {
		s.touchSelected(g, p, c)
	}
	for _, addr := range g.blocks.hosts {
		s.staleAddresses[addr] = needsNewFlows
	}
}

// touchSelected has the flows of the pods made anew that one of a grant's peers selects.
func (s *Store) touchSelected(g *grant, p peer, c *compiled) {
	// The pods of one workload all have the same labels.
	verdicts := map[Labels]bool{}
	touchIfSelected := func(pod *Pod) {
		selected, known := verdicts[pod.Labels]
		if !known {
			selected = p.pods.selects(pod.Labels)
			verdicts[pod.Labels] = selected
		}
		if selected {
			for _, addr := range pod.Addresses {
				s.staleAddresses[addr] = needsNewFlows
			}
		}
	}
	for namespace, pods := range s.inNamespace {
		if s.looksIn(g, p, namespace) {
			for pod := range pods {
				touchIfSelected(pod)
			}
		}
	}
	for _, pod := range c.local {
		if s.looksIn(g, p, pod.Namespace) {
			touchIfSelected(pod.Pod)
		}
	}
}

// touchNamespace is for when its labels have changed.
func (s *Store) touchNamespace(name string) {
	for pod := range s.inNamespace[name] {
		s.touch(pod.Addresses...)
	}
	for addr, pod := range s.compiled.local {
		if pod.Namespace == name {
			s.touch(addr)
			s.tiers.staleSubjects[addr] = true
		}
	}
}

// touchAll has the flows of every address made anew.
func (s *Store) touchAll() {
	for addr := range s.members {
		s.staleAddresses[addr] = needsNewFlows
	}
	for addr := range s.compiled.hosts {
		s.staleAddresses[addr] = needsNewFlows
	}
	for addr := range s.compiled.local {
		s.staleAddresses[addr] = needsNewFlows
	}
	for addr := range s.claims.strongest {
		s.staleAddresses[addr] = needsNewFlows
	}
}

// byPortAlone reports whether any pod within the rule's blocks is a peer if it has the named port.
func (r *rule) byPortAlone() bool { return r.needsPort() && r.grant.blocks.count > 0 }

func (s *Store) looksIn(g *grant, p peer, namespace string) bool {
	if p.namespaces == nil {
		return g.policy.namespace == namespace
	}
	return namespace != "" && p.namespaces.selects(s.namespaces.objects[namespace].Labels)
}

// holder returns the pod that has an address, or nil.
func (s *Store) holder(addr netip.Addr) *Pod {
	if pod := s.compiled.local[addr]; pod != nil {
		return pod.Pod
	}
	inOwnSubnet := slices.ContainsFunc(s.compiled.node.Subnets, func(subnet netip.Prefix) bool { return subnet.Contains(addr) })
	if inOwnSubnet {
		return nil
	}
	return s.claims.strongest[addr]
}

// findMembers returns the rules of each stale address, or else a limit of the node that they would exceed.
// It stops once it is far past one, since what is counted by then shows whom to refuse first.
func (s *Store) findMembers() (found *memberships, exceeded *budget) {
	if s.membersStale {
		s.touchAll()
	}
	found = &memberships{groups: map[string]*membership{}}
	// unchanged counts the peers at the addresses that are not stale.
	unchanged := s.peerCount
	comparisons := newBudget("comparisons of selectors", s.mostComparisons)
	farOver := func() bool { return found.count > 2*s.mostPeers || comparisons.farOver() }
	var ids []uint32
	held := map[string][]netip.Addr{}
	for addr := range s.staleAddresses {
		unchanged -= len(s.members[addr].all())
		if pod := s.holder(addr); pod != nil {
			held[pod.Namespace] = append(held[pod.Namespace], addr)
			continue
		}
		ids = append(ids[:0], s.compiled.hosts[addr]...)
		found.add(addr, ids)
	}
	for namespace, addrs := range held {
		if farOver() {
			break
		}
		matcher := s.newMatcher(namespace, comparisons)
		for _, addr := range addrs {
			if farOver() {
				break
			}
			ids = append(ids[:0], s.compiled.hosts[addr]...)
			ids = matcher.appendRules(ids, s.holder(addr), addr)
			found.add(addr, ids)
		}
	}
	switch {
	case unchanged+found.count > s.mostPeers:
		return nil, s.countPeers(found)
	case comparisons.total > comparisons.limit:
		return nil, comparisons
	}
	s.peerCount = unchanged + found.count
	return found, nil
}

// countPeers takes the rules of the stale addresses.
func (s *Store) countPeers(found *memberships) *budget {
	b := newBudget("peers of rules", s.mostPeers)
	count := func(rules *ruleSet, addresses int) {
		for _, id := range rules.ids {
			b.add(s.compiled.rules[id].grant.policy, addresses)
		}
	}
	for addr, rules := range s.members {
		if _, stale := s.staleAddresses[addr]; !stale {
			count(rules, 1)
		}
	}
	for _, group := range found.groups {
		count(group.rules, len(group.addresses))
	}
	return b
}

// replaceMembers takes what findMembers has found, and returns the addresses whose flows may differ.
func (s *Store) replaceMembers(found *memberships) (changed []Members) {
	for _, group := range found.groups {
		var members Members
		for _, addr := range group.addresses {
			if s.replaceMember(addr, group.rules) {
				members.Addresses = append(members.Addresses, addr)
			}
		}
		if len(members.Addresses) == 0 {
			continue
		}
		for _, id := range group.rules.ids {
			members.Rules = append(members.Rules, &s.compiled.rules[id].Rule)
		}
		changed = append(changed, members)
	}
	s.membersStale = false
	s.staleAddresses = map[netip.Addr]staleness{}
	return changed
}

// replaceMember reports whether the address's flows may differ.
func (s *Store) replaceMember(addr netip.Addr, next *ruleSet) bool {
	old := s.members[addr].all()
	makeAnew := s.staleAddresses[addr] == needsNewFlows && len(next.ids) > 0
	if !makeAnew && slices.Equal(old, next.ids) {
		return false
	}
	if len(next.ids) == 0 {
		delete(s.members, addr)
	} else {
		s.members[addr] = next
	}
	rules := s.compiled.rules
	isEgress := func(id uint32) bool { return rules[id] != nil && rules[id].Direction == flows.Egress }
	if slices.ContainsFunc(old, isEgress) || slices.ContainsFunc(next.ids, isEgress) {
		s.hostVersion++
	}
	return true
}
