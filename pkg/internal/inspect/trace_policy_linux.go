package inspect

import (
	"context"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
)

const auditNote = "it passes only because networkPolicy is set to audit"

// applyPolicies adds to a leg what NetworkPolicies do with its packet. The switch's
// trace shows most of that, but the host applies the egress rules to what a pod sends through it.
func (n *node) applyPolicies(g *glossary, p Packet, hits []hit, leg Leg) Leg {
	throughHost := p.Side == FromGateway || leg.Outcome == ToHost
	if throughHost && len(g.isolating(p.Client, flows.Egress)) > 0 {
		notes, allowed := n.hostEgress(g, p)
		if !allowed {
			return droppedByHost(leg, p, notes)
		}
		leg.Notes = notes
	}
	leg.Notes = append(leg.Notes, g.switchPolicyNotes(p, hits)...)
	return leg
}

// hostEgress asks the agent whether the host lets out a packet from a pod that is isolated for egress.
func (n *node) hostEgress(g *glossary, p Packet) (notes []string, allowed bool) {
	connection := api.Connection{Protocol: p.Protocol, Source: p.Client, Destination: p.Destination}
	rule, _ := withTimeout(n.ctx, func(ctx context.Context) (uint32, error) {
		return n.agent.EgressRule(ctx, connection)
	})
	if rule != 0 {
		return []string{g.allowedNote(rule)}, true
	}

	notes = g.isolationNotes(p.Client, flows.Egress)
	status, _ := n.status()
	if status.Settings["networkPolicy"] == "audit" {
		return append(notes, auditNote), true
	}
	return notes, false
}

// droppedByHost returns what is left of a leg when the host's egress rules drop its packet.
func droppedByHost(leg Leg, p Packet, notes []string) Leg {
	dropped := Leg{
		Node:    leg.Node,
		Address: leg.Address,
		Outcome: Dropped,
		Table:   "the host's table plait-policy",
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
