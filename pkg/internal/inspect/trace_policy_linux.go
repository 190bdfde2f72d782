package inspect

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// policyTable applies the egress rules to what a pod sends through its host. Only an agent that leaves Services to
// kube-proxy has it.
const policyTable = "plait-policy"

// applyPolicies adds to a leg what policies do with its packet, in the switch and in policyTable.
func (n *node) applyPolicies(g *glossary, p Packet, hits []hit, leg Leg) (Leg, error) {
	if leg.Translation != nil {
		p.Destination = leg.Translation.Backend
	}
	throughHost := p.Side == FromGateway || leg.Outcome == ToHost
	if throughHost && p.Client.IsValid() && nft.Exists(policyTable) {
		notes, allowed, err := n.hostEgress(g, p)
		if err != nil {
			return Leg{}, fmt.Errorf("cannot tell whether the host's egress rules let the packet out: %w", err)
		}
		if !allowed {
			return droppedByHost(leg, p, notes), nil
		}
		leg.Notes = notes
	}
	leg.Decisions = g.decisions(hits)
	leg.Notes = append(leg.Notes, n.switchPolicyNotes(g, p, hits)...)
	if g.policiesErr != nil {
		leg.Notes = append(leg.Notes, fmt.Sprintf("NetworkPolicies cannot be named: %v", g.policiesErr))
	} else if err := g.clusterPolicies.err; err != nil && slices.ContainsFunc(hits, hit.ofTiers) {
		leg.Notes = append(leg.Notes, fmt.Sprintf("ClusterNetworkPolicies cannot be named: %v", err))
	}
	return leg, nil
}

// hostEgress reports whether the host lets out a packet from a pod of this node.
func (n *node) hostEgress(g *glossary, p Packet) (notes []string, allowed bool, err error) {
	if g.policiesErr != nil {
		// Only the agent knows the host's rules, but the switch shows whether any apply to this pod.
		entries, err := n.dumpFlows()
		if err != nil || isolatesForEgress(entries, p.Client) {
			return nil, false, fmt.Errorf("list the policies: %w", g.policiesErr)
		}
		return nil, true, nil
	}
	if len(g.isolating(p.Client, flows.Egress)) == 0 {
		return nil, true, nil
	}

	connection := api.Connection{Protocol: p.Protocol, Source: p.Client, Destination: p.Destination}
	rule, err := withTimeout(n.ctx, func(ctx context.Context) (uint32, error) {
		return n.agent.EgressRule(ctx, connection)
	})
	if err != nil {
		return nil, false, fmt.Errorf("look up the rule: %w", err)
	}
	if rule != 0 {
		return []string{g.allowedNote(rule)}, true, nil
	}

	status, err := n.status()
	if err != nil {
		return nil, false, fmt.Errorf("read the networkPolicy setting: %w", err)
	}
	notes = slices.Concat(g.isolationNotes(p.Client, flows.Egress), g.clusterPolicies.problems(p.Client, flows.Egress))
	if note := auditNote(status, g.podNames[p.Client]); note != "" {
		return append(notes, note), true, nil
	}
	return notes, false, nil
}

// auditNote names the setting by which the policies of a pod only count. It returns "" if they are enforced.
func auditNote(status api.Status, podName string) string {
	if status.Settings["networkPolicy"] == "audit" {
		return "it passes only because networkPolicy is set to audit"
	}
	namespace, _, _ := strings.Cut(podName, "/")
	if slices.Contains(status.AuditNamespaces, namespace) {
		return fmt.Sprintf("it passes the policies of %s only because that namespace is in auditNamespaces", namespace)
	}
	return ""
}

// isolatesForEgress reports whether any of the switch's flows isolates a pod for egress.
func isolatesForEgress(entries []openflow.Entry, pod netip.Addr) bool {
	for _, entry := range entries {
		direction, isolates := isolationDirection(entry.Cookie)
		if !isolates || direction != flows.Egress {
			continue
		}
		if slices.Contains(matchedAddresses(entry.Flow), pod) {
			return true
		}
	}
	return false
}

// droppedByHost returns what is left of a leg when the host's egress rules drop its packet.
func droppedByHost(leg Leg, p Packet, notes []string) Leg {
	dropped := Leg{
		Node:    leg.Node,
		Address: leg.Address,
		Outcome: Dropped,
		Table:   "the host's table " + policyTable,
		Reason:  flows.Egress.Drop().Meaning(),
		Notes:   notes,
	}
	// A packet that the host would have forwarded never gets to the switch.
	if p.Side != FromGateway {
		dropped.Steps = leg.Steps
	}
	return dropped
}

// decisions returns the rules that a packet has matched.
func (g *glossary) decisions(hits []hit) []api.Decision {
	var decisions []api.Decision
	for _, h := range hits {
		if matched, isRule := flows.TierRuleOf(h.cookie); isRule {
			decisions = append(decisions, g.clusterPolicies.decision(matched))
		}
		if id := flows.RuleOf(h.cookie); id != 0 {
			direction, _ := policyTableDirection(h.table)
			rule, policy := g.rule(id)
			decisions = append(decisions, api.Decision{
				Direction: direction.String(),
				Tier:      "NetworkPolicy",
				Policy:    policy,
				Rule:      rule.Number,
				Action:    flows.Accept.String(),
			})
		}
	}
	return decisions
}

// switchPolicyNotes explains each flow of a policy that a packet has hit.
func (n *node) switchPolicyNotes(g *glossary, p Packet, hits []hit) []string {
	var notes []string
	var previous hit
	for _, h := range hits {
		if id := flows.RuleOf(h.cookie); id != 0 {
			notes = append(notes, g.allowedNote(id))
		}
		if matched, isRule := flows.TierRuleOf(h.cookie); isRule {
			notes = append(notes, g.clusterPolicies.ruleNotes(matched)...)
		}
		if _, denies := denialDirection(h.cookie); denies && !previous.ofTierRule() {
			notes = append(notes, shutGateNote)
		}
		notes = append(notes, n.refusalNotes(g, p, h)...)
		previous = h
	}
	return notes
}

const shutGateNote = "the switch has lost the ClusterNetworkPolicies' rules, so the pod is closed until the agent reads them"

// refusalNotes explains a flow that drops or counts what a policy of either kind has not allowed. For any other it has none.
func (n *node) refusalNotes(g *glossary, p Packet, h hit) []string {
	drop := dropOrAuditOf(h.cookie)
	direction, byPolicy := drop.Direction()
	if !byPolicy {
		return nil
	}
	pod := p.Destination.Addr()
	if direction == flows.Egress {
		pod = p.Source.Addr()
	}
	var notes []string
	if drop == direction.Drop() {
		notes = g.isolationNotes(pod, direction)
	}
	notes = append(notes, g.clusterPolicies.problems(pod, direction)...)
	if flows.KindOf(h.cookie) == flows.KindAudit {
		status, _ := n.status() // without the agent, the flow does not tell which setting it is for
		note := auditNote(status, g.podNames[pod])
		notes = append(notes, cmp.Or(note, "it passes only because the pod's policies are in audit mode"))
	}
	return notes
}
