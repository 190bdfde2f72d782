// Package services is the feature that translates Services: in the switch for pods, and with
// replaceKubeProxy in the host for everyone else. Package service makes their frontends.
package services

import (
	"cmp"
	"context"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/service"
)

// Kind reads Inputs.Settings, Inputs.Node, Inputs.Plan, Inputs.Cluster, Inputs.Links and
// Inputs.PolicyNeedsServices. It sets Inputs.ServiceMode and Inputs.Services.
var Kind = feature.Kind{New: newFeature, Uninstall: uninstall}

const (
	// batchEvery spaces the commits of a burst, since each makes OVS revalidate its datapath flows.
	batchEvery = 50 * time.Millisecond
	// refusalPatience is how long the API server may refuse before Services that work are handed to kube-proxy.
	// A server that has just started refuses for a moment.
	refusalPatience = 10 * time.Second
)

// watch reads the API server, as a *kube.ServiceWatch does.
type watch interface {
	Follow(context.Context, *service.Store)
	Trouble() error
	Forbidden() error
	Current() bool
	Servers() []netip.AddrPort
}

// phase is how far the feature has come with the API server.
type phase uint8

const (
	// waiting lasts until the lists or a refusal have arrived. What an earlier agent left stays in force.
	waiting phase = iota
	translating
	// left means that the agent may not read Services, and has no flows for them.
	left
)

type services struct {
	deps    feature.Deps
	changed *feature.Signal
	latency prometheus.Histogram
	// watch is nil without an API server.
	watch watch
	store *service.Store
	// listing is true while the store's Services are those in force.
	listing atomic.Bool
	sweeper *sweeper
	host    *hostSide

	// The rest belongs to the engine's goroutine.
	phase    phase
	flows    switchFlows
	node     surroundings
	problems problems
	count    int
	// refusal is the API server's latest, and refusedSince is when it began to refuse. That is zero while it does not.
	refusal      error
	refusedSince time.Time
	// leaving is true while the flows stay only until the host is ready to judge what kube-proxy translates.
	leaving bool
	// due is true while there are changes that the flows lack, and batchedAt is when those last changed.
	due       bool
	batchedAt time.Time
	// eventSince is when the oldest event arrived that is not yet in the switch.
	eventSince time.Time
}

func newFeature(deps feature.Deps) (engine.Feature, error) {
	s := newServices(deps, sweepSwitch(deps.Bridge.DeleteConnections), newHostSide(deps))
	if deps.Kube != nil {
		s.watch = deps.Kube.NewServiceWatch(deps.Flags.NodeName)
	}
	return s, nil
}

func newServices(deps feature.Deps, sweep sweepFunc, host *hostSide) *services {
	s := &services{
		deps:    deps,
		changed: deps.NewSignal(),
		sweeper: newSweeper(deps, "Services' connections", sweep),
		host:    host,
		latency: promauto.With(deps.Metrics).NewHistogram(prometheus.HistogramOpts{
			Name:    "plait_service_to_switch_seconds",
			Help:    "Time from the oldest Service or EndpointSlice event of a bundle until it is committed.",
			Buckets: engine.SecondsBuckets,
		}),
	}
	s.store = service.NewStore(s.changed.Raise)
	return s
}

func (s *services) Run(ctx context.Context) error {
	var running sync.WaitGroup
	if s.watch != nil {
		running.Go(func() { s.watch.Follow(ctx, s.store) })
	}
	running.Go(func() { s.host.run(ctx) })
	keep.RunAll(ctx, s.sweeper.reconciler)
	running.Wait()
	return nil
}

func (s *services) Step(in *engine.Inputs, wants *engine.Wants) {
	in.Services = s.store
	if s.watch == nil {
		return
	}
	s.followRefusal(in, wants)
	if s.flows.followSubnets(in.Plan.Subnets) && s.phase == translating {
		s.flows.rebuild(s.store.Served(), wants)
	}
	s.due = s.changed.Take() || s.due
	s.due = s.node.follow(in, s.deps.Flags.NodeName, s.watch.Servers()) || s.due
	s.due = s.due || s.phase == left // nothing announces the end of a refusal
	if s.due && s.mayCompile() && time.Since(s.batchedAt) >= batchEvery {
		s.compile(wants)
	}
	s.flows.wantNode(in.Plan, s.phase, wants)
	in.ServiceMode = s.mode(in)
}

func (s *services) mayCompile() bool {
	if s.phase == left && (!s.watch.Current() || s.watch.Forbidden() != nil) {
		return false
	}
	return s.node.known()
}

func (s *services) mode(in *engine.Inputs) api.ServiceMode {
	switch {
	case s.phase == left || s.leaving:
		return api.ServicesLeft
	case s.phase == waiting:
		return ""
	case in.Settings.ReplaceKubeProxy:
		return api.ServicesForAll
	}
	return api.ServicesForPods
}

// followRefusal leaves Services to kube-proxy if the agent may not read them. Where there is
// no kube-proxy, the last known Services are better than none.
func (s *services) followRefusal(in *engine.Inputs, wants *engine.Wants) {
	s.leaving = false
	refusal := s.watch.Forbidden()
	if refusal == nil {
		s.refusedSince = time.Time{}
		return
	}
	s.refusal = refusal
	s.refusedSince = cmp.Or(s.refusedSince, time.Now())
	if s.phase == left || !s.flows.switchRead {
		return
	}
	inUse := s.phase == translating || s.flows.hasAdopted
	if inUse && (in.Settings.ReplaceKubeProxy || time.Since(s.refusedSince) < refusalPatience) {
		return
	}
	if inUse && in.PolicyNeedsServices {
		s.leaving = true
		return
	}
	var changes []service.Change
	if s.phase == translating {
		for _, served := range s.store.Served() {
			changes = append(changes, service.Change{Old: served})
		}
	}
	s.phase = left
	s.apply(changes, wants)
}

func (s *services) compile(wants *engine.Wants) {
	s.due = false
	update, loaded := s.store.Compile(s.node.Node, s.node.subnets)
	if !loaded {
		return // the lists' arrival brings another step
	}
	if s.phase != translating {
		update.Changes = asNew(s.store.Served())
	} else if len(update.Changes) > 0 {
		s.batchedAt = time.Now()
		s.eventSince = cmp.Or(s.eventSince, update.Since)
	}
	s.phase = translating
	s.apply(update.Changes, wants)
}

// apply hands changes to all that follow from them.
func (s *services) apply(changes []service.Change, wants *engine.Wants) {
	s.listing.Store(s.phase == translating)
	for _, change := range changes {
		if change.Old == nil {
			s.count++
		}
		if change.New == nil {
			s.count--
		}
	}
	s.flows.dropAdopted(wants)
	for _, change := range changes {
		s.flows.apply(change, wants)
		s.problems.apply(change)
	}
	s.sweeper.note(changes)
	s.host.note(changes)
}

func asNew(all []*service.Served) []service.Change {
	changes := make([]service.Change, len(all))
	for i, served := range all {
		changes[i].New = served
	}
	return changes
}

// subject returns the Service that a change is about.
func subject(change service.Change) *service.Served { return cmp.Or(change.New, change.Old) }
