package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/plan"
	"github.com/plait-net/plait/pkg/internal/pods"
	"github.com/plait-net/plait/pkg/internal/policy"
)

// state is what the loop has achieved, for other goroutines to read. It is never changed.
type state struct {
	plan   plan.Plan
	config config.State
	// unready says why no pod can be added.
	unready    error
	switchDown bool
	warnings   []warning
	attached   map[string]attachment
	ports      map[string]ovs.PortState

	// policies is nil while they are off. judged has the pods whose policies are in
	// the switch, and hostNeeds is the version of the host's rules that goes with that.
	policies           *policy.Store
	judged             []pods.Pod
	hostNeeds, hostHas policing

	peers, flows int
	counters     api.Counters
	// outdated is closed when there is a newer state.
	outdated chan struct{}
}

// warning is a fault that does not keep the node from serving pods.
type warning struct {
	reason, message string
}

func startingState() *state {
	return &state{unready: errors.New("the agent is starting"), switchDown: true, outdated: make(chan struct{})}
}

// await returns the first state that fits, or the last one when ctx ends.
func (a *agent) await(ctx context.Context, fits func(*state) bool) (*state, bool) {
	for {
		s := a.state.Load()
		if fits(s) {
			return s, true
		}
		select {
		case <-s.outdated:
		case <-ctx.Done():
			return s, false
		}
	}
}

// unable returns the first reason why a new pod would not work.
func (l *loop) unable() error {
	_, err := l.database.get()
	if !l.peers.loaded && l.config.Usable {
		err = cmp.Or(l.sourceTrouble(), err, errNotLoaded)
	}
	if err = cmp.Or(err, l.planErr, l.ports.err, l.flows.err); err == nil && !l.policy.loaded {
		err = cmp.Or(l.sourceTrouble(), policy.ErrNotLoaded)
	}
	for _, d := range l.duties.vital() {
		_, failure := d.State()
		err = cmp.Or(err, failure)
	}
	return err
}

func (l *loop) unready() error {
	_, err := l.duties.cni.State()
	return cmp.Or(l.unable(), err)
}

func (l *loop) publish() {
	if l.unable() == nil {
		// Once written, the files stay: without them, a runtime cannot even delete a pod.
		l.duties.cni.Want(l.cni)
	}
	_, down := l.bridge.get()
	s := &state{
		plan: l.plan, config: l.config, unready: l.unready(), switchDown: down != nil, warnings: l.warnings(),
		attached: l.flows.attached, ports: l.ports.numbers, peers: l.peers.count, flows: l.flows.table.Len(),
		counters: api.Counters{Bundles: l.flows.bundles, FlowChanges: l.flows.changes, Transactions: l.ports.transactions},
		policies: l.policy.store, judged: l.flows.judged, hostNeeds: l.policy.host, outdated: make(chan struct{}),
	}
	if has := l.policed.Load(); has != nil {
		s.hostHas = *has
	}
	old := l.state.Swap(s)
	close(old.outdated)
	for _, w := range s.warnings {
		if !slices.Contains(old.warnings, w) {
			l.events.Warn(w.reason, w.message)
		}
	}
	l.tellReadiness(s.unready)
}

func (l *loop) warnings() (all []warning) {
	add := func(reason, format string, args ...any) {
		all = append(all, warning{reason, fmt.Sprintf(format, args...)})
	}
	if err := l.config.Refused; err != nil && l.config.Usable {
		add("SettingsRefused", "%v; the last good settings stay in force", err)
	}
	for _, pending := range l.config.Pending {
		add("SettingsPending", "%s", pending)
	}
	if err := l.sourceTrouble(); err != nil && l.peers.loaded {
		add("NodesStale", "%v; the network stays as it is", err)
	}
	if since := l.policy.blocked; l.policy.loaded && !since.IsZero() && time.Since(since) > slowList {
		add("PoliciesStale", "changes to NetworkPolicies, and new pods, wait for the list of all Pods from the API server")
	}
	if l.plan.Valid() && l.plan.MTU < l.config.MTU {
		add("SettingsLimited", "mtu is %d, but the tunnel over %s carries only %d, which pods get", l.config.MTU, l.plan.Underlay.Link, l.plan.MTU)
	}
	var stale []string
	for _, pod := range l.ports.pods {
		if problem := misfit(l.plan, pod); problem != "" {
			stale = append(stale, fmt.Sprintf("%s %s", pod, problem))
		}
	}
	if len(stale) > 0 {
		add("PodsOutdated", "recreate these pods: %s", strings.Join(keep.Abridge(stale), "; "))
	}
	for _, d := range l.duties.all() {
		warnings, err := d.State()
		for _, text := range warnings {
			add("HostProblem", "%s", text)
		}
		decides := d == duty(l.duties.cni) || slices.Contains(l.duties.vital(), d)
		if err != nil && !decides && !errors.Is(err, keep.ErrPending) && l.flows.err == nil && l.flows.synced != nil {
			add("HostProblem", "%v", err)
		}
	}
	return all
}

