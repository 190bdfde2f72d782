package policy

import (
	"cmp"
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
	c := &s.compiled
	p := flows.Policies{Isolated: c.policies.Isolated, Rules: slices.Clone(c.policies.Rules)}
	p.Rules = slices.DeleteFunc(p.Rules, func(r flows.Rule) bool { return r.Direction != flows.Egress })
	byID := map[uint32]*flows.Rule{}
	for i, r := range p.Rules {
		p.Rules[i].Blocks, byID[r.ID] = slices.Clip(r.Blocks), &p.Rules[i]
	}
	for addr, ids := range s.members {
		for _, id := range ids {
			if r := byID[id]; r != nil {
				r.Blocks = append(r.Blocks, netip.PrefixFrom(addr, addr.BitLen()))
			}
		}
	}
	return p, c.hostVersion
}

// Allows returns the id of an egress rule that allows a connection, as the host judges it, or 0.
func (s *Store) Allows(source netip.Addr, destination netip.AddrPort, protocol flows.Protocol) uint32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, r := range s.compiled.policies.Rules {
		peer := slices.Contains(s.members[destination.Addr()], r.ID) || slices.ContainsFunc(r.Blocks, func(b netip.Prefix) bool { return b.Contains(destination.Addr()) })
		port := len(r.Ports) == 0 || slices.ContainsFunc(r.Ports, func(p flows.Ports) bool {
			return p.Protocol == protocol && p.First <= destination.Port() && destination.Port() <= p.Last
		})
		if r.Direction == flows.Egress && slices.Contains(r.Pods, source) && peer && port {
			return r.ID
		}
	}
	return 0
}

// InForce returns the policies that select a pod of this node, by name.
func (s *Store) InForce() []api.Policy {
	s.mu.Lock()
	defer s.mu.Unlock()
	ids := map[*grant][]uint32{}
	for _, r := range s.compiled.policies.Rules {
		g := s.compiled.rules[r.ID].grant
		ids[g] = append(ids[g], r.ID)
	}
	all := []api.Policy{}
	for p, pods := range s.compiled.selected {
		described := api.Policy{Name: p.name, Pods: pods}
		for d, grants := range p.grants {
			if p.isolates[d] {
				described.Isolates = append(described.Isolates, flows.Direction(d).String())
			}
			for _, g := range grants {
				described.Rules = append(described.Rules, api.Rule{Direction: g.direction.String(), Number: g.index, Allows: g.text, IDs: ids[g]})
			}
		}
		all = append(all, described)
	}
	slices.SortFunc(all, func(a, b api.Policy) int { return cmp.Compare(a.Name, b.Name) })
	return all
}
