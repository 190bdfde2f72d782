package policy

import (
	"cmp"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
)

// A member is a single address that is a peer of some rules: a pod's, or an ipBlock of one address.

// candidate is a rule that may have peers in some namespace.
type candidate struct {
	rule *rule
	// pods is nil if the rule's blocks decide.
	pods *selector
}

// touch has an address looked at again. Its flows are made anew only if its rules differ then.
func (s *Store) touch(addrs ...netip.Addr) {
	for _, addr := range addrs {
		if !s.membersStale && !s.staleAddresses[addr] {
			s.staleAddresses[addr] = false
		}
	}
}

// touchPeers has the flows of a rule's peers made anew, since its id may mean another rule now.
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
				s.staleAddresses[addr] = true
			}
		}
	}
	for _, p := range r.grant.peers {
		for namespace, pods := range s.inNamespace {
			if s.looksIn(r, p, namespace) {
				for pod := range pods {
					touchIfSelected(p, pod)
				}
			}
		}
		for _, pod := range c.local {
			if s.looksIn(r, p, pod.Namespace) {
				touchIfSelected(p, pod.Pod)
			}
		}
	}
	for _, addr := range r.grant.blocks.hosts {
		s.staleAddresses[addr] = true
	}
}

// touchNamespace is for when its labels have changed.
func (s *Store) touchNamespace(name string) {
	delete(s.compiled.candidates, name)
	for pod := range s.inNamespace[name] {
		s.touch(pod.Addresses...)
	}
	for addr, pod := range s.compiled.local {
		if pod.Namespace == name {
			s.touch(addr)
		}
	}
}

// touchAll has the flows of every address made anew.
func (s *Store) touchAll() {
	clear(s.compiled.candidates)
	for addr := range s.members {
		s.staleAddresses[addr] = true
	}
	for addr := range s.compiled.hosts {
		s.staleAddresses[addr] = true
	}
	for addr := range s.compiled.local {
		s.staleAddresses[addr] = true
	}
	for addr := range s.claims {
		s.staleAddresses[addr] = true
	}
}

// byPortAlone reports whether any pod within the rule's blocks is a peer if it has the named port.
func (r *rule) byPortAlone() bool { return r.needsPort() && r.grant.blocks.count > 0 }

func (s *Store) looksIn(r *rule, p peer, namespace string) bool {
	if p.namespaces == nil {
		return r.grant.policy.namespace == namespace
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

func (s *Store) candidatesIn(namespace string) []candidate {
	c := &s.compiled
	found, known := c.candidates[namespace]
	if known {
		return found
	}
	for _, r := range c.rules {
		for i, p := range r.grant.peers {
			if s.looksIn(r, p, namespace) {
				found = append(found, candidate{rule: r, pods: &r.grant.peers[i].pods})
			}
		}
		if r.byPortAlone() {
			found = append(found, candidate{rule: r})
		}
	}
	c.candidates[namespace] = found
	return found
}

// workload is the pods that no selector can tell apart.
type workload struct {
	namespace string
	labels    Labels
}

// findMembers returns the rules' ids for each stale address whose flows may differ.
// If that would take the node past its limit, it refuses policies and returns false.
func (s *Store) findMembers() (found map[netip.Addr][]uint32, withinLimit bool) {
	if s.membersStale {
		s.touchAll()
	}
	found = map[netip.Addr][]uint32{}
	matching := map[workload][]candidate{}
	// unchanged counts the peers at the addresses that are not stale, and changed those at the others.
	unchanged, changed := s.peerCount, 0
	for addr := range s.staleAddresses {
		unchanged -= len(s.members[addr])
	}
	for addr := range s.staleAddresses {
		found[addr] = s.rulesOf(addr, matching)
		changed += len(found[addr])
		if changed > 2*s.mostPeers {
			break // what is counted by now shows whom to refuse first
		}
	}
	if unchanged+changed > s.mostPeers {
		s.enforce(s.countPeers(found))
		return nil, false
	}
	s.peerCount = unchanged + changed
	return found, true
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

// rulesOf returns the sorted ids of the rules that an address is a peer of.
// matching remembers, for the next call, the candidates that fit each workload.
func (s *Store) rulesOf(addr netip.Addr, matching map[workload][]candidate) []uint32 {
	ids := slices.Clone(s.compiled.hosts[addr])
	if pod := s.holder(addr); pod != nil && len(s.compiled.rules) > 0 {
		for _, k := range s.candidatesFor(pod, matching) {
			inBlocks := k.pods != nil || k.rule.grant.blocks.addresses.Contains(addr)
			hasPort := !k.rule.needsPort() || slices.Contains(pod.Ports, k.rule.named)
			if inBlocks && hasPort {
				ids = append(ids, k.rule.ID)
			}
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

func (s *Store) candidatesFor(pod *Pod, matching map[workload][]candidate) []candidate {
	key := workload{namespace: pod.Namespace, labels: pod.Labels}
	fitting, known := matching[key]
	if known {
		return fitting
	}
	for _, k := range s.candidatesIn(pod.Namespace) {
		if k.pods == nil || k.pods.selects(pod.Labels) {
			fitting = append(fitting, k)
		}
	}
	matching[key] = fitting
	return fitting
}

// replaceMembers takes what findMembers has found, and returns the rules of the addresses whose flows may differ.
func (s *Store) replaceMembers(found map[netip.Addr][]uint32) map[netip.Addr][]*flows.Rule {
	rules := s.compiled.rules
	isEgress := func(id uint32) bool { return rules[id] != nil && rules[id].Direction == flows.Egress }
	changed := map[netip.Addr][]*flows.Rule{}
	for addr, ids := range found {
		old := s.members[addr]
		makeAnew := s.staleAddresses[addr] && len(ids) > 0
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
	s.staleAddresses = map[netip.Addr]bool{}
	return changed
}
