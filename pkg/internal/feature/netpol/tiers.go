package netpol

import (
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/policy"
)

var (
	tierBypassOwner = engine.Owner{Kind: "what passes all cluster policies"}
	tierTablesOwner = engine.Owner{Kind: "the cluster policies' tables"}
)

// tierRules knows which flows of the cluster policies the engine has been asked for.
// Those in the tiers' own tables are essential, since without any one of them a Deny might not match.
// The others share their tables with NetworkPolicies, and must not stop all commits when those fill one.
type tierRules struct {
	parts map[policy.Part]bool
	gates guards
	// The gates were made for these.
	gated, denied [2][]netip.Addr
	audit         auditScope
	podsVersion   int
}

// clear withdraws those that the first update of a store would not replace.
func (r *tierRules) clear(wants *engine.Wants) {
	for part := range r.parts {
		wants.SetEssential(engine.Owner(part), nil)
	}
	r.parts = map[policy.Part]bool{}
}

// apply reports whether it has made the gates anew, which it does with each change to the NetworkPolicies too.
func (r *tierRules) apply(update policy.Update, audit auditScope, in *engine.Inputs, wants *engine.Wants) (gatesChanged bool) {
	t := update.Tiers
	for part, all := range t.Flows {
		wants.SetEssential(engine.Owner(part), all)
		if len(all) == 0 {
			delete(r.parts, part)
		} else {
			r.parts[part] = true
		}
	}
	samePods := func(a, b [2][]netip.Addr) bool { return slices.EqualFunc(a[:], b[:], slices.Equal) }
	sameNode := !update.Changed && audit == r.audit && in.PodsVersion == r.podsVersion
	if sameNode && samePods(t.Gated, r.gated) && samePods(t.Denied, r.denied) {
		return false
	}
	r.gated = t.Gated
	r.denied = t.Denied
	r.audit = audit
	r.podsVersion = in.PodsVersion
	r.setGates(update.Policies, in, wants)
	for d, label := range deniedLabels {
		wants.SetLabel(label, joinAddresses(t.Denied[d]))
	}
	return true
}

func (r *tierRules) setGates(p flows.Policies, in *engine.Inputs, wants *engine.Wants) {
	var bypasses, defaults []openflow.Flow
	gates := map[netip.Addr][]openflow.Flow{}
	for _, d := range directions {
		if len(r.gated[d]) > 0 {
			bypasses = append(bypasses, flows.TierBypassFlows(d)...)
			defaults = append(defaults, flows.TierDefaultFlows(d)...)
		}
		for _, addr := range r.gated[d] {
			gates[addr] = append(gates[addr], p.GateFlows(d, addr)...)
		}
	}
	wants.SetFlows(tierBypassOwner, bypasses)
	wants.SetEssential(tierTablesOwner, defaults)
	r.gates.set("the gates of", gates, in.Pods, wants)
}

// union returns the addresses of two lists, in order.
func union(a, b []netip.Addr) []netip.Addr {
	all := slices.Concat(a, b)
	slices.SortFunc(all, netip.Addr.Compare)
	return slices.Compact(all)
}
