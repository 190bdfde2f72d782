package policy

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
)

// ClusterInForce returns the cluster policies that select a pod of this node, in the order in which they are applied.
func (s *Store) ClusterInForce() []api.ClusterPolicy {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := []api.ClusterPolicy{}
	for _, p := range s.tiers.levels.inOrder() {
		all = append(all, p.describe())
	}
	return all
}

func (p *placement) describe() api.ClusterPolicy {
	ids := map[*clusterRule][]uint32{}
	for _, m := range p.matches {
		ids[m.rule] = append(ids[m.rule], m.ID())
	}
	described := api.ClusterPolicy{
		Name:     p.name,
		Tier:     p.tier.String(),
		Priority: int(p.priority),
		Pods:     slices.SortedFunc(maps.Keys(p.subjects), netip.Addr.Compare),
		Rules:    []api.ClusterRule{},
		Problem:  p.problem(),
	}
	for _, r := range p.rules {
		described.Rules = append(described.Rules, api.ClusterRule{
			Direction: r.direction.String(),
			Number:    r.number,
			Name:      r.name,
			Action:    r.action.String(),
			Matches:   r.text,
			IDs:       append([]uint32{}, ids[r]...),
		})
	}
	return described
}

// Decisions names the rules that a packet has matched, in order.
func (s *Store) Decisions(met [2]flows.MetRules) (all []api.Decision) {
	if met == [2]flows.MetRules{} {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, d := range []flows.Direction{flows.Egress, flows.Ingress} {
		if rule := met[d].Admin; rule.Number != 0 {
			all = append(all, s.tierDecision(rule))
		}
		if id := met[d].NetworkPolicy; id != 0 {
			all = append(all, s.allowance(d, id))
		}
		if rule := met[d].Baseline; rule.Number != 0 {
			all = append(all, s.tierDecision(rule))
		}
	}
	return all
}

func (s *Store) tierDecision(rule flows.TierRule) api.Decision {
	decision := api.Decision{
		Direction: rule.Direction.String(),
		Tier:      rule.Tier.String(),
		Rule:      int(rule.Number),
		Action:    rule.Action.String(),
		Cause:     rule.Case.Cause(),
	}
	p := s.tiers.levels.at(level{tier: rule.Tier, priority: rule.Priority}, rule.Slot)
	if p == nil || rule.Slot == crowdSlot {
		return decision
	}
	decision.Policy = p.name
	for _, r := range p.rules {
		if r.direction == rule.Direction && r.number == decision.Rule {
			decision.RuleName = r.name
		}
	}
	return decision
}

// allowance names a NetworkPolicy's rule.
func (s *Store) allowance(d flows.Direction, id uint32) api.Decision {
	decision := api.Decision{Direction: d.String(), Tier: "NetworkPolicy", Action: flows.Accept.String()}
	if r := s.compiled.rules[id]; r != nil {
		decision.Policy = r.grant.policy.name
		decision.Rule = r.grant.number
	}
	return decision
}
