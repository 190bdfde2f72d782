package overlay

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// directRouting keeps the host's part of the direct wire. If that fails, peers are reached by their tunnels.
type directRouting struct {
	*negotiation
	deps       feature.Deps
	view       *cluster.View
	wire       *host.WireKeeper
	reconciler *keep.Reconciler[directWire]
}

// directWire is what that part follows from. The zero value removes it.
type directWire struct {
	link              string
	subnets, standIns []netip.Prefix
	viewVersion       int
}

func newDirectRouting(deps feature.Deps, view *cluster.View, n *negotiation) *directRouting {
	d := &directRouting{negotiation: n, deps: deps, view: view}
	d.reconciler = keep.NewReconciler(deps.Keep, "direct routing", feature.CheckEvery, d.apply).UndoneByRestarts()
	d.wire = host.NewWireKeeper(deps.NFT, host.DirectTable, d.reconciler.Trigger)
	deps.Host.Subscribe(host.ChangedLinks, d.reconciler.Trigger)
	return d
}

// failure returns the error of a worker that has done more than wait.
func failure(worker keep.Worker) error {
	if _, err := worker.State(); !errors.Is(err, keep.ErrPending) {
		return err
	}
	return nil
}

func (d *directRouting) failed() bool { return failure(d.reconciler) != nil }

func (d *directRouting) step(now time.Time, in *engine.Inputs, complete bool) {
	d.decide(now, conditions{
		asked:    in.Settings.DirectRouting,
		possible: in.Plan.CannotRouteDirectly() == nil,
		failed:   d.failed(),
		complete: complete,
	})
}

func (d *directRouting) want(in *engine.Inputs, standIns []netip.Prefix) {
	var want directWire
	if d.open {
		want = directWire{in.Plan.Underlay.Link, in.Plan.Subnets, standIns, in.ClusterVersion}
	}
	d.reconciler.Want(want)
}

func (d *directRouting) apply(_ context.Context, want directWire, out *keep.Outcome) error {
	if want.link == "" {
		d.exchange.Close()
		return d.wire.Remove(out)
	}
	peers, _ := d.view.Routed()
	wire := host.Wire{
		Port:    api.Direct,
		Link:    want.link,
		Subnets: want.subnets,
		Peers:   append(peers, want.standIns...),
		Root:    d.deps.Flags.HostRoot,
	}
	if err := d.wire.Keep(wire, out); err != nil {
		return err
	}
	return d.exchange.Open(want.link)
}

// refusal returns why the setting is not in force, or nil.
func (d *directRouting) refusal(in *engine.Inputs) error {
	if !in.Settings.DirectRouting || !in.Plan.Valid() {
		return nil
	}
	if err := in.Plan.CannotRouteDirectly(); err != nil {
		return err
	}
	return failure(d.reconciler)
}

func (d *directRouting) report(in *engine.Inputs, result engine.Result, report *engine.Report) {
	if err := d.refusal(in); err != nil {
		report.Warn("SettingsRefused", fmt.Sprintf("directRouting is refused, and all peers are reached by a tunnel: %v", err))
		return
	}
	report.Mention(result, d.reconciler)
	report.Converging = report.Converging || d.usable && !d.reconciler.Converged()
}
