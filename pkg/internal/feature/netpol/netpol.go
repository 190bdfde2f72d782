// Package netpol is the feature that enforces NetworkPolicies, in the switch and in the host.
// Package policy compiles them.
package netpol

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/policy"
)

// Kind reads Inputs.Pods, Inputs.Settings and Inputs.Plan.
var Kind = feature.Kind{New: newFeature}

const (
	// slowList is how long policies may wait for the Pods without a warning.
	slowList = 10 * time.Second
	// retryTime covers a kubelet's next try at a pod whose ADD gave up on that list.
	retryTime = 2 * time.Minute
)

type netpol struct {
	deps    feature.Deps
	changed *feature.Signal
	latency prometheus.Histogram
	tasks   *tasks
	host    *hostRules
	// store is nil while policies are off.
	store atomic.Pointer[policy.Store]

	// The rest belongs to the engine's goroutine.
	watches, allPods task
	// The inputs of the last attempt to compile.
	podsVersion, settingsVersion int
	subnets                      []netip.Prefix
	// loaded is true once they have been compiled. Until then the switch keeps the
	// rules that it has, and the pods that its bridge names stay isolated.
	loaded bool
	// inherited is true if the switch had a pipeline when the agent started.
	inherited bool
	policies  flows.Policies
	members   map[netip.Addr]bool
	hostWants hostVersion
	waiter    waiter
	// since is when the oldest event arrived that is not yet in the switch.
	since time.Time
	// blocked is since when a change has been waiting for the list of all Pods, and
	// wantedUntil is how long that list is wanted even if nothing waits any more.
	blocked, wantedUntil time.Time
}

func newFeature(deps feature.Deps) (engine.Feature, error) {
	latency := promauto.With(deps.Metrics).NewHistogram(prometheus.HistogramOpts{
		Name:    "plait_policy_to_switch_seconds",
		Help:    "Time from the oldest policy, pod or namespace event of a bundle until it is committed.",
		Buckets: engine.SecondsBuckets,
	})
	return &netpol{
		deps:    deps,
		changed: deps.NewSignal(),
		latency: latency,
		tasks:   newTasks(),
		host:    newHostRules(deps),
		members: map[netip.Addr]bool{},
	}, nil
}

func (n *netpol) Run(ctx context.Context) error {
	n.host.reconciler.Run(ctx)
	n.tasks.stop()
	return nil
}

func (n *netpol) Step(in *engine.Inputs, wants *engine.Wants) {
	lingers := !n.wantedUntil.IsZero()
	changed := n.changed.Take() || lingers || n.podsVersion != in.PodsVersion || n.settingsVersion != in.SettingsVersion ||
		!slices.Equal(n.subnets, in.Plan.Subnets)
	if !changed {
		return
	}
	n.podsVersion = in.PodsVersion
	n.settingsVersion = in.SettingsVersion
	n.subnets = in.Plan.Subnets
	n.followPolicies(in.Settings)
	if in.Plan.Valid() {
		n.compile(in, wants)
	}
}

// followPolicies starts or stops their watches, as the settings say.
func (n *netpol) followPolicies(settings config.State) {
	on := n.deps.Kube != nil && settings.Usable && settings.NetworkPolicy != config.PolicyOff
	switch {
	case !on:
		n.allPods.stop()
		n.watches.stop()
		n.store.Store(nil)
	case n.store.Load() == nil:
		store := policy.NewStore(n.changed.Raise)
		n.store.Store(store)
		n.watches = n.tasks.start(func(ctx context.Context) { n.deps.Kube.FollowPolicies(ctx, n.deps.Flags.NodeName, store) })
	}
}

var rulesOwner = engine.Owner{Kind: "the policies' rules"}

func memberOwner(addr netip.Addr) engine.Owner { return engine.OwnerAt("the policies' peer", addr) }

func (n *netpol) compile(in *engine.Inputs, wants *engine.Wants) {
	store := n.store.Load()
	update := policy.Update{Changed: true}
	if store != nil {
		node := policy.Node{Subnets: in.Plan.Subnets}
		for _, pod := range in.Pods {
			node.Pods = append(node.Pods, policy.Local{Name: pod.Name, UID: pod.UID, Addresses: pod.Addresses})
		}
		var err error
		update, err = store.Compile(node)
		n.followAllPods(store, update.NeedsPods, err == nil)
		if err != nil {
			return
		}
	} else {
		for addr := range n.members {
			wants.SetFlows(memberOwner(addr), nil)
		}
		clear(n.members)
		n.blocked, n.wantedUntil = time.Time{}, time.Time{}
	}
	audit := in.Settings.NetworkPolicy == config.PolicyAudit
	update.Policies.Audit = audit
	if update.Changed || audit != n.policies.Audit {
		wants.SetEssential(rulesOwner, update.Policies.Flows())
		setIsolationLabels(update.Policies, wants)
	}
	for addr, rules := range update.Members {
		wants.SetFlows(memberOwner(addr), update.Policies.Member(addr, rules))
		if len(rules) == 0 {
			delete(n.members, addr)
		} else {
			n.members[addr] = true
		}
	}
	n.loaded = true
	n.policies = update.Policies
	n.hostWants = hostVersion{store: store, version: update.HostVersion, audit: audit}
	n.waiter.compiled(in.Pods, n.hostWants)
	n.since = cmp.Or(n.since, update.Since)
}

// followAllPods starts or stops their watch.
func (n *netpol) followAllPods(store *policy.Store, needed, compiled bool) {
	now := time.Now()
	switch {
	case needed && !compiled:
		n.blocked, n.wantedUntil = cmp.Or(n.blocked, now), now.Add(retryTime)
	case needed:
		n.blocked, n.wantedUntil = time.Time{}, time.Time{}
	default:
		n.blocked = time.Time{}
	}
	switch wanted := needed || now.Before(n.wantedUntil); {
	case !wanted:
		n.wantedUntil = time.Time{}
		n.allPods.stop()
	case !n.allPods.running():
		n.allPods = n.tasks.start(func(ctx context.Context) { n.deps.Kube.FollowAllPods(ctx, store) })
	}
}

func (n *netpol) Report(in *engine.Inputs, result engine.Result) engine.Report {
	if result.Committed && !n.since.IsZero() {
		n.latency.Observe(time.Since(n.since).Seconds())
	}
	if result.InSync {
		n.since = time.Time{}
	}
	if result.Programmed {
		n.wantHostRules(in)
	}

	report := engine.Report{Incomplete: !n.loaded && !n.inherited}
	if !n.loaded && n.deps.Kube != nil {
		report.Fault(n.deps.Kube.Trouble())
	}
	if !n.loaded {
		report.Fault(policy.ErrNotLoaded)
	}
	if n.loaded && !n.blocked.IsZero() && time.Since(n.blocked) > slowList {
		report.Warn("PoliciesStale", "changes to NetworkPolicies, and new pods, wait for the list of all Pods from the API server")
	}
	report.Require(n.host.reconciler)
	report.Waiting = n.waiter.waiting(in.Pods, n.host.enforced())
	return report
}

// wantHostRules falls back on what the bridge remembers, until the policies are known.
func (n *netpol) wantHostRules(in *engine.Inputs) {
	if n.loaded {
		n.host.reconciler.Want(n.hostWants)
		return
	}
	if remembered := isolationOf(in.Bridge.Labels); remembered != (isolation{}) {
		n.host.reconciler.Want(hostVersion{remembered: remembered, audit: in.Settings.NetworkPolicy == config.PolicyAudit})
	}
}
