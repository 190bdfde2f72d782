package netpol

import (
	"context"
	"net/netip"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/policy"
)

// lingerTime is how long the watch of all Pods, or Nodes, outlives the last local pod that needed it, while the policy
// that needed it exists. It spares each run of an hourly CronJob a new list.
const lingerTime = 2 * time.Hour

// waitTime is how long running pods keep their policies while new ones wait for such a list.
const waitTime = time.Minute

// watch reads the API server, as a *kube.PolicyWatch does.
type watch interface {
	Follow(context.Context, *policy.Store)
	FollowAllPods(context.Context, policy.Sink[*policy.Pod])
	FollowNodes(context.Context, policy.Sink[policy.LabelledNode])
	Trouble() error
	Unsupported() error
	Behind(context.Context) bool
}

// source is a store, and the watches that feed it.
type source struct {
	watch watch
	store *policy.Store

	// The rest belongs to the engine's goroutine.
	tasks          *tasks
	watches        task
	allPods, nodes onDemand
	// needsPeers is as in the last policy.Update.
	needsPeers bool
	// waitingSince is zero unless a list is needed and has not arrived.
	waitingSince time.Time
}

// onDemand is a watch that runs only while rules need it.
type onDemand struct {
	task
	// needed and mayBeNeeded are as in the last policy.Update. neededAt is when needed was last true.
	needed, mayBeNeeded bool
	neededAt            time.Time
}

// follow starts or stops it. It calls forget after a stop.
func (o *onDemand) follow(start func() task, forget func()) {
	if o.needed {
		o.neededAt = time.Now()
	}
	wanted := o.needed || o.mayBeNeeded && time.Since(o.neededAt) < lingerTime
	switch {
	case wanted && !o.running():
		o.task = start()
	case !wanted && o.running():
		o.stop()
		forget()
	}
}

func startSource(w watch, tasks *tasks, changed func()) *source {
	s := &source{watch: w, store: policy.NewStore(changed), tasks: tasks}
	s.watches = tasks.start(func(ctx context.Context) { w.Follow(ctx, s.store) })
	return s
}

func (s *source) stop() {
	s.watches.stop()
	s.allPods.stop()
	s.nodes.stop()
}

func (s *source) compile(in *engine.Inputs) (policy.Update, error) {
	node := policy.Node{
		Subnets:           in.Plan.Subnets,
		Impatient:         s.waiting() && time.Since(s.waitingSince) >= waitTime,
		PeersVersion:      in.ClusterVersion,
		ServicesPending:   in.ServiceMode == "",
		ServicesForbidden: in.ServiceMode == api.ServicesLeft,
	}
	node.PeerSubnets = func() []netip.Prefix {
		subnets, _ := in.Cluster.Routed()
		return subnets
	}
	node.Pods = make([]policy.Local, 0, len(in.Pods))
	for _, pod := range in.Pods {
		node.Pods = append(node.Pods, policy.Local{Name: pod.Name, UID: pod.UID, Addresses: pod.Addresses})
	}
	update, err := s.store.Compile(node)
	s.allPods.needed = update.NeedsPods
	s.allPods.mayBeNeeded = update.MayNeedPods
	s.nodes.needed = update.NeedsNodes
	s.nodes.mayBeNeeded = update.MayNeedNodes
	s.needsPeers = update.NeedsPeers
	switch {
	case len(update.Waiting) == 0:
		s.waitingSince = time.Time{}
	case !s.waiting():
		s.waitingSince = time.Now()
	}
	return update, err
}

func (s *source) waiting() bool { return !s.waitingSince.IsZero() }

// followNeeds starts or stops the watches of all Pods and of Nodes.
func (s *source) followNeeds() {
	s.allPods.follow(s.startAllPods, s.store.ForgetAllPods)
	s.nodes.follow(s.startNodes, s.store.ForgetNodes)
}

func (s *source) startAllPods() task {
	sink := s.store.AllPods()
	return s.tasks.start(func(ctx context.Context) { s.watch.FollowAllPods(ctx, sink) })
}

func (s *source) startNodes() task {
	sink := s.store.Nodes()
	return s.tasks.start(func(ctx context.Context) { s.watch.FollowNodes(ctx, sink) })
}
