package services

import (
	"context"
	"sync"

	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/service"
)

// hostProxy serves the node itself and outside clients.
type hostProxy interface {
	// Set records what a Service is now, or nil if it is gone.
	Set(name string, served *service.Served)
	// Keep puts all that was set into force. rewritten is true if some of that may have been missing for a time.
	Keep(out *keep.Outcome) (rewritten bool, err error)
	// Remove ends all serving, and forgets what was set.
	Remove(out *keep.Outcome) error
}

// hostWants is what the host should do.
type hostWants struct {
	on bool
	// version rises with each change to the Services.
	version int
}

// hostSide is the part of replaceKubeProxy. It has a goroutine of its own, and does not wait for the switch.
type hostSide struct {
	proxy      hostProxy
	reconciler *keep.Reconciler[hostWants]
	sweeper    *sweeper

	// wants belongs to the engine's goroutine.
	wants hostWants

	mu sync.Mutex
	// pending has the changes that the proxy has yet to be given. If startOver is true, it must first forget the others.
	pending   map[string]*service.Served
	startOver bool
}

func newHostSide(deps feature.Deps) *hostSide {
	h := &hostSide{sweeper: newSweeper(deps, "Services' connections in the host", sweepHost)}
	h.reconciler = keep.NewReconciler(deps.Keep, "Services' table", feature.CheckEvery, h.apply)
	h.proxy = noProxy{}
	return h
}

func (h *hostSide) run(ctx context.Context) { keep.RunAll(ctx, h.reconciler, h.sweeper.reconciler) }

// follow turns the host's side on or off. While the Services are not known, it keeps what an earlier agent left.
func (h *hostSide) follow(in *engine.Inputs, phase phase, store *service.Store) {
	replace := in.Settings.ReplaceKubeProxy
	if !in.Settings.Usable || replace && phase == waiting {
		return
	}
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
	if !want.on {
		return h.proxy.Remove(out)
	}
	h.mu.Lock()
	pending, startOver, version := h.pending, h.startOver, h.sweeper.version()
	h.pending = nil
	h.startOver = false
	h.mu.Unlock()

	if startOver {
		_ = h.proxy.Remove(out) // it forgets even if it fails, and Keep replaces what is left
	}
	for name, served := range pending {
		h.proxy.Set(name, served)
	}
	rewritten, err := h.proxy.Keep(out)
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
	if h.wants.on {
		report.Require(h.reconciler)
	} else {
		report.Mention(result, h.reconciler)
	}
	report.Mention(result, h.sweeper.reconciler)
}

// noProxy stands where package hostproxy's table and health ports plug in.
type noProxy struct{}

func (noProxy) Set(string, *service.Served) {}
func (noProxy) Remove(*keep.Outcome) error  { return nil }

func (noProxy) Keep(out *keep.Outcome) (bool, error) {
	out.Warn("replaceKubeProxy is set, but this build cannot serve the host")
	return false, nil
}

func uninstall(context.Context, *config.Flags) error { return nil }
