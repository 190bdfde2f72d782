package policy

import (
	"cmp"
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

// touchPeers has the flows of a rule's peers made anew.
func (s *Store) touchPeers(r *rule, c *compiled) {
	if r.byPortAlone() {
		s.membersStale = true
	}
	if s.membersStale {
		return
	}
	touchIfSelected := func(p peer, pod *Pod) {
		if p.pods.selects(pod.Labels) {
			for _, addr := range pod.Addresses {
				s.staleAddresses[addr] = needsNewFlows
			}
		}
	}
	for _, p := range r.grant.peers {
		for namespace, pods := range s.inNamespace {
			if s.looksIn(r.grant, p, namespace) {
				for pod := range pods {
					touchIfSelected(p, pod)
				}
			}
		}
		for _, pod := range c.local {
			if s.looksIn(r.grant, p, pod.Namespace) {
				touchIfSelected(p, pod.Pod)
			}
		}
	}
	for _, addr := range r.grant.blocks.hosts {
		s.staleAddresses[addr] = needsNewFlows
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
	for addr := range s.claims {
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
	if inOwnSubnet || len(s.claims[addr]) == 0 {
		return nil
	}
	return slices.MaxFunc(s.claims[addr], byStrengthOfClaim)
}

// byStrengthOfClaim prefers the newer of two pods. One that is ending may still report an address that another has by now.
func byStrengthOfClaim(a, b *Pod) int {
	switch {
	case a.Leaving && !b.Leaving:
		return -1
	case b.Leaving && !a.Leaving:
		return +1
	}
	return cmp.Or(cmp.Compare(a.Created, b.Created), cmp.Compare(a.Name, b.Name))
}

// findMembers returns the rules' ids for each stale address, or else a limit of the node that they would exceed.
// It stops once it is far past one, since what is counted by then shows whom to refuse first.
func (s *Store) findMembers() (found map[netip.Addr][]uint32, exceeded *budget) {
	if s.membersStale {
		s.touchAll()
	}
	found = map[netip.Addr][]uint32{}
	// unchanged counts the peers at the addresses that are not stale, and changed those at the others.
	unchanged, changed := s.peerCount, 0
	held := map[string][]netip.Addr{}
	for addr := range s.staleAddresses {
		unchanged -= len(s.members[addr])
		if pod := s.holder(addr); pod != nil {
			held[pod.Namespace] = append(held[pod.Namespace], addr)
			continue
		}
		found[addr] = sortedSet(slices.Clone(s.compiled.hosts[addr]))
		changed += len(found[addr])
	}
	comparisons := newBudget("comparisons of selectors", s.mostComparisons)
	farOver := func() bool { return changed > 2*s.mostPeers || comparisons.farOver() }
	for namespace, addrs := range held {
		if farOver() {
			break
		}
		matcher := s.newMatcher(namespace, comparisons)
		for _, addr := range addrs {
			if farOver() {
				break
			}
			ids := slices.Clone(s.compiled.hosts[addr])
			found[addr] = sortedSet(matcher.appendRules(ids, s.holder(addr), addr))
			changed += len(found[addr])
		}
	}
	switch {
	case unchanged+changed > s.mostPeers:
		return nil, s.countPeers(found)
	case comparisons.total > comparisons.limit:
		return nil, comparisons
	}
	s.peerCount = unchanged + changed
	return found, nil
}

func sortedSet(ids []uint32) []uint32 {
	slices.Sort(ids)
	return slices.Compact(ids)
}

// countPeers takes the rules' ids at stale addresses.
func (s *Store) countPeers(found map[netip.Addr][]uint32) *budget {
	b := newBudget("peers of rules", s.mostPeers)
	count := func(ids []uint32) {
		for _, id := range ids {
			b.add(s.compiled.rules[id].grant.policy, 1)
		}
	}
	for addr, ids := range s.members {
		if _, stale := s.staleAddresses[addr]; !stale {
			count(ids)
		}
	}
	for _, ids := range found {
		count(ids)
	}
	return b
}

// replaceMembers takes what findMembers has found, and returns the rules of the addresses whose flows may differ.
func (s *Store) replaceMembers(found map[netip.Addr][]uint32) map[netip.Addr][]*flows.Rule {
	rules := s.compiled.rules
	isEgress := func(id uint32) bool { return rules[id] != nil && rules[id].Direction == flows.Egress }
	changed := map[netip.Addr][]*flows.Rule{}
	for addr, ids := range found {
		old := s.members[addr]
		makeAnew := s.staleAddresses[addr] == needsNewFlows && len(ids) > 0
		if !makeAnew && slices.Equal(old, ids) {
			continue
		}
		if len(ids) == 0 {
			delete(s.members, addr)
		} else {
			s.members[addr] = ids
		}
		changed[addr] = make([]*flows.Rule, len(ids))
		for i, id := range ids {
			changed[addr][i] = &rules[id].Rule
		}
		if slices.ContainsFunc(old, isEgress) || slices.ContainsFunc(ids, isEgress) {
			s.hostVersion++
		}
	}
	s.membersStale = false
	s.staleAddresses = map[netip.Addr]staleness{}
	return changed
}
