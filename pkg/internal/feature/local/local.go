// Package local is the feature for this node's pods: their ports and flows, the
// CNI plugin's calls, and the files by which a container runtime finds that plugin.
package local

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/plan"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// Kind sets Inputs.Pods.
var Kind = feature.Kind{New: newFeature, Disable: removeFiles, Uninstall: removePods}

// filesEvery is short because a runtime cannot start a pod while the files are missing.
const filesEvery = time.Second

// linksSubject is the name under which repairs of pods' links and leases are counted.
const linksSubject = "pod links"

type local struct {
	deps     feature.Deps
	registry *pods.Registry
	changed  *feature.Signal
	cniTime  *prometheus.HistogramVec

	files   *keep.Reconciler[host.CNI]
	links   *keep.Reconciler[struct{}]
	records *keep.Reconciler[struct{}]
	leases  *keep.Reconciler[struct{}]
	storage *keep.Reconciler[struct{}]

	cni host.CNI
}

func newFeature(deps feature.Deps) (engine.Feature, error) {
	l := &local{deps: deps, changed: deps.NewSignal(), cniTime: newCNIHistogram(deps.Metrics), cni: cniFiles(deps.Flags)}
	registry, notes, err := pods.Open(deps.Flags.LeaseDir, l.changed.Raise, l.forget)
	if err != nil {
		return nil, err
	}
	l.registry = registry
	for _, note := range notes {
		deps.Events.Warn("LeaseDamaged", note)
	}
	l.files = keep.NewReconciler(deps.Keep, "CNI files", filesEvery, new(host.Installer).Keep)
	l.links = keep.NewReconciler(deps.Keep, linksSubject, feature.CheckEvery, l.repairLinks).UndoneByRestarts()
	// A restart of OVS deletes the links' qdiscs.
	l.records = keep.NewReconciler(deps.Keep, linksSubject, 2*feature.PollEvery, l.repairRecords).UndoneByRestarts()
	l.leases = keep.NewReconciler(deps.Keep, "leases", feature.CheckEvery, l.freeLeases).Unpausable()
	l.storage = keep.NewReconciler(deps.Keep, "lease folder", feature.PollEvery, l.checkStorage).Unpausable()
	l.storage.Want(struct{}{})
	l.links.Want(struct{}{})
	l.records.Want(struct{}{})
	l.leases.Want(struct{}{})
	deps.Host.SubscribePodLinks(func(link string) {
		l.registry.Suspect(link)
		l.links.Trigger()
		l.leases.Trigger()
	})
	return l, nil
}

func (l *local) Run(ctx context.Context) error {
	keep.RunAll(ctx, l.files, l.links, l.records, l.leases, l.storage)
	return nil
}

func (l *local) Step(in *engine.Inputs, wants *engine.Wants) {
	if !l.changed.Take() {
		return
	}
	before := in.Pods
	in.Pods = l.registry.List()
	in.PodsVersion++
	updatePorts(before, in.Pods, wants)
}

func (l *local) Report(in *engine.Inputs, result engine.Result) engine.Report {
	subnets := in.Plan.Subnets
	report := engine.Report{Describe: func(status *api.Status) {
		status.Pods = len(l.registry.List())
		status.FreeAddresses = l.registry.Free(subnets)
	}}
	report.Require(cniWorker{l.files})
	report.Require(l.storage)
	report.Mention(result, l.links, l.records, l.leases)
	reportOnPods(in, result, &report)
	return report
}

// Follow writes the CNI files when nothing else stands between the node and a new pod.
// Once written, they stay: without them, a runtime cannot even delete a pod.
func (l *local) Follow(state *engine.State) {
	for _, fault := range state.Faults {
		if !errors.As(fault, new(cniFault)) {
			return
		}
	}
	l.files.Want(l.cni)
}

func reportOnPods(in *engine.Inputs, result engine.Result, report *engine.Report) {
	var outdated []string
	for _, pod := range in.Pods {
		if reason := outdatedReason(pod, &in.Plan); reason != "" {
			outdated = append(outdated, fmt.Sprintf("%s %s", pod, reason))
		}
		if pod.Bandwidth == (api.Bandwidth{}) {
			continue
		}
		if err := result.Attached[pod.Link].MeterErr; err != nil {
			report.Warn("BandwidthNotLimited", fmt.Sprintf("the switch cannot limit the bandwidth of pod %s: %v", pod, err))
		}
	}
	if len(outdated) > 0 {
		report.Warn("PodsOutdated", "recreate these pods: "+strings.Join(keep.Abridge(outdated), "; "))
	}
}

// outdatedReason says why a pod does not fit the plan, or is "".
func outdatedReason(pod pods.Pod, p *plan.Plan) string {
	for i, subnet := range p.Subnets {
		if i >= len(pod.Addresses) || !subnet.Contains(pod.Addresses[i]) {
			return fmt.Sprintf("has no address in the node's subnet %s", subnet)
		}
	}
	// A lower MTU only costs some speed.
	if pod.MTU > p.MTU && p.Valid() {
		return fmt.Sprintf("has the old MTU %d in place of %d", pod.MTU, p.MTU)
	}
	return ""
}

func (l *local) repairLinks(_ context.Context, _ struct{}, out *keep.Outcome) (err error) {
	out.Changes, err = l.registry.Repair()
	return err
}

func (l *local) repairRecords(_ context.Context, _ struct{}, out *keep.Outcome) (err error) {
	out.Changes, err = l.registry.RepairRecords()
	return err
}

func (l *local) checkStorage(context.Context, struct{}, *keep.Outcome) error {
	return l.registry.CheckStorage()
}

// freeLeases frees the addresses of pods that vanished without a DEL.
func (l *local) freeLeases(ctx context.Context, _ struct{}, _ *keep.Outcome) error {
	const mostLogged = 8
	gone, err := l.registry.Sweep()
	for _, pod := range gone {
		l.deps.Events.Warn("PodLinkGone", fmt.Sprintf(
			"the link of pod %s is gone without a DEL; if the pod still runs, it has no network and must be recreated", pod))
	}
	if err != nil {
		return err
	}
	freed, err := l.registry.Reclaim(ctx)
	if len(freed) > 0 {
		first := freed[:min(len(freed), mostLogged)]
		l.deps.Log.Info("freed addresses that no pod has", zap.Int("count", len(freed)), zap.Stringers("first", first))
	}
	return err
}

// forget drops the connections of addresses, so that none reaches their next holder.
func (l *local) forget(ctx context.Context, addrs []netip.Addr) error {
	if err := host.Forget(addrs); err != nil {
		return err
	}
	if l.deps.Engine.State().Plan.Datapath == ovs.Kernel {
		return nil // the switch shares the kernel's table
	}
	return l.deps.Bridge.Forget(ctx, addrs)
}
