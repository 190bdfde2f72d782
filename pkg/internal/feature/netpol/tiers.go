package netpol

import (
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/policy"
)

var gatesOwner = engine.Owner{Kind: "the gates of the cluster policies"}

// tierRules knows which flows of the cluster policies the engine has been asked for.
// They are all essential, since without any one of them a Deny might not match.
type tierRules struct {
	parts map[policy.Part]bool
	// The gates were made for these.
	gated, denied [2][]netip.Addr
	audit         auditScope
}

// clear withdraws those that the first update of a store would not replace.
func (r *tierRules) clear(wants *engine.Wants) {
	for part := range r.parts {
		wants.SetEssential(engine.Owner(part), nil)
	}
	r.parts = map[policy.Part]bool{}
}

// apply reports whether it has made the gates anew, which it does with each change to the NetworkPolicies too.
func (r *tierRules) apply(update policy.Update, audit auditScope, wants *engine.Wants) (gatesChanged bool) {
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
	if !update.Changed && audit == r.audit && samePods(t.Gated, r.gated) && samePods(t.Denied, r.denied) {
		return false
	}
	r.gated = t.Gated
	r.denied = t.Denied
	r.audit = audit
	wants.SetEssential(gatesOwner, gateFlows(update.Policies, t.Gated))
	for d, label := range deniedLabels {
		wants.SetLabel(label, joinAddresses(t.Denied[d]))
	}
	return true
}

func gateFlows(p flows.Policies, gated [2][]netip.Addr) (all []openflow.Flow) {
	for _, d := range directions {
		if len(gated[d]) > 0 {
			all = append(all, flows.TierTableFlows(d)...)
		}
		for _, addr := range gated[d] {
			all = append(all, p.GateFlows(d, addr)...)
		}
	}
	return all
}

// union returns the addresses of two lists, in order.
func union(a, b []netip.Addr) []netip.Addr {
	all := slices.Concat(a, b)
	slices.SortFunc(all, netip.Addr.Compare)
	return slices.Compact(all)
}
