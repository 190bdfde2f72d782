package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
)

// refusalOf returns why this node goes without a policy's rules, or nil.
func (s *Store) refusalOf(p *Policy) error { return cmp.Or(p.refusal, s.refused[p]) }

// enforce refuses policies until a budget holds, and reports whether it had to.
func (s *Store) enforce(b *budget) bool {
	shed := b.shed()
	maps.Copy(s.refused, shed)
	return len(shed) > 0
}

// enforceWrittenLimits comes before the policies are expanded, so that those it refuses cost nothing.
func (s *Store) enforceWrittenLimits(pods []*localPod) {
	targets := s.targetsOf(pods)
	for m, limit := range limits {
		b := newBudget(limit.what, limit.node)
		for p := range targets {
			if s.refusalOf(p) == nil {
				b.add(p, p.size[m])
			}
		}
		s.enforce(b)
	}
}

// Blame is for when the switch rejects a flow that serves the rules with the given ids, or all rules if there are none.
// It refuses the largest of their policies, and reports whether there was one.
func (s *Store) Blame(ids []uint32, cause error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	c := &s.compiled
	if len(ids) == 0 {
		ids = slices.Collect(maps.Keys(c.rules))
	}
	weights := s.weights()
	var suspects []*Policy
	for _, id := range ids {
		if r := c.rules[id]; r != nil {
			suspects = append(suspects, r.grant.policy)
		}
	}
	if len(suspects) == 0 {
		return false
	}
	byWeight := func(p, q *Policy) int { return cmp.Or(cmp.Compare(weights[p], weights[q]), byName(p, q)) }
	largest := slices.MaxFunc(suspects, byWeight)
	s.refused[largest] = cause
	s.rulesStale = true
	return true
}

// weights returns how many matches and peers each policy has in the switch.
func (s *Store) weights() map[*Policy]int {
	weights := map[*Policy]int{}
	for _, r := range s.compiled.rules {
		weights[r.grant.policy] += r.matches()
	}
	for _, ids := range s.members {
		for _, id := range ids {
			weights[s.compiled.rules[id].grant.policy]++
		}
	}
	return weights
}

// Reconsider gives the policies that this node has refused another chance, and reports whether there are any.
func (s *Store) Reconsider() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.reconsider()
}

func (s *Store) reconsider() bool {
	if len(s.refused) == 0 {
		return false
	}
	clear(s.refused)
	s.rulesStale = true
	return true
}

// problemOf says in a sentence what of a policy is not in force here, or is "".
func (s *Store) problemOf(p *Policy) string {
	if err := s.refusalOf(p); err != nil {
		return fmt.Sprintf("NetworkPolicy %s is refused, so it isolates its pods and allows nothing: %v", p.name, err)
	}
	if s.compiled.expanded[p] && p.expand().flaw != nil {
		return fmt.Sprintf("a part of NetworkPolicy %s cannot be read, and allows nothing: %v", p.name, p.expand().flaw)
	}
	return ""
}
