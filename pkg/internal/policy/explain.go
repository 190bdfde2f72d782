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
	for i := range p.Rules {
		p.Rules[i].Blocks = slices.Clip(p.Rules[i].Blocks)
	}
	for addr, indexes := range c.members {
		for _, i := range indexes {
			if r := &p.Rules[i]; r.Direction == flows.Egress {
				r.Blocks = append(r.Blocks, netip.PrefixFrom(addr, addr.BitLen()))
			}
		}
	}
	p.Rules = slices.DeleteFunc(p.Rules, func(r flows.Rule) bool { return r.Direction != flows.Egress })
	return p, c.hostVersion
}

// Allows returns the id of an egress rule that allows a connection, as the host judges it, or 0.
func (s *Store) Allows(source netip.Addr, destination netip.AddrPort, protocol flows.Protocol) uint32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := &s.compiled
	for i, r := range c.rules {
		peer := slices.Contains(c.members[destination.Addr()], int32(i)) || slices.ContainsFunc(r.Blocks, func(b netip.Prefix) bool { return b.Contains(destination.Addr()) })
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
	for _, r := range s.compiled.rules {
		ids[r.grant] = append(ids[r.grant], r.ID)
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
