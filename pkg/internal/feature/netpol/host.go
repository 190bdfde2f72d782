package netpol

import (
	"context"
	"sync/atomic"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/policy"
	"github.com/plait-net/plait/pkg/internal/server"
)

// An agent that may not read Services cannot know their backends, which egress rules are about. So there an
// nftables table judges what pods send into the host, after kube-proxy's translation. Elsewhere there is no table.

// hostVersion is a version of the rules that the host enforces. The zero value stands for no table.
type hostVersion struct {
	judges bool
	// store is nil while policies are off or unknown.
	store   *policy.Store
	version int
	audit   auditScope
	// remembered names the isolated pods while they are unknown.
	remembered isolation
}

// includes reports whether v is the other version or a later one of the same store, or the other needs no table.
func (v hostVersion) includes(other hostVersion) bool {
	if !other.judges {
		return true
	}
	return v.store == other.store && v.version >= other.version && v.audit.version >= other.audit.version
}

// hostTable is the nftables table that judges what pods send into the host, as a host.PolicyRules is.
type hostTable interface {
	Keep(flows.Policies, *keep.Outcome) error
	Covers(flows.Policies) bool
}

// tableMaker takes what the table calls when another program has touched it.
type tableMaker func(deps feature.Deps, changed func()) hostTable

func newHostTable(deps feature.Deps, changed func()) hostTable {
	return host.NewPolicyRules(deps.NFT, changed)
}

// hostRules keeps that table.
type hostRules struct {
	table      hostTable
	reconciler *keep.Reconciler[hostVersion]
	wake       func()
	written    atomic.Pointer[hostVersion]
}

func newHostRules(deps feature.Deps, newTable tableMaker) *hostRules {
	h := &hostRules{wake: deps.Engine.Wake}
	h.written.Store(&hostVersion{})
	h.reconciler = keep.NewReconciler(deps.Keep, "policy rules", feature.CheckEvery, h.apply)
	h.table = newTable(deps, h.reconciler.Trigger)
	return h
}

// enforced returns the version that is in force.
func (h *hostRules) enforced() hostVersion { return *h.written.Load() }

func (h *hostRules) apply(_ context.Context, want hostVersion, out *keep.Outcome) error {
	rules := want.audit.applyTo(want.remembered.policies())
	if want.remembered != (isolation{}) && h.table.Covers(rules) {
		return nil // the previous agent's table has the full rules, so keep it
	}
	// The store may be ahead of the wanted version by now.
	written := want
	if want.store != nil {
		rules, written.version = want.store.ForHost()
		rules = want.audit.applyTo(rules)
	}
	if err := h.table.Keep(rules, out); err != nil {
		return err
	}
	if old := h.written.Swap(&written); *old != written {
		out.Expected = true
		h.wake()
	}
	return nil
}

func (n *netpol) Drops() []server.DropCount {
	ingress, egress := flows.Ingress.Drop().String(), flows.Egress.Drop().String()
	denied, audited := host.Unallowed()
	return []server.DropCount{
		{Reason: egress, Packets: denied},
		{Reason: egress, Audited: true, Packets: audited},
		// A series that starts at zero lets a rate see its first increase.
		{Reason: ingress},
		{Reason: ingress, Audited: true},
		{Reason: flows.Ingress.TierDrop().String()},
		{Reason: flows.Ingress.TierDrop().String(), Audited: true},
		{Reason: flows.Egress.TierDrop().String()},
		{Reason: flows.Egress.TierDrop().String(), Audited: true},
	}
}
