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

// applyPolicies adds to a leg what NetworkPolicies do with its packet, in the switch and in policyTable.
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
	leg.Notes = append(leg.Notes, n.switchPolicyNotes(g, p, hits)...)
	if g.policiesErr != nil {
		leg.Notes = append(leg.Notes, fmt.Sprintf("NetworkPolicies cannot be named: %v", g.policiesErr))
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
	notes = g.isolationNotes(p.Client, flows.Egress)
	if note := auditNote(status, g.isolating(p.Client, flows.Egress)); note != "" {
		return append(notes, note), true, nil
	}
	return notes, false, nil
}

// auditNote names the setting by which the policies that isolate a pod only count. It returns "" if they are enforced.
func auditNote(status api.Status, isolating []api.Policy) string {
	if status.Settings["networkPolicy"] == "audit" {
		return "it passes only because networkPolicy is set to audit"
	}
	for _, policy := range isolating {
		namespace, _, _ := strings.Cut(policy.Name, "/")
		if slices.Contains(status.AuditNamespaces, namespace) {
			return fmt.Sprintf("it passes the policies of %s only because that namespace is in auditNamespaces", namespace)
		}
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

// switchPolicyNotes explains each flow of a policy that a packet has hit.
func (n *node) switchPolicyNotes(g *glossary, p Packet, hits []hit) []string {
	var notes []string
	for _, h := range hits {
		if rule := flows.RuleOf(h.cookie); rule != 0 {
			notes = append(notes, g.allowedNote(rule))
			continue
		}
		direction, isolates := isolationDirection(h.cookie)
		if !isolates {
			continue
		}
		pod := p.Destination.Addr()
		if direction == flows.Egress {
			pod = p.Source.Addr()
		}
		notes = append(notes, g.isolationNotes(pod, direction)...)
		if flows.KindOf(h.cookie) == flows.KindAudit {
			status, _ := n.status() // without the agent, the flow does not tell which setting it is for
			note := auditNote(status, g.isolating(pod, direction))
			notes = append(notes, cmp.Or(note, "it passes only because the pod's policies are in audit mode"))
		}
	}
	return notes
}
