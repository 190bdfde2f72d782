package services

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/hostproxy"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/nft"
	"github.com/plait-net/plait/pkg/internal/server"
	"github.com/plait-net/plait/pkg/internal/service"
)

// hostTable is the nftables table, as a *hostproxy.Table is.
type hostTable interface {
	Set(name string, served *service.Served)
	Keep(*keep.Outcome) (rewritten bool, err error)
	Remove(*keep.Outcome) error
}

// healthPorts answers load balancers, as a *hostproxy.Health does.
type healthPorts interface {
	Set(name string, served *service.Served)
	Keep(*keep.Outcome)
	Close()
}

// hostWants is what the host should do.
type hostWants struct {
	on bool
	// waiting is true while it should be on, but the Services are not known. What an earlier agent left stays in force.
	waiting bool
	// version rises with each change to the Services.
	version int
}

// hostSide is the part of replaceKubeProxy. It has a goroutine of its own, and does not wait for the switch.
type hostSide struct {
	table      hostTable
	health     healthPorts
	reconciler *keep.Reconciler[hostWants]
	sweeper    *sweeper

	// Load balancers are told that the node is healthy while both of these are true.
	tableServes, switchServes atomic.Bool

	// wants belongs to the engine's goroutine.
	wants hostWants

	mu sync.Mutex
	// pending has the changes that the table and the health ports have yet to be given.
	// If startOver is true, they must first forget the others.
	pending   map[string]*service.Served
	startOver bool
}

func newHostSide(deps feature.Deps) *hostSide {
	h := &hostSide{sweeper: newSweeper(deps, "Services' connections in the host", sweepHost)}
	// Nothing announces that a health port has become free.
	h.reconciler = keep.NewReconciler(deps.Keep, "Services' table", feature.PollEvery, h.apply)
	h.table = hostproxy.NewTable(deps.NFT, h.reconciler.Trigger)
	h.health = hostproxy.NewHealth(func() bool { return h.tableServes.Load() && h.switchServes.Load() })
	return h
}

func (h *hostSide) run(ctx context.Context) {
	keep.RunAll(ctx, h.reconciler, h.sweeper.reconciler)
	h.health.Close()
}

// follow turns the host's side on or off.
func (h *hostSide) follow(in *engine.Inputs, phase phase, store *service.Store) {
	replace := in.Settings.ReplaceKubeProxy
	if !in.Settings.Usable {
		return
	}
	h.wants.waiting = replace && phase != translating
	switch on := replace && phase == translating; {
	case on && !h.wants.on:
		h.wants.on = true
		h.note(asNew(store.Served()))
	case !on && h.wants.on:
		h.wants.on = false
		h.sweeper.forget()
		h.mu.Lock()
		h.pending = nil
		h.startOver = true
		h.mu.Unlock()
	}
	h.reconciler.Want(h.wants)
}

func (h *hostSide) note(changes []service.Change) {
	if !h.wants.on || len(changes) == 0 {
		return
	}
	h.wants.version++
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.pending == nil {
		h.pending = map[string]*service.Served{}
	}
	for _, change := range changes {
		h.pending[subject(change).Name] = change.New
	}
	h.sweeper.note(changes)
	h.reconciler.Want(h.wants)
}

func (h *hostSide) apply(_ context.Context, want hostWants, out *keep.Outcome) error {
	switch {
	case want.waiting:
		h.tableServes.Store(nft.Exists(hostproxy.TableName))
		h.health.Keep(out)
		return nil
	case want.on:
		return h.serve(out)
	}
	return h.remove(out)
}

// remove ends all serving, and forgets the Services.
func (h *hostSide) remove(out *keep.Outcome) error {
	h.tableServes.Store(false)
	h.health.Close()
	return h.table.Remove(out)
}

func (h *hostSide) serve(out *keep.Outcome) error {
	h.mu.Lock()
	pending, startOver, version := h.pending, h.startOver, h.sweeper.version()
	h.pending = nil
	h.startOver = false
	h.mu.Unlock()

	if startOver {
		_ = h.remove(out) // it forgets even if it fails, and Keep replaces what is left
	}
	for name, served := range pending {
		h.table.Set(name, served)
	}
	rewritten, err := h.table.Keep(out)
	h.tableServes.Store(err == nil)
	// The health ports follow the table, so that no load balancer sends clients before that can serve them.
	for name, served := range pending {
		h.health.Set(name, served)
	}
	h.health.Keep(out)
	if err != nil {
		return err
	}
	if rewritten {
		version = h.sweeper.again()
	}
	h.sweeper.inForce(version)
	return nil
}

func (h *hostSide) report(report *engine.Report, result engine.Result) {
	h.switchServes.Store(result.InSync)
	if h.wants.on {
		report.Require(h.reconciler)
	} else {
		report.Mention(result, h.reconciler)
	}
	report.Mention(result, h.sweeper.reconciler)
}

func (*services) Drops() (counts []server.DropCount) {
	for reason, packets := range hostproxy.Dropped() {
		counts = append(counts, server.DropCount{Reason: reason, Packets: packets})
	}
	return counts
}

func uninstall(context.Context, *config.Flags) error {
	conn, err := nft.Dial()
	if err != nil {
		return err
	}
	defer conn.Close()
	return hostproxy.NewTable(conn, func() {}).Remove(&keep.Outcome{})
}
