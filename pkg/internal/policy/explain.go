package policy

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
)

// ForHost returns the egress rules as of the last Compile, each with its members
// among its Blocks, and the HostVersion of that.
func (s *Store) ForHost() (flows.Policies, int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	p := flows.Policies{Isolated: s.compiled.policies.Isolated}
	indexOf := map[uint32]int{}
	for _, r := range s.compiled.policies.Rules {
		if r.Direction == flows.Egress {
			r.Blocks = slices.Clip(r.Blocks) // so that the members go into a copy
			indexOf[r.ID] = len(p.Rules)
			p.Rules = append(p.Rules, r)
		}
	}
	for addr, rules := range s.members {
		for _, id := range rules.ids {
			if i, isEgress := indexOf[id]; isEgress {
				p.Rules[i].Blocks = append(p.Rules[i].Blocks, netip.PrefixFrom(addr, addr.BitLen()))
			}
		}
	}
	return p, s.hostVersion
}

// Allows returns the id of an egress rule that allows a connection, as the host judges it, or 0.
func (s *Store) Allows(source netip.Addr, destination netip.AddrPort, protocol flows.Protocol) uint32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	fits := func(p flows.Ports) bool {
		return p.Protocol == protocol && p.First <= destination.Port() && destination.Port() <= p.Last
	}
	for _, listed := range s.compiled.policies.Rules {
		r := s.compiled.rules[listed.ID]
		if r.Direction != flows.Egress || !slices.Contains(r.Pods, source) {
			continue
		}
		isMember := slices.Contains(s.members[destination.Addr()].all(), r.ID)
		inBlocks := !r.needsPort() && r.grant.blocks.addresses.Contains(destination.Addr())
		portFits := len(r.Ports) == 0 || slices.ContainsFunc(r.Ports, fits)
		if (isMember || inBlocks) && portFits {
			return r.ID
		}
	}
	return 0
}

// InForce returns the policies that select a pod of this node, by name.
func (s *Store) InForce() []api.Policy {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := &s.compiled
	ids := map[*grant][]uint32{}
	for _, r := range c.policies.Rules {
		g := c.rules[r.ID].grant
		ids[g] = append(ids[g], r.ID)
	}
	all := []api.Policy{}
	for _, p := range slices.SortedFunc(maps.Keys(c.isolated), byName) {
		described := api.Policy{Name: p.name, Pods: c.isolated[p], Problem: s.problemOf(p)}
		for _, d := range directions {
			if p.isolates[d] {
				described.Isolates = append(described.Isolates, d.String())
			}
		}
		if c.expanded[p] {
			for _, g := range p.expand().grants {
				rule := api.Rule{Direction: g.direction.String(), Number: g.number, Allows: g.text, IDs: ids[g]}
				described.Rules = append(described.Rules, rule)
			}
		}
		all = append(all, described)
	}
	return all
}

// Isolating names the policies that isolate a pod of this node, and reports whether their rules select peers by labels.
func (s *Store) Isolating(pod netip.Addr, d flows.Direction) (names []string, byLabels bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	selectsPeers := func(g *grant) bool { return g.direction == d && len(g.peers) > 0 }
	for p, pods := range s.compiled.isolated {
		if !p.isolates[d] || !slices.Contains(pods, pod) {
			continue
		}
		names = append(names, p.name)
		if s.compiled.expanded[p] && slices.ContainsFunc(p.expand().grants, selectsPeers) {
			byLabels = true
		}
	}
	slices.Sort(names)
	return names, byLabels
}

// PodAt returns the name of the pod that has an address, or "". listed is false unless the store has all Pods.
func (s *Store) PodAt(addr netip.Addr) (name string, listed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if pod := s.holder(addr); pod != nil {
		name = pod.Name
	}
	return name, s.all.objects != nil
}
