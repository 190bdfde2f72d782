// Package netpol is the feature that enforces NetworkPolicies and ClusterNetworkPolicies. Package policy compiles them.
package netpol

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/policy"
)

// Kind reads Inputs.Pods, Inputs.Settings, Inputs.Plan, Inputs.Cluster and Inputs.ServiceMode, and sets
// Inputs.Isolated, Inputs.Policies and Inputs.PolicyNeedsServices.
var Kind = feature.Kind{New: newFeature}

const (
	// slowList is how long policies may wait for the list of all Pods without a warning.
	slowList = 10 * time.Second
	// reconsiderEvery is how often a policy that this node has refused gets another chance.
	reconsiderEvery = 5 * time.Minute
)

type netpol struct {
	deps     feature.Deps
	changed  *feature.Signal
	latency  prometheus.Histogram
	auditing prometheus.Gauge
	host     *hostRules
	// newWatch is nil without an API server.
	newWatch func() watch
	// source is nil while policies are off.
	source atomic.Pointer[source]
	tasks  *tasks

	// The rest belongs to the engine's goroutine.
	basis basis
	// loaded is true once the policies have been compiled. Until then the switch keeps the
	// rules that it has, and the pods that its bridge names stay isolated.
	loaded bool
	// inherited is true if the switch had a pipeline when the agent started.
	inherited bool
	// adopted is what stands in for the policies. It is nil before Adopt, and once they are loaded.
	adopted *adoption
	audit   auditScope
	// store is the one that the flows were made from.
	store    *policy.Store
	flows    switchRules
	tiers    tierRules
	handover handover
	// hostWants is what the host's table should hold, and hostHas what it did hold at the last Step.
	hostWants, hostHas hostVersion
	waiter             waiter
	problems           []string
	// eventSince is when the oldest event arrived that is not yet in the switch.
	eventSince time.Time
	// Refused policies were last reconsidered at that time, in that session of the switch.
	reconsideredAt time.Time
	session        int
}

// basis identifies the inputs of the last attempt to compile.
type basis struct {
	podsVersion, settingsVersion, clusterVersion int
	subnets                                      []netip.Prefix
	serviceMode                                  api.ServiceMode
}

func newFeature(deps feature.Deps) (engine.Feature, error) {
	n := newNetpol(deps, newHostTable)
	if deps.Kube != nil {
		n.newWatch = func() watch { return deps.Kube.NewPolicyWatch(deps.Flags.NodeName) }
	}
	return n, nil
}

func newNetpol(deps feature.Deps, newTable tableMaker) *netpol {
	latency := promauto.With(deps.Metrics).NewHistogram(prometheus.HistogramOpts{
		Name:    "plait_policy_to_switch_seconds",
		Help:    "Time from the oldest policy, pod or namespace event of a bundle until it is committed.",
		Buckets: engine.SecondsBuckets,
	})
	auditing := promauto.With(deps.Metrics).NewGauge(prometheus.GaugeOpts{
		Name: "plait_policy_audit",
		Help: "1 if the policies of the pods in some or all namespaces only count what they would drop.",
	})
	return &netpol{
		deps:     deps,
		changed:  deps.NewSignal(),
		latency:  latency,
		auditing: auditing,
		tasks:    newTasks(),
		host:     newHostRules(deps, newTable),
	}
}

func (n *netpol) Run(ctx context.Context) error {
	n.host.reconciler.Run(ctx)
	n.tasks.stop()
	return nil
}

func (n *netpol) Step(in *engine.Inputs, wants *engine.Wants) {
	in.Policies = n
	n.followSettings(in.Settings)
	if !in.Plan.Valid() {
		return
	}
	due := n.changed.Take()
	src := n.source.Load()
	due = n.inputsChanged(in, src != nil && src.needsPeers) || due
	if src != nil {
		due = n.reconsider(src.store, in.Bridge.Session) || due
		due = blame(src.store, wants) || due
		due = src.waiting() || due // the wait has a time limit
	}
	if due {
		n.audit.follow(in)
		n.compile(src, in, wants)
	}
	if due && n.adopted != nil {
		n.adopted.standIn(n.audit, in, wants)
	}
	if src != nil {
		src.followNeeds()
	}
	n.hostHas = n.host.enforced()
	if n.loaded {
		n.flows.leaveToHost(n.handover.hostJudges && (n.hostHas.judges || n.flows.leftToHost), wants)
	}
	in.PolicyNeedsServices = !n.flows.leftToHost
}

// followSettings starts or stops the watches.
func (n *netpol) followSettings(settings config.State) {
	on := n.newWatch != nil && settings.Usable && settings.NetworkPolicy != config.PolicyOff
	switch src := n.source.Load(); {
	case on && src == nil:
		n.source.Store(startSource(n.newWatch(), n.tasks, n.changed.Raise))
	case !on && src != nil:
		src.stop()
		n.source.Store(nil)
	}
}

func (n *netpol) inputsChanged(in *engine.Inputs, needsPeers bool) bool {
	last := n.basis
	n.basis = basis{
		podsVersion:     in.PodsVersion,
		settingsVersion: in.SettingsVersion,
		clusterVersion:  in.ClusterVersion,
		subnets:         in.Plan.Subnets,
		serviceMode:     in.ServiceMode,
	}
	return last.podsVersion != in.PodsVersion ||
		last.settingsVersion != in.SettingsVersion ||
		last.serviceMode != in.ServiceMode ||
		needsPeers && last.clusterVersion != in.ClusterVersion ||
		!slices.Equal(last.subnets, in.Plan.Subnets)
}

