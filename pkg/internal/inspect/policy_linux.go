package inspect

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
)

// isolationDirection reports whether a cookie is that of a flow which isolates a pod, and in which direction.
// Such a flow drops what no rule allows, or in audit mode counts it.
func isolationDirection(cookie openflow.Cookie) (flows.Direction, bool) {
	drop := dropOrAuditOf(cookie)
	direction, _ := drop.Direction()
	return direction, drop == direction.Drop()
}

// dropOrAuditOf returns the reason for which a cookie's flow drops or counts packets, or 0.
func dropOrAuditOf(cookie openflow.Cookie) flows.Drop {
	if drop, ok := flows.DropOf(cookie); ok {
		return drop
	}
	if drop, ok := flows.AuditOf(cookie); ok {
		return drop
	}
	return 0
}

// policyTableDirection reports whether a table is one that has the NetworkPolicies and the tiers' gates, and which.
func policyTableDirection(table openflow.Table) (flows.Direction, bool) {
	name := tableNames[table]
	if name == "EgressPolicy" {
		return flows.Egress, true
	}
	return flows.Ingress, name == "IngressPolicy"
}

var tableNames = flows.Tables()

// policyFlow is the parts of a flow that tell which policies it belongs to.
type policyFlow struct {
	table        openflow.Table
	cookie       openflow.Cookie
	conjunctions []uint32
	addresses    []netip.Addr
}

// matchedAddresses returns the IP addresses in a flow's match. For a flow that isolates a pod, that is the pod's.
func matchedAddresses(flow openflow.Flow) []netip.Addr {
	var addresses []netip.Addr
	for _, field := range []openflow.Field{openflow.IPv4Src, openflow.IPv4Dst, openflow.IPv6Src, openflow.IPv6Dst} {
		if term, ok := flow.Match.Get(field); ok {
			prefix, _ := term.Prefix()
			addresses = append(addresses, prefix.Addr())
		}
	}
	return addresses
}

// isolating returns the policies that isolate a pod in one direction.
func (g *glossary) isolating(pod netip.Addr, direction flows.Direction) []api.Policy {
	var policies []api.Policy
	for _, policy := range g.policies {
		if slices.Contains(policy.Pods, pod) && slices.Contains(policy.Isolates, direction.String()) {
			policies = append(policies, policy)
		}
	}
	return policies
}

// policiesOf names the NetworkPolicies that a flow is a part of.
func (g *glossary) policiesOf(flow policyFlow) []string {
	var names []string
	if flows.KindOf(flow.cookie) == flows.KindPolicy {
		for _, id := range append(flow.conjunctions, flows.RuleOf(flow.cookie)) {
			if policy := g.policyByRule[id]; policy != nil {
				names = append(names, policy.Name)
			}
		}
	}
	if direction, isolates := isolationDirection(flow.cookie); isolates {
		for _, pod := range flow.addresses {
			for _, policy := range g.isolating(pod, direction) {
				names = append(names, policy.Name)
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// rule returns the NetworkPolicy's rule with the given id, and that policy's name. The name is "" if it is unknown.
func (g *glossary) rule(id uint32) (rule api.Rule, policyName string) {
	if policy := g.policyByRule[id]; policy != nil {
		for _, rule := range policy.Rules {
			if slices.Contains(rule.IDs, id) {
				return rule, policy.Name
			}
		}
	}
	return api.Rule{}, ""
}

// allowedNote returns the note for a packet that the rule with the given id allows.
func (g *glossary) allowedNote(id uint32) string {
	if rule, policy := g.rule(id); policy != "" {
		return fmt.Sprintf("allowed by %s rule %d of NetworkPolicy %s: %s", rule.Direction, rule.Number, policy, rule.Allows)
	}
	return fmt.Sprintf("allowed by the rule with the id %d, which only the agent could name", id)
}

// isolationNotes returns a note for each policy that isolates a pod, which says what that policy allows.
func (g *glossary) isolationNotes(pod netip.Addr, direction flows.Direction) []string {
	var notes []string
	for _, policy := range g.isolating(pod, direction) {
		var allows []string
		for _, rule := range policy.Rules {
			if rule.Direction == direction.String() {
				allows = append(allows, rule.Allows)
			}
		}
		if len(allows) == 0 {
			allows = []string{"nothing"}
		}
		notes = append(notes, fmt.Sprintf("NetworkPolicy %s isolates %s for %s, and allows %s",
			policy.Name, pod, direction, strings.Join(allows, "; ")))
		if policy.Problem != "" {
			notes = append(notes, policy.Problem)
		}
	}
	return notes
}
