// Package engine is the one loop that writes flows to the switch. Features say what they want
// there, and the engine knows none of them. It keeps five rules:
//
//  1. All features' changes go into one bundle, so a pod and its policies land together.
//  2. Readiness, the end of flow-restore-wait and whether an ADD may return are folds over the features' reports.
//  3. A flow that cannot be encoded, or that the switch rejects, holds back its owner alone. That owner has no
//     flows in the switch, so it allows nothing. If it guards a port, that port has none either.
//  4. A missing port holds back only the flows that name it.
//  5. The loop waits for nothing but the commit. Dumps, the database and the host are other goroutines' work.
package engine

import (
	"context"
	"errors"
	"net/netip"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/kube"
	"github.com/plait-net/plait/pkg/internal/plan"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// Feature is one thing that the agent does. Step and Report are called in the order of the list of
// features, on the engine's goroutine, at least once a second. They must do no I/O, and must be
// quick while nothing has changed.
type Feature interface {
	// Run holds the feature's watches and its work outside the switch, until ctx ends.
	Run(ctx context.Context) error
	// Step says what the switch should hold. wants is this feature's alone, and remembers earlier steps.
	Step(in *Inputs, wants *Wants)
	// Report follows the commit. It may hand work to the feature's goroutines.
	Report(in *Inputs, result Result) Report
}

// Adopter is a feature that needs time to learn what it wants.
type Adopter interface {
	// Adopt is called once, before the first commit, with the flows that an earlier agent left.
	// Those that no feature wants after that are deleted.
	Adopt(in *Inputs, found []openflow.Flow, wants *Wants)
}

// Follower is a feature whose work depends on the state of the whole agent.
type Follower interface {
	// Follow is called on the engine's goroutine with each new State.
	Follow(*State)
}

// Gate is a feature that may refuse a pod before it gets an address.
type Gate interface {
	// Admit is called on the goroutine that serves the ADD. It may wait until ctx ends.
	Admit(ctx context.Context, request api.AddRequest) error
}

// Inputs is what features share. Each field is set by one Step, and read by those that come later in the list,
// or by any Report.
type Inputs struct {
	// Bridge is set by the engine.
	Bridge bridge.State

	// Pods has this node's pods. PodsVersion rises with each new list.
	Pods        []pods.Pod
	PodsVersion int

	// Settings has those in force, and SettingsVersion rises when they may differ.
	Settings        config.State
	SettingsVersion int
	// Node is the one that the settings were chosen for. It is nil until it has arrived, and with a nodes file.
	Node *kube.Self

	// Plan is not valid at first. Until it is, the engine leaves the switch alone.
	Plan plan.Plan
	// Cluster has the nodes. ClusterVersion is 0 until all are known, and rises when one may have changed.
	Cluster        *cluster.View
	ClusterVersion int
	// Links is nil until the host has been surveyed. Each survey is a new value.
	Links *host.Survey

	// ServiceMode is empty until it is known who translates Services.
	ServiceMode api.ServiceMode
	// Services and Policies are set by the first Step. They may be called on any goroutine.
	Services Services
	Policies Policies

	// Isolated has the addresses of the pods that a policy may keep packets from.
	Isolated []netip.Addr
	// PolicyNeedsServices is true while the switch judges all egress, and so must know where Services lead.
	// The feature that translates them reads it as of the step before.
	PolicyNeedsServices bool
}

// Services names the Services in force.
type Services interface {
	// At returns the namespace/name of the one that has a frontend, or "".
	At(frontend netip.AddrPort, protocol flows.Protocol) string
	// Behind returns the endpoints of all frontends that have a port.
	Behind(port uint16) map[netip.AddrPort]bool
}

// Policies explains what the policies in force do.
type Policies interface {
	// Decisions names the rules that a packet has matched, in order.
	Decisions(met [2]flows.MetRules) []api.Decision
	// Isolating names the NetworkPolicies that isolate a pod of this node, and reports whether they select peers by labels.
	Isolating(pod netip.Addr, d flows.Direction) (names []string, byLabels bool)
	// PodAt returns the namespace/name of the pod that has an address, or "". listed is false unless all Pods are known.
	PodAt(addr netip.Addr) (name string, listed bool)
}

// Result is what became of a step.
type Result struct {
	// InSync is true if the switch holds all that is wanted and not held back.
	InSync bool
	// Committed is true if that took a bundle.
	Committed bool
	// Repaired is true if the bundle put back flows that the switch had lost.
	Repaired bool
	// Programmed is true from the first step that was InSync.
	Programmed bool
	// Attached has the ports whose flows are in the switch.
	Attached map[string]Attachment
}

// Report is how a feature stands. The zero Report says that all is well.
type Report struct {
	// Faults says why a new pod would not work. With any, the agent is unready.
	Faults []error
	// Warnings has the faults that do not keep the node from serving pods.
	Warnings []Warning
	// Waiting says, by link, why a pod may not start yet. It must not be changed afterwards.
	Waiting map[string]error
	// Incomplete is true while the switch lacks flows that running pods need.
	Incomplete bool
	// Converging is true while the host has yet to follow a change.
	Converging bool
	// WakeAfter asks for another step within that time, unless it is zero.
	WakeAfter time.Duration
	// Describe adds to the agent's status. It may be called on any goroutine.
	Describe func(*api.Status)
}

// Warning is shown in the status while it lasts, and in the log and an Event when it is new.
type Warning struct {
	// Reason is the Event's.
	Reason, Message string
}

// Fault adds an error, unless it is nil, to Faults.
func (r *Report) Fault(err error) {
	if err != nil {
		r.Faults = append(r.Faults, err)
	}
}

// Warn adds to Warnings.
func (r *Report) Warn(reason, message string) {
	r.Warnings = append(r.Warnings, Warning{Reason: reason, Message: message})
}

const reasonHost = "HostProblem"

// Require adds the state of workers without which a new pod would not work.
func (r *Report) Require(workers ...keep.Worker) {
	for _, worker := range workers {
		r.Fault(r.addWarningsOf(worker))
		r.Converging = r.Converging || !worker.Converged()
	}
}

// Mention adds the state of workers whose failure is only a warning. While the
// switch is not in sync, a failure is taken to follow from that.
func (r *Report) Mention(result Result, workers ...keep.Worker) {
	for _, worker := range workers {
		err := r.addWarningsOf(worker)
		if err != nil && result.InSync && !errors.Is(err, keep.ErrPending) {
			r.Warn(reasonHost, err.Error())
		}
	}
}

// addWarningsOf returns the worker's error.
func (r *Report) addWarningsOf(worker keep.Worker) error {
	warnings, err := worker.State()
	for _, text := range warnings {
		r.Warn(reasonHost, text)
	}
	return err
}
