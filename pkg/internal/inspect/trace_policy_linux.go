package inspect

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/nft"
)

const auditNote = "it passes only because networkPolicy is set to audit"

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
	leg.Notes = append(leg.Notes, g.switchPolicyNotes(p, hits)...)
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
	if status.Settings["networkPolicy"] == "audit" {
		return append(notes, auditNote), true, nil
	}
	return notes, false, nil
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
func (g *glossary) switchPolicyNotes(p Packet, hits []hit) []string {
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
			notes = append(notes, auditNote)
		}
	}
	return notes
}
