package netpol

import (
	"context"
	"time"

	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/policy"
)

// lingerTime is how long the watch of all Pods outlives the last local pod that needed it, while the policy
// that needed it exists. It spares each run of an hourly CronJob a new list.
const lingerTime = 2 * time.Hour

// waitTime is how long running pods keep their policies while new ones wait for the list of all Pods.
const waitTime = time.Minute

// watch reads the API server, as a *kube.PolicyWatch does.
type watch interface {
	Follow(context.Context, *policy.Store)
	FollowAllPods(context.Context, policy.Sink[*policy.Pod])
	Trouble() error
	Behind(context.Context) bool
}

// source is a store, and the watches that feed it.
type source struct {
	watch watch
	store *policy.Store

	// The rest belongs to the engine's goroutine.
	tasks            *tasks
	watches, allPods task
	// needsPods and mayNeedPods are as in the last policy.Update. neededAt is when needsPods was last true.
	needsPods, mayNeedPods bool
	neededAt               time.Time
	// waitingSince is zero unless that list is needed and has not arrived.
	waitingSince time.Time
}

func startSource(w watch, tasks *tasks, changed func()) *source {
	s := &source{watch: w, store: policy.NewStore(changed), tasks: tasks}
	s.watches = tasks.start(func(ctx context.Context) { w.Follow(ctx, s.store) })
	return s
}

func (s *source) stop() {
	s.watches.stop()
	s.allPods.stop()
}

func (s *source) compile(in *engine.Inputs) (policy.Update, error) {
	node := policy.Node{Subnets: in.Plan.Subnets, Impatient: s.waiting() && time.Since(s.waitingSince) >= waitTime}
	for _, pod := range in.Pods {
		node.Pods = append(node.Pods, policy.Local{Name: pod.Name, UID: pod.UID, Addresses: pod.Addresses})
	}
	update, err := s.store.Compile(node)
	s.needsPods = update.NeedsPods
	s.mayNeedPods = update.MayNeedPods
	switch {
	case len(update.Waiting) == 0:
		s.waitingSince = time.Time{}
	case !s.waiting():
		s.waitingSince = time.Now()
	}
	return update, err
}

func (s *source) waiting() bool { return !s.waitingSince.IsZero() }

// followAllPods starts or stops their watch.
func (s *source) followAllPods() {
	if s.needsPods {
		s.neededAt = time.Now()
	}
	wanted := s.needsPods || s.mayNeedPods && time.Since(s.neededAt) < lingerTime
	switch {
	case wanted && !s.allPods.running():
		sink := s.store.AllPods()
		s.allPods = s.tasks.start(func(ctx context.Context) { s.watch.FollowAllPods(ctx, sink) })
	case !wanted && s.allPods.running():
		s.allPods.stop()
		s.store.ForgetAllPods()
	}
}
