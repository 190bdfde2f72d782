package engine

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// restoreTime is how long flow-restore-wait may stay set for the sake of flows that we do not know.
const restoreTime = 10 * time.Second

var errRestoring = keep.Pending("the switch is still restoring its flows (flow-restore-wait is set)")

// publish folds the reports into a new State, and acts on it. It returns how soon the next step is due, or 0.
func (e *Engine) publish(sent openflow.Changes, syncErr error) time.Duration {
	in, old := &e.inputs, e.state.Load()
	next := &State{
		Settings:   in.Settings,
		Plan:       in.Plan,
		SwitchDown: in.Bridge.ConnErr != nil,
		Config:     in.Bridge.Config,
		committed:  old.committed,
		problems:   e.ports.problems,
		flows:      e.table.active.Len(),
		counters:   api.Counters{Bundles: e.sync.bundles, FlowChanges: e.sync.flowChanges, Transactions: in.Bridge.Transactions},
		outdated:   make(chan struct{}),
	}
	inSync := syncErr == nil
	if inSync {
		next.committed = committed{attached: e.ports.attached, pods: in.Pods}
	}
	result := Result{
		InSync:     inSync,
		Committed:  sent.Len() > 0,
		Repaired:   e.sync.repaired,
		Programmed: e.sync.session != 0,
		Attached:   next.committed.attached,
	}

	all := Report{}
	all.Fault(in.Bridge.DatabaseErr)
	for _, feature := range e.features {
		report := feature.Report(in, result)
		all.merge(report)
		if report.Describe != nil {
			next.describers = append(next.describers, report.Describe)
		}
		if inSync && len(report.Waiting) > 0 {
			next.committed.waiting = append(next.committed.waiting, report.Waiting)
		}
	}
	if in.Plan.Valid() {
		e.reportOnSwitch(&all, syncErr)
		e.sendProgress(&all, inSync)
	}
	if !inSync && len(all.Faults) == 0 {
		all.Fault(syncErr)
	}
	next.Faults = all.Faults
	next.Unready = summarize(all.Faults)
	next.Converged = next.Unready == nil && !all.Converging
	next.Warnings = all.Warnings

	e.state.Store(next)
	close(old.outdated)
	e.logChanges(old, next, sent)
	for _, feature := range e.features {
		if follower, ok := feature.(Follower); ok {
			follower.Follow(next)
		}
	}
	return soonest(all.WakeAfter, e.readiness.note(next))
}

// merge adds the parts of another report that fold into one.
func (r *Report) merge(other Report) {
	r.Faults = append(r.Faults, other.Faults...)
	r.Warnings = append(r.Warnings, other.Warnings...)
	r.Incomplete = r.Incomplete || other.Incomplete
	r.Converging = r.Converging || other.Converging
	r.WakeAfter = soonest(r.WakeAfter, other.WakeAfter)
}

// reportOnSwitch adds the engine's own report.
func (e *Engine) reportOnSwitch(r *Report, syncErr error) {
	// The rows may have been handed over since the step began.
	b := e.sw.State()
	r.Fault(syncErr)
	r.Faults = append(r.Faults, b.Faults...)
	r.Converging = r.Converging || !b.Converged
	if syncErr != nil {
		e.reportHeld(r)
		return
	}
	if e.inputs.Bridge.Restoring {
		r.Fault(errRestoring)
	}
	e.ports.report(r)
	e.reportHeld(r)
	for _, err := range b.Warnings {
		r.Warn(reasonHost, err.Error())
	}
}

// reportHeld names the features' owners that are held back. Those of ports are named with their port.
func (e *Engine) reportHeld(r *Report) {
	causes := map[string]error{}
	for key, h := range e.table.held {
		if key.feature != portsFeature {
			causes[key.String()] = h.err
		}
	}
	if len(causes) == 0 {
		return
	}
	owners := slices.Sorted(maps.Keys(causes))
	names := strings.Join(keep.Abridge(owners), ", ")
	r.Warn("FlowsRejected", fmt.Sprintf("the switch goes without the flows of %s: %v", names, causes[owners[0]]))
}

// sendProgress takes the fold of all reports.
func (e *Engine) sendProgress(all *Report, inSync bool) {
	b := e.inputs.Bridge
	// Without all of its flows, or those of other owners' bridges, the switch would
	// drop what the kernel's cache still forwards.
	complete := !all.Incomplete && !b.SharesKernel
	wait := restoreTime - time.Since(e.sync.sessionSince)
	if b.Restoring {
		all.WakeAfter = soonest(all.WakeAfter, wait)
	}
	e.sw.SetProgress(bridge.Progress{
		Plan:       e.inputs.Plan,
		Session:    e.sync.session,
		Bundles:    e.sync.bundles,
		InSync:     inSync,
		EndRestore: inSync && (complete || wait <= 0),
	})
}

// summarize returns one error with every reason, or nil. It leaves out the normal
// steps of a start while there is a real fault, since they only wait for that to end.
func summarize(faults []error) error {
	if len(faults) == 0 {
		return nil
	}
	var reasons []string
	for _, err := range faults {
		if !errors.Is(err, keep.ErrPending) && !slices.Contains(reasons, err.Error()) {
			reasons = append(reasons, err.Error())
		}
	}
	if len(reasons) == 0 {
		return faults[0]
	}
	return errors.New(strings.Join(reasons, "; also, "))
}

func (e *Engine) logChanges(old, next *State, sent openflow.Changes) {
	if entry := e.deps.Log.Check(zap.DebugLevel, "committed a bundle"); entry != nil && sent.Len() > 0 {
		entry.Write(zap.Int("added", len(sent.Add)), zap.Int("deleted", len(sent.Delete)), zap.Int("peers", next.Status().Peers))
	}
	for _, warning := range next.Warnings {
		if !slices.Contains(old.Warnings, warning) {
			e.deps.Events.Warn(warning.Reason, warning.Message)
		}
	}
}
