package inspect

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// clusterPolicies indexes the ClusterNetworkPolicies that select the node's pods. The zero value has none.
type clusterPolicies struct {
	// rules is by id. These ids have nothing to do with those of NetworkPolicies' rules.
	// Only policies that are refused for being too many share an id.
	rules map[uint32][]clusterRule
	// judging has the policies that select a pod, and have rules for a direction.
	judging map[subject][]*api.ClusterPolicy
	// err is set if the agent gave no list. One that is too old to give any makes no flows that would need it.
	err error
}

type clusterRule struct {
	api.ClusterRule
	policy *api.ClusterPolicy
}

type subject struct {
	pod       netip.Addr
	direction flows.Direction
}

func (n *node) clusterPolicies() clusterPolicies {
	policies, err := withTimeout(n.ctx, n.agent.ClusterPolicies)
	c := indexClusterPolicies(policies)
	c.err = err
	return c
}

func indexClusterPolicies(policies []api.ClusterPolicy) clusterPolicies {
	c := clusterPolicies{rules: map[uint32][]clusterRule{}, judging: map[subject][]*api.ClusterPolicy{}}
	for i := range policies {
		policy := &policies[i]
		for _, rule := range policy.Rules {
			for _, id := range rule.IDs {
				c.rules[id] = append(c.rules[id], clusterRule{ClusterRule: rule, policy: policy})
			}
		}
		c.addSubjects(policy, flows.Egress)
		c.addSubjects(policy, flows.Ingress)
	}
	return c
}

func (c clusterPolicies) addSubjects(policy *api.ClusterPolicy, direction flows.Direction) {
	if !slices.ContainsFunc(policy.Rules, func(rule api.ClusterRule) bool { return rule.Direction == direction.String() }) {
		return
	}
	for _, pod := range policy.Pods {
		key := subject{pod: pod, direction: direction}
		c.judging[key] = append(c.judging[key], policy)
	}
}

func ofTiers(cookie openflow.Cookie) bool { return flows.KindOf(cookie) == flows.KindTier }

// denialDirection is isolationDirection for the flow that drops or counts what a tier has denied.
func denialDirection(cookie openflow.Cookie) (flows.Direction, bool) {
	drop := dropOrAuditOf(cookie)
	direction, _ := drop.Direction()
	return direction, drop == direction.TierDrop()
}

// rule returns false unless exactly one policy is known to have the rule.
func (c clusterPolicies) rule(matched flows.TierRule) (clusterRule, bool) {
	if rules := c.rules[matched.ID()]; len(rules) == 1 {
		return rules[0], true
	}
	return clusterRule{}, false
}

// nameOf returns the name of the policy whose rule a cookie names, or "".
func (c clusterPolicies) nameOf(cookie openflow.Cookie) string {
	matched, isRule := flows.TierRuleOf(cookie)
	if rule, known := c.rule(matched); isRule && known {
		return rule.policy.Name
	}
	return ""
}

// namesOf names the policies that a flow is a part of. A pod's gates are a part of all that judge the pod.
func (c clusterPolicies) namesOf(flow policyFlow) []string {
	if _, denies := denialDirection(flow.cookie); !denies && !ofTiers(flow.cookie) {
		return nil
	}
	ids := flow.conjunctions
	if matched, isRule := flows.TierRuleOf(flow.cookie); isRule {
		ids = []uint32{matched.ID()}
	}
	var names []string
	for _, id := range ids {
		for _, rule := range c.rules[id] {
			names = append(names, rule.policy.Name)
		}
	}
	if direction, hasGates := policyTableDirection(flow.table); hasGates {
		for _, pod := range flow.addresses {
			for _, policy := range c.judging[subject{pod: pod, direction: direction}] {
				names = append(names, policy.Name)
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// decision describes a rule that a packet has matched. Without the agent it lacks only the names.
func (c clusterPolicies) decision(matched flows.TierRule) api.Decision {
	decision := api.Decision{
		Direction: matched.Direction.String(),
		Tier:      matched.Tier.String(),
		Rule:      int(matched.Number),
		Action:    matched.Action.String(),
		Cause:     matched.Case.Cause(),
	}
	if rule, known := c.rule(matched); known {
		decision.Policy = rule.policy.Name
		decision.RuleName = rule.Name
	}
	return decision
}

var actionVerbs = map[flows.Action]string{flows.Accept: "allowed", flows.Deny: "denied", flows.Pass: "passed on"}

// ruleNotes is decision in words.
func (c clusterPolicies) ruleNotes(matched flows.TierRule) []string {
	note := fmt.Sprintf("%s in the %s tier by %s rule %d",
		actionVerbs[matched.Action], matched.Tier, matched.Direction, matched.Number)
	rule, known := c.rule(matched)
	if rule.Name != "" {
		note += fmt.Sprintf(" %q", rule.Name)
	}
	if known {
		note += fmt.Sprintf(" of ClusterNetworkPolicy %s (priority %d): %s", rule.policy.Name, matched.Priority, rule.Matches)
	} else {
		note += fmt.Sprintf(" of a ClusterNetworkPolicy with priority %d, whose name is not known", matched.Priority)
	}
	if cause := matched.Case.Cause(); cause != "" {
		return []string{note, cause}
	}
	return []string{note}
}

// problems returns those of the policies that judge a pod. Any of them may be why a packet was not allowed.
func (c clusterPolicies) problems(pod netip.Addr, direction flows.Direction) []string {
	var problems []string
	for _, policy := range c.judging[subject{pod: pod, direction: direction}] {
		if policy.Problem != "" {
			problems = append(problems, policy.Problem)
		}
	}
	return keep.Abridge(problems)
}