// misfit says how a pod differs from one that would be added now.
func misfit(p plan.Plan, pod pods.Pod) string {
	for i, subnet := range p.Subnets {
		if i >= len(pod.Addresses) || !subnet.Contains(pod.Addresses[i]) {
			return fmt.Sprintf("has no address in the node's subnet %s", subnet)
		}
	}
	if p.Valid() && pod.MTU != p.MTU {
		return fmt.Sprintf("has the old MTU %d in place of %d", pod.MTU, p.MTU)
	}
	return ""
}

// told is what the log last said about readiness.
type told struct {
	ready bool
	// reason has been the reason since the given time, and is logged once that is long enough.
	reason, logged string
	since          time.Time
}

func (l *loop) tellReadiness(unready error) {
	lasting := 500 * time.Millisecond // the steps of a normal start are not worth a warning
	if errors.Is(unready, keep.ErrPending) || errors.Is(unready, errNotLoaded) || errors.Is(unready, policy.ErrNotLoaded) {
		lasting = 10 * time.Second
	}
	t := &l.told
	if unready == nil {
		if !t.ready {
			l.log.Info("ready", zap.Int("peers", l.peers.count), zap.Int("pods", len(l.ports.pods)), zap.Int("flows", l.flows.table.Len()))
			l.events.Announce("PlaitReady", "Plait serves pods on this node")
		}
		*t = told{ready: true}
		return
	}
	if t.reason != unready.Error() {
		t.reason, t.since = unready.Error(), time.Now()
	}
	if wait := lasting - time.Since(t.since); wait > 0 {
		l.postpone(dirtyState, wait)
	} else if t.logged != t.reason {
		t.ready, t.logged = false, t.reason
		l.events.Warn("PlaitNotReady", "not ready: "+t.reason)
	}
}

// status completes the loop's state with what can be read at any time.
func (a *agent) status() api.Status {
	s, journal := a.state.Load(), a.journal.Summary()
	status := api.Status{
		Node: a.flags.NodeName, Version: version(), Ready: s.unready == nil, SwitchDown: s.switchDown, PausedUntil: journal.PausedUntil,
		Address: s.plan.Underlay.Address, Subnets: s.plan.Subnets, MTU: s.plan.MTU, Datapath: string(s.plan.Datapath),
		Tunnel: string(s.config.Tunnel), TunnelPort: s.config.Port(),
		Peers: s.peers, Pods: len(a.pods.List()), FreeAddresses: a.pods.Free(s.plan.Subnets), Flows: s.flows,
		Settings: s.config.Values(), SettingsHash: s.config.Hash(), Profiles: s.config.Profiles, Pending: s.config.Pending,
		Counters: s.counters,
		Paths:    api.Paths{OVSRunDir: a.flags.OVSRunDir, CNIConf: a.flags.CNIConf, CNIBinDir: a.flags.CNIBinDir, HostRoot: a.flags.HostRoot},
	}
	status.Counters.Repairs = journal.Repairs
	if s.unready != nil {
		status.Reason = s.unready.Error()
	}
	for _, w := range s.warnings {
		status.Warnings = append(status.Warnings, w.message)
	}
	for _, subject := range journal.Fights {
		status.Warnings = append(status.Warnings, "in a fight with another program over the "+subject)
	}
	if db, err := a.database.get(); err == nil {
		status.OVSVersion = db.Switch().Version
	}
	return status
}
