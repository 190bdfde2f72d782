// Package subnets is the feature that gives this node's Node its podCIDRs, on a cluster where nothing else does.
// Once they are set, they are like any others, and the feature is idle.
package subnets

import (
	"cmp"
	"context"
	"fmt"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/plan"
)

// Kind reads Inputs.Settings and Inputs.Node. An uninstall leaves the podCIDRs, which Kubernetes lets no one change.
var Kind = feature.Kind{New: newFeature}

type subnets struct {
	deps       feature.Deps
	reconciler *keep.Reconciler[goal]
	// allocator belongs to the reconciler's goroutine. It is nil unless the Node is getting a subnet.
	allocator *allocator
}

// goal is what is left to do on the Node.
type goal struct {
	// request is nil unless the Node should get a subnet.
	request *request
	// hasLeftoverClaim is true if the Node claims subnets that it will not take.
	hasLeftoverClaim bool
}

func newFeature(deps feature.Deps) (engine.Feature, error) {
	s := &subnets{deps: deps}
	s.reconciler = keep.NewReconciler(deps.Keep, "Node's subnets", feature.CheckEvery, s.apply).Unpausable()
	return s, nil
}

func (s *subnets) Run(ctx context.Context) error {
	defer s.stopAllocator()
	s.reconciler.Run(ctx)
	return nil
}

func (*subnets) Step(*engine.Inputs, *engine.Wants) {}

func (s *subnets) Report(in *engine.Inputs, result engine.Result) (report engine.Report) {
	if in.Node == nil || !in.Settings.Usable {
		return report
	}
	if in.Node.HasSubnet || !in.Settings.AllocateSubnets {
		s.reconciler.Want(goal{hasLeftoverClaim: in.Node.Annotations[api.AnnotationSubnetClaim] != ""})
		report.Mention(result, s.reconciler)
	}
	if !in.Node.HasSubnet {
		report.Fault(s.askForSubnet(in))
	}
	return report
}

// askForSubnet sets the reconciler to work if it may, and returns why the Node has no subnet.
func (s *subnets) askForSubnet(in *engine.Inputs) error {
	name := s.deps.Flags.NodeName
	pools := in.Settings.Pools()
	switch {
	case !in.Settings.AllocateSubnets:
		return fmt.Errorf("the Node %q has no pod subnet yet (spec.podCIDRs), and allocateSubnets is off: "+
			"turn that on and set clusterCIDR, or run kube-controller-manager with --allocate-node-cidrs", name)
	case len(pools) == 0:
		return fmt.Errorf("the Node %q has no pod subnet yet: the change of clusterCIDR waits for the agent to restart", name)
	case in.Bridge.DatabaseErr != nil:
		return in.Bridge.DatabaseErr // the bridge may know of a subnet that pods still use
	}
	s.reconciler.Want(goal{request: &request{pools: pools, previous: plan.RecallSubnets(in.Bridge.Labels)}})
	_, err := s.reconciler.State()
	return cmp.Or(err, errAllocating)
}

func (s *subnets) apply(ctx context.Context, want goal, out *keep.Outcome) error {
	if want.request != nil {
		if s.allocator == nil {
			s.allocator = startAllocator(s.deps.Kube, s.deps.Flags.NodeName, s.reconciler.Trigger)
		}
		return s.allocator.step(ctx, *want.request, out)
	}
	s.stopAllocator()
	if !want.hasLeftoverClaim {
		return nil
	}
	return s.deps.Kube.Announce(ctx, s.deps.Flags.NodeName, map[string]string{api.AnnotationSubnetClaim: ""}, false)
}

func (s *subnets) stopAllocator() {
	if s.allocator != nil {
		s.allocator.stop()
		s.allocator = nil
	}
}
