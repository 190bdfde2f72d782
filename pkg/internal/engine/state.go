package engine

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/plan"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// State is what the loop has achieved, for other goroutines to read. It is never changed.
type State struct {
	Settings config.State
	Plan     plan.Plan
	// Config is what the switch's database said last.
	Config     *bridge.Config
	SwitchDown bool

	// Faults has each reason why no pod can be added, and Unready is their summary.
	Faults  []error
	Unready error
	// Converged is true if the agent is ready, and the host has followed the last change.
	Converged bool
	Warnings  []Warning

	committed committed
	// problems says, by name, why ports are not attached.
	problems map[string]error

	flows      int
	counters   api.Counters
	describers []func(*api.Status)
	// outdated is closed when there is a newer state.
	outdated chan struct{}
}

// committed is what held at the last step that reached the switch.
type committed struct {
	attached map[string]Attachment
	// pods has those that all features had seen by then.
	pods []pods.Pod
	// waiting has each feature's Report.Waiting.
	waiting []map[string]error
}

func startingState() *State {
	return &State{
		Config:     &bridge.Config{},
		SwitchDown: true,
		Unready:    errors.New("the agent is starting"),
		outdated:   make(chan struct{}),
	}
}

// State returns the latest state.
func (e *Engine) State() *State { return e.state.Load() }

// Await returns the first state that fits, or the last one when ctx ends.
func (e *Engine) Await(ctx context.Context, fits func(*State) bool) *State {
	for {
		s := e.State()
		if fits(s) {
			return s
		}
		select {
		case <-s.outdated:
		case <-ctx.Done():
			return s
		}
	}
}

// Admit waits until the agent is ready for a new pod and every Gate lets it in, or else until ctx ends.
func (e *Engine) Admit(ctx context.Context, request api.AddRequest) (*State, error) {
	s := e.Await(ctx, func(s *State) bool { return s.Unready == nil })
	if s.Unready != nil {
		return nil, s.Unready
	}
	for _, feature := range e.features {
		if gate, ok := feature.(Gate); ok {
			if err := gate.Admit(ctx, request); err != nil {
				return nil, err
			}
		}
	}
	return s, nil
}

// Attachment returns where a port's flows have it on the switch, or false if it has none there.
func (s *State) Attachment(port string) (Attachment, bool) {
	at, ok := s.committed.attached[port]
	return at, ok
}

// PortProblem returns the fault of a port itself, as opposed to one of the node.
func (s *State) PortProblem(port string) error { return s.problems[port] }

// Detached returns why a pod's flows are not in the switch, or nil if they are.
func (s *State) Detached(pod pods.Pod) error {
	at, attached := s.Attachment(pod.Link)
	if attached && at.Device == pod.Index && !s.SwitchDown {
		return nil
	}
	return cmp.Or(s.PortProblem(pod.Link), s.Unready, errors.New("ovs-vswitchd has not added its port"))
}

// Unstartable returns why the ADD of a pod may not return yet, or nil if it may.
func (s *State) Unstartable(pod pods.Pod) error {
	if err := s.Detached(pod); err != nil {
		return err
	}
	if !slices.ContainsFunc(s.committed.pods, func(seen pods.Pod) bool { return samePod(seen, pod) }) {
		return cmp.Or(s.Unready, errors.New("its flows are not in the switch yet"))
	}
	for _, waiting := range s.committed.waiting {
		if err := waiting[pod.Link]; err != nil {
			return err
		}
	}
	return nil
}

func samePod(a, b pods.Pod) bool {
	return a.Link == b.Link &&
		a.Index == b.Index &&
		a.Name == b.Name &&
		a.UID == b.UID &&
		a.Bandwidth == b.Bandwidth &&
		slices.Equal(a.Addresses, b.Addresses)
}

// Status returns what the engine and the features have to say in the agent's status.
func (s *State) Status() api.Status {
	status := api.Status{
		Ready:      s.Unready == nil,
		SwitchDown: s.SwitchDown,
		Address:    s.Plan.Underlay.Address,
		Subnets:    s.Plan.Subnets,
		MTU:        s.Plan.MTU,
		Datapath:   string(s.Plan.Datapath),
		OVSVersion: s.Config.Version,
		Flows:      s.flows,
		Counters:   s.counters,
	}
	if s.Unready != nil {
		status.Reason = s.Unready.Error()
	}
	for _, warning := range s.Warnings {
		status.Warnings = append(status.Warnings, warning.Message)
	}
	for _, describe := range s.describers {
		describe(&status)
	}
	return status
}
