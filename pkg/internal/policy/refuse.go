package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/plait-net/plait/flows"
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

// Blame is for when the switch rejects a flow that serves the rules with the given ids.
// It refuses the largest of their policies, and reports whether there was one.
func (s *Store) Blame(ids []uint32, cause error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	served := map[*Policy]bool{}
	for _, id := range ids {
		if r := s.compiled.rules[id]; r != nil {
			served[r.grant.policy] = true
		}
	}
	return s.refuseLargest(func(r *rule) bool { return served[r.grant.policy] }, cause)
}

// MakeRoom is for when the table of a direction is full. It refuses the policy
// that takes the most there, and reports whether there was one.
func (s *Store) MakeRoom(d flows.Direction, cause error) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.refuseLargest(func(r *rule) bool { return r.Direction == d }, cause)
}

// refuseLargest weighs policies by the matches and peers of the rules that count.
func (s *Store) refuseLargest(counts func(*rule) bool, cause error) bool {
	b := newBudget("", 0)
	for _, r := range s.compiled.rules {
		if counts(r) {
			b.add(r.grant.policy, r.matches())
		}
	}
	for _, rules := range s.members {
		for _, id := range rules.ids {
			if r := s.compiled.rules[id]; counts(r) {
				b.add(r.grant.policy, 1)
			}
		}
	}
	for largest := range b.byShare {
		s.refused[largest] = cause
		s.rulesStale = true
		return true
	}
	return false
}

// Reconsider gives the policies that this node has refused another chance, and reports whether there are any.
func (s *Store) Reconsider() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	anyCluster := s.tiers.reconsider()
	return s.reconsider() || anyCluster
}

func (s *Store) reconsider() bool {
	if len(s.refused) == 0 {
		return false
	}
	clear(s.refused)
	s.rulesStale = true
	return true
}

// problems returns a few for each namespace, so that those of one cannot hide another's.
func (s *Store) problems() (all []string) {
	const most = 5
	counts := map[string]int{}
	for _, p := range slices.SortedFunc(maps.Keys(s.compiled.isolated), byName) {
		problem := s.problemOf(p)
		if problem == "" {
			continue
		}
		counts[p.namespace]++
		switch count := counts[p.namespace]; {
		case count <= most:
			all = append(all, problem)
		case count == most+1:
			all = append(all, fmt.Sprintf("more NetworkPolicies of namespace %s are refused, wholly or in part", p.namespace))
		}
	}
	return all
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
