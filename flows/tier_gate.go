package flows

import (
	"net/netip"
	"slices"

	of "github.com/plait-net/plait/ovs/openflow"
)

// TierBypassFlows returns those that pass what no tier judges. A direction needs them while any pod has a gate in it.
func TierBypassFlows(d Direction) []of.Flow {
	r := &rules{cookie: KindTier.Cookie()}
	r.add(d.table(), priorityTierReply, of.Where(state(of.CTReply, 0)), d.pass())
	r.add(d.table(), priorityTierReply, of.Where(state(of.CTRelated, of.CTReply)), d.pass())
	for _, f := range families {
		r.add(d.table(), priorityTierFragment, of.Where(f.packets(), of.LaterFragment()), d.pass())
		if d == Ingress {
			r.add(d.table(), priorityTierHost, of.Where(f.packets(), from(sideGateway), of.IPTTL.Is(HostTTL)), d.pass())
		}
	}
	return r.flows
}

// TierDefaultFlows returns the defaults of the tables that a direction's gates lead to.
func TierDefaultFlows(d Direction) []of.Flow {
	r := &rules{cookie: KindTier.Cookie()}
	r.add(d.peerTable(), priorityMiss, everything, Identity{}.assign(d))
	for _, tier := range []Tier{Admin, Baseline} {
		// What no rule matches is noted as a Pass of rule 0, so that the gates need not tell the two apart.
		noRule := TierRule{Tier: tier, Direction: d, Action: Pass}
		r.add(noRule.layout().table, priorityMiss, everything, noRule.verdict())
	}
	return r.flows
}

// GateFlows returns the flows that have the tiers judge the packets of a local address.
// The Baseline tier does so only if the address is not isolated.
func (p Policies) GateFlows(d Direction, addr netip.Addr) []of.Flow {
	const actionMask = 1<<caseShift - 1
	admin, baseline := tierLayouts[d][Admin], tierLayouts[d][Baseline]
	r := &rules{cookie: KindTier.Cookie(), flows: []of.Flow{p.DenialFlow(d, addr)}}
	r.add(d.table(), priorityAdminGate, unjudged(d, addr), of.Do(of.Set(baseline.rule.Is(0))).Goto(d.peerTable()))
	if !slices.Contains(p.Isolated[d], addr) {
		passed := d.pod(addr, admin.rule.Masked(uint64(Pass), actionMask))
		r.add(d.table(), priorityBaselineGate, passed, of.Goto(baseline.table))
	}
	return r.flows
}

func unjudged(d Direction, addr netip.Addr) of.Match {
	return d.pod(addr, tierLayouts[d][Admin].rule.Is(0))
}

// ShutGateFlow returns one that denies everything, for when the tiers' rules are lost. It needs the
// address's DenialFlow, and has the same key as the gate that it stands in for.
func ShutGateFlow(d Direction, addr netip.Addr) of.Flow {
	deny := of.Do(of.Set(d.TierDrop().term()), of.Resubmit(d.table()))
	r := &rules{cookie: KindTier.Cookie()}
	r.add(d.table(), priorityAdminGate, unjudged(d, addr), deny)
	return r.flows[0]
}

// DenialFlow returns the one of GateFlows that drops what a tier has denied, or in audit mode counts it.
func (p Policies) DenialFlow(d Direction, addr netip.Addr) of.Flow {
	flow := of.Flow{Table: d.table(), Priority: priorityDenial, Match: d.pod(addr, d.TierDrop().term())}
	flow.Cookie, flow.Instructions = p.refusal(d, addr, d.TierDrop())
	return flow
}
