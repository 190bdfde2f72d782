package agent

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"time"

	"go.uber.org/zap"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/kube"
	"github.com/plait-net/plait/pkg/internal/plan"
)

// duties keep all that is outside the switch. Each has its own goroutine, so
// that neither a slow disk nor a slow program holds up a flow.
type duties struct {
	uplink      *keep.Reconciler[uplink]
	gateway     *keep.Reconciler[host.Gateway]
	routes      *keep.Reconciler[routing]
	firewall    *keep.Reconciler[firewalling]
	firewalld   *keep.Reconciler[plan.Plan]
	policies    *keep.Reconciler[policing]
	forwarding  *keep.Reconciler[[]netip.Prefix]
	dropIns     *keep.Reconciler[string]
	cni         *keep.Reconciler[host.CNI]
	podLinks    *keep.Reconciler[struct{}]
	leases      *keep.Reconciler[struct{}]
	saved       *keep.Reconciler[struct{}]
	node        *keep.Reconciler[announcement]
	workarounds *keep.Reconciler[programmed]
}

type duty interface {
	Run(context.Context)
	Trigger()
	Converged() bool
	State() (warnings []string, err error)
}

func (d *duties) all() []duty {
	return []duty{
		d.uplink, d.gateway, d.routes, d.firewall, d.firewalld, d.policies, d.forwarding,
		d.dropIns, d.cni, d.podLinks, d.leases, d.saved, d.node, d.workarounds,
	}
}

// vital returns the duties without which a new pod would not work.
func (d *duties) vital() []duty {
	return []duty{d.uplink, d.gateway, d.routes, d.firewall, d.policies, d.forwarding}
}

func newDuties(a *agent) *duties {
	// Nothing announces a change to a sysctl, a legacy iptables rule or a file.
	const often, filesEvery = 3 * time.Second, 400 * time.Millisecond
	crew := keep.Deps{Journal: a.journal, Log: a.log, Changed: a.waker(dirtyState)}
	d := &duties{
		uplink:      keep.NewReconciler(crew, "uplink bridge", often, a.keepUplink),
		gateway:     keep.NewReconciler(crew, "gateway", often, host.KeepGateway),
		routes:      keep.NewReconciler(crew, "routes", checkEvery, a.routeKeeper()),
		firewall:    keep.NewReconciler(crew, "firewall", checkEvery, a.firewallKeeper()),
		firewalld:   keep.NewReconciler(crew, "firewalld check", often, a.watchFirewalld()).Unpausable(),
		policies:    keep.NewReconciler(crew, "policy rules", checkEvery, a.policyKeeper()),
		forwarding:  keep.NewReconciler(crew, "FORWARD chain", often, tolerant(new(host.Forwarding).Keep)),
		dropIns:     keep.NewReconciler(crew, "drop-ins", often, new(host.DropIns).Keep),
		cni:         keep.NewReconciler(crew, "CNI files", filesEvery, new(host.Installer).Keep),
		podLinks:    keep.NewReconciler(crew, "pod links", 2*often, a.keepPodLinks),
		leases:      keep.NewReconciler(crew, "leases", checkEvery, a.keepLeases).Unpausable(),
		saved:       keep.NewReconciler(crew, "saved settings", checkEvery, a.saveSettings).Unpausable(),
		node:        keep.NewReconciler(crew, "Node", checkEvery, a.announce),
		workarounds: keep.NewReconciler(crew, "workarounds", checkEvery, a.workaroundKeeper()).Unpausable(),
	}
	d.dropIns.Want(a.flags.HostRoot)
	for _, always := range []*keep.Reconciler[struct{}]{d.podLinks, d.leases, d.saved} {
		always.Want(struct{}{})
	}
	return d
}

// tolerant turns the failure of a duty that most nodes can do without into a warning.
func tolerant[W any](apply func(context.Context, W, *keep.Outcome) error) func(context.Context, W, *keep.Outcome) error {
	return func(ctx context.Context, want W, out *keep.Outcome) error {
		if err := apply(ctx, want, out); err != nil {
			out.Warn("%v", err)
		}
		return nil
	}
}

// assign tells each duty what is wanted now.
func (l *loop) assign() {
	d := l.duties
	if l.todo&dirtySettings != 0 {
		d.saved.Trigger()
	}
	if l.plan.Valid() && !l.flows.syncedAt.IsZero() {
		l.assignHost()
	}
	// The flows have an error while flow-restore-wait is set, which keeps the workarounds away from the cache.
	if l.plan.Datapath == ovs.Userspace && l.flows.synced != nil && l.flows.err == nil {
		d.workarounds.Want(programmed{l.flows.syncedAt, l.flows.bundles})
	}
	if self := l.self.Load(); self != nil && l.underlay.IsValid() {
		d.node.Want(l.announcement(*self))
	}
}

func (a *agent) saveSettings(context.Context, struct{}, *keep.Outcome) error {
	return a.settings.Save()
}

func (a *agent) keepPodLinks(_ context.Context, _ struct{}, out *keep.Outcome) (err error) {
	out.Changes, err = a.pods.Repair()
	return err
}

// keepLeases frees the addresses of pods that vanished without a DEL.
func (a *agent) keepLeases(ctx context.Context, _ struct{}, _ *keep.Outcome) error {
	gone, err := a.pods.Sweep()
	for _, pod := range gone {
		a.events.Warn("PodLinkGone", fmt.Sprintf("the link of pod %s is gone without a DEL; if the pod still runs, it has no network and must be recreated", pod))
	}
	if err != nil {
		return err
	}
	freed, err := a.pods.Reclaim(ctx)
	if len(freed) > 0 {
		a.log.Info("freed addresses that no pod has", zap.Int("count", len(freed)), zap.Stringers("first", freed[:min(len(freed), 8)]))
	}
	return err
}

// announcement is what the Node should say, beside what it says.
type announcement struct {
	uid        string
	want, have map[string]string
	// available is true if the NetworkUnavailable condition must be cleared.
	available bool
}

var annotations = []string{api.AnnotationUnderlay, api.AnnotationSettings, api.AnnotationTunnel, api.AnnotationMTU}

func (l *loop) announcement(self kube.Self) announcement {
	want := maps.Clone(self.Annotations)
	delete(want, api.AnnotationUnderlay)
	if l.config.Underlay != "" || l.guessedUnderlay {
		want[api.AnnotationUnderlay] = l.underlay.String()
	}
	ready := l.unready() == nil
	// The hash tells of settings that are in force, and the host follows them a moment after the loop.
	if ready && !slices.ContainsFunc(l.duties.vital(), func(d duty) bool { return !d.Converged() }) {
		want[api.AnnotationSettings] = l.config.Hash()
		want[api.AnnotationTunnel] = fmt.Sprintf("%s:%d", l.plan.Tunnel, l.plan.Port)
		want[api.AnnotationMTU] = strconv.Itoa(l.plan.MTU)
	}
	return announcement{self.UID, want, self.Annotations, ready && !self.NetworkAvailable}
}

func (a *agent) announce(ctx context.Context, n announcement, _ *keep.Outcome) error {
	changed := map[string]string{}
	for _, key := range annotations {
		if n.want[key] != n.have[key] {
			changed[key] = n.want[key]
		}
	}
	if len(changed) == 0 && !n.available {
		return nil
	}
	return a.kube.Announce(ctx, a.flags.NodeName, changed, n.available)
}