// reconsider gives refused policies another chance from time to time, and with each new run of the switch.
func (n *netpol) reconsider(store *policy.Store, session int) (changed bool) {
	if session == n.session && time.Since(n.reconsideredAt) < reconsiderEvery {
		return false
	}
	n.session = session
	n.reconsideredAt = time.Now()
	return store.Reconsider()
}

// blame refuses the policy behind a flow that the switch has rejected. The flow's
// owner serves all policies, so holding that back would take the others' rules along.
func blame(store *policy.Store, wants *engine.Wants) (changed bool) {
	rejections := wants.Rejections()
	if len(rejections) == 0 {
		return false
	}
	first := rejections[0]
	if first.NoRoom {
		changed = store.MakeRoom(directionOf(first.Flow), first.Err)
	} else {
		ids := append(first.Flow.Instructions.Conjunctions(), flows.RuleOf(first.Flow.Cookie))
		changed = store.Blame(ids, first.Err)
	}
	if changed {
		wants.Retry()
	}
	return changed
}

// compile takes the source, or nil while policies are off.
func (n *netpol) compile(src *source, in *engine.Inputs, wants *engine.Wants) {
	update := policy.Update{Changed: true, BlocksChanged: true, PortsChanged: true}
	var store *policy.Store
	var err error
	if src != nil {
		store = src.store
		update, err = src.compile(in)
	}
	if err != nil {
		return // a list is missing, and its arrival brings another step
	}
	// Another store knows nothing of the flows that were made before it.
	if !n.loaded || store != n.store {
		n.flows.clear(wants)
		n.tiers.clear(wants)
	}
	update.Policies = n.audit.applyTo(update.Policies)
	update.Policies.AllInSwitch = true // leaveToHost makes the exception
	n.flows.apply(update, n.audit, in, wants)
	if gatesChanged := n.tiers.apply(update, n.audit, in, wants); gatesChanged {
		in.Isolated = union(update.Policies.Isolated[flows.Ingress], update.Tiers.Denied[flows.Ingress])
	}
	n.loaded = true
	n.adopted = nil
	n.problems = update.Problems
	n.store = store
	if in.ServiceMode != "" {
		n.handover.set(in.ServiceMode == api.ServicesLeft)
	}
	n.hostWants = hostVersion{}
	if n.handover.needsTable {
		n.hostWants = hostVersion{judges: true, store: store, version: update.HostVersion, audit: n.audit}
	}
	// An audited pod need not wait, since nothing of its own is dropped meanwhile.
	waiting := slices.DeleteFunc(slices.Clone(update.Waiting), update.Policies.Audits)
	n.waiter.compiled(in.Pods, n.hostWants, waiting)
	n.eventSince = cmp.Or(n.eventSince, update.Since)
}

func (n *netpol) Report(in *engine.Inputs, result engine.Result) engine.Report {
	if result.Committed && !n.eventSince.IsZero() {
		n.latency.Observe(time.Since(n.eventSince).Seconds())
	}
	if result.InSync {
		n.eventSince = time.Time{}
	}
	if n.handover.finish(result.InSync) {
		n.changed.Raise()
	}
	if result.Programmed {
		n.wantHostRules(in, result)
	}

	report := engine.Report{Incomplete: !n.loaded && !n.inherited}
	report.Waiting = n.waiter.waiting(in.Pods, n.hostHas)
	n.reportOnWatches(&report)
	n.reportAudit(in.Settings.Settings, &report)
	for _, problem := range n.problems {
		report.Warn("PolicyRefused", problem)
	}
	report.Require(n.host.reconciler)
	return report
}

func (n *netpol) reportOnWatches(report *engine.Report) {
	var trouble error
	var slow bool
	if src := n.source.Load(); src != nil {
		if err := src.watch.Unsupported(); err != nil {
			report.Warn("PolicyRefused", err.Error())
		}
		trouble = src.watch.Trouble()
		slow = src.waiting() && time.Since(src.waitingSince) > slowList
	}
	switch {
	case !n.loaded:
		report.Fault(trouble)
		report.Fault(policy.ErrNotLoaded)
	case trouble != nil:
		report.Warn("PoliciesStale", fmt.Sprintf("%v; the last known policies stay in force", trouble))
	case slow:
		report.Warn("PoliciesStale", "some policies, and new pods, wait for the list of all Pods, Nodes or Services")
	}
}

// wantHostRules has the table removed only once the switch judges all. Until the policies are known, it falls
// back on what the bridge remembers.
func (n *netpol) wantHostRules(in *engine.Inputs, result engine.Result) {
	switch {
	case n.loaded && (n.hostWants.judges || result.InSync):
		n.host.reconciler.Want(n.hostWants)
	case !n.loaded && n.handover.hostJudges:
		remembered := isolationOf(in.Bridge.Labels).among(in.Pods)
		if remembered != (isolation{}) {
			n.host.reconciler.Want(hostVersion{judges: true, remembered: remembered, audit: n.audit})
		}
	}
}
