package inspect

import (
	"context"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
)

func (g *glossary) addPolicies(n *node) {
	g.policies, _ = within(n.ctx, n.agent.Policies)
	g.rules = map[uint32]*api.Policy{}
	for i, p := range g.policies {
		for _, rule := range p.Rules {
			for _, id := range rule.IDs {
				g.rules[id] = &g.policies[i]
			}
		}
	}
}

// policyDirection returns the direction in which a cookie's flow drops, or would drop, for a policy.
func policyDirection(c openflow.Cookie) (flows.Direction, bool) {
	drop, ok := flows.DropOf(c)
	if !ok {
		drop, ok = flows.AuditOf(c)
	}
	if drop == flows.Egress.Drop() {
		return flows.Egress, ok
	}
	return flows.Ingress, ok && drop == flows.Ingress.Drop()
}

// isolating returns the policies that isolate an address.
func (g glossary) isolating(addr netip.Addr, d flows.Direction) []api.Policy {
	return slices.DeleteFunc(slices.Clone(g.policies), func(p api.Policy) bool {
		return !slices.Contains(p.Pods, addr) || !slices.Contains(p.Isolates, d.String())
	})
}

var conjunction = regexp.MustCompile(`conjunction\((\d+),`)

// served names the policies that a flow is part of.
func (g glossary) served(f openflow.Flow, actions string) (names []string) {
	if len(g.policies) == 0 || !flows.OfPolicies(f) {
		return nil
	}
	ids := []uint32{flows.RuleOf(f.Cookie)}
	for _, match := range conjunction.FindAllStringSubmatch(actions, -1) {
		id, _ := strconv.ParseUint(match[1], 10, 32)
		ids = append(ids, uint32(id))
	}
	for _, id := range ids {
		if p := g.rules[id]; p != nil {
			names = append(names, p.Name)
		}
	}
	if d, isolates := policyDirection(f.Cookie); isolates {
		for _, field := range []openflow.Field{openflow.IPv4Src, openflow.IPv4Dst, openflow.IPv6Src, openflow.IPv6Dst} {
			if t, ok := f.Match.Get(field); ok {
				pod, _ := t.Prefix()
				for _, p := range g.isolating(pod.Addr(), d) {
					names = append(names, p.Name)
				}
			}
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (g glossary) allowedBy(id uint32) string {
	if p := g.rules[id]; p != nil {
		for _, rule := range p.Rules {
			if slices.Contains(rule.IDs, id) {
				return fmt.Sprintf("allowed by %s rule %d of NetworkPolicy %s: %s", rule.Direction, rule.Number, p.Name, rule.Allows)
			}
		}
	}
	return fmt.Sprintf("allowed by the rule with the id %d, which only the agent could name", id)
}

// wouldAllow says what each of the policies that isolate a pod lets through.
func (g glossary) wouldAllow(addr netip.Addr, d flows.Direction) (notes []string) {
	for _, p := range g.isolating(addr, d) {
		var allows []string
		for _, rule := range p.Rules {
			if rule.Direction == d.String() {
				allows = append(allows, rule.Allows)
			}
		}
		if len(allows) == 0 {
			allows = []string{"nothing"}
		}
		notes = append(notes, fmt.Sprintf("NetworkPolicy %s isolates %s for %s, and allows %s", p.Name, addr, d, strings.Join(allows, "; ")))
	}
	return notes
}

const auditNote = "it passes only because networkPolicy is set to audit"

// police adds what policies made of a traced packet: in the switch, and in the
// host for what a pod sends there.
func (n *node) police(g glossary, hits []hit, leg *Leg) {
	p := n.Packet
	if viaHost := p.Side == FromGateway || leg.Outcome == ToHost; viaHost && len(g.isolating(p.Client, flows.Egress)) > 0 {
		id, _ := within(n.ctx, func(ctx context.Context) (uint32, error) {
			return n.agent.EgressRule(ctx, api.Connection{Protocol: p.Protocol, Source: p.Client, Destination: p.Destination})
		})
		switch status, _ := n.status(); {
		case id != 0:
			leg.Notes = append(leg.Notes, g.allowedBy(id))
		case status.Settings["networkPolicy"] == "audit":
			leg.Notes = append(g.wouldAllow(p.Client, flows.Egress), auditNote)
		default:
			if p.Side == FromGateway {
				leg.Steps = nil
			}
			*leg = Leg{
				Node: leg.Node, Address: leg.Address, Outcome: Dropped, Table: "the host's table plait-policy", Reason: flows.Egress.Drop().Meaning(),
				Notes: g.wouldAllow(p.Client, flows.Egress), Steps: leg.Steps,
			}
			return
		}
	}
	for _, h := range hits {
		if id := flows.RuleOf(h.cookie); id != 0 {
			leg.Notes = append(leg.Notes, g.allowedBy(id))
		} else if d, denies := policyDirection(h.cookie); denies {
			leg.Notes = append(leg.Notes, g.wouldAllow([...]netip.Addr{p.Destination.Addr(), p.Source.Addr()}[d], d)...)
			if flows.KindOf(h.cookie) == flows.KindAudit {
				leg.Notes = append(leg.Notes, auditNote)
			}
		}
	}
}
