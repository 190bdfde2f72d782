package policy

import (
	"cmp"
	"iter"
	"maps"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
)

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
	if s.membersStale = s.membersStale || r.byPortAlone(); s.membersStale {
		return
	}
	touch := func(p peer, pod *Pod) {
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
					touch(p, pod)
				}
			}
		}
		for _, pod := range c.local {
			if s.looksIn(r, p, pod.Namespace) {
				touch(p, pod)
			}
		}
	}
	for _, block := range r.grant.blocks {
		if block.IsSingleIP() {
			s.staleAddresses[block.Addr()] = true
		}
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

// byPortAlone reports whether any pod within the rule's blocks is a peer if it has the named port.
func (r *rule) byPortAlone() bool { return r.port.Number != 0 && len(r.grant.blocks) > 0 }

func (s *Store) looksIn(r *rule, p peer, namespace string) bool {
	if p.namespaces == nil {
		return r.grant.policy.namespace == namespace
	}
	return namespace != "" && p.namespaces.selects(s.namespaces.objects[namespace].Labels)
}

// holder returns the pod that has an address.
func (s *Store) holder(addr netip.Addr) *Pod {
	c := &s.compiled
	if c.local[addr] != nil || len(s.claims[addr]) == 0 || slices.ContainsFunc(c.node.Subnets, func(p netip.Prefix) bool { return p.Contains(addr) }) {
		return c.local[addr]
	}
	// A pod that is ending may still report an address that another has by now.
	return slices.MaxFunc(s.claims[addr], func(a, b *Pod) int {
		if a.Leaving != b.Leaving {
			return map[bool]int{true: -1, false: 1}[a.Leaving]
		}
		return cmp.Or(cmp.Compare(a.Created, b.Created), cmp.Compare(a.Name, b.Name))
	})
}

func (s *Store) candidatesIn(namespace string) []candidate {
	c := &s.compiled
	found, ok := c.candidates[namespace]
	if ok {
		return found
	}
	for _, r := range c.rules {
		for i, p := range r.grant.peers {
			if s.looksIn(r, p, namespace) {
				found = append(found, candidate{r, &r.grant.peers[i].pods})
			}
		}
		if r.byPortAlone() {
			found = append(found, candidate{r, nil})
		}
	}
	c.candidates[namespace] = found
	return found
}

func (s *Store) compileMembers(u *Update) {
	c := &s.compiled
	if s.membersStale {
		clear(c.candidates)
		for _, addrs := range [...]iter.Seq[netip.Addr]{maps.Keys(s.members), maps.Keys(c.hosts), maps.Keys(c.local), maps.Keys(s.claims)} {
			for addr := range addrs {
				s.staleAddresses[addr] = true
			}
		}
	}
	for addr, anew := range s.staleAddresses {
		ids, old := s.rulesOf(addr), s.members[addr]
		if len(old)+len(ids) == 0 || !anew && slices.Equal(old, ids) {
			continue
		}
		if s.members[addr] = ids; len(ids) == 0 {
			delete(s.members, addr)
		}
		u.Members[addr] = make([]*flows.Rule, len(ids))
		for i, id := range ids {
			u.Members[addr][i] = &c.rules[id].Rule
		}
		egress := func(id uint32) bool { return c.rules[id] != nil && c.rules[id].Direction == flows.Egress }
		if slices.ContainsFunc(old, egress) || slices.ContainsFunc(ids, egress) {
			c.hostVersion++
		}
	}
	s.membersStale, s.staleAddresses = false, map[netip.Addr]bool{}
}

// rulesOf returns the sorted ids of the rules that an address is a peer of.
func (s *Store) rulesOf(addr netip.Addr) []uint32 {
	c := &s.compiled
	ids := slices.Clone(c.hosts[addr])
	if pod := s.holder(addr); pod != nil && len(c.rules) > 0 {
		for _, k := range s.candidatesIn(pod.Namespace) {
			if r := k.rule; (k.pods == nil && r.grant.covers(addr) || k.pods != nil && k.pods.selects(pod.Labels)) && (r.port.Number == 0 || slices.Contains(pod.Ports, r.port)) {
				ids = append(ids, r.ID)
			}
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}
