package services

import (
	"context"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/service"
)

const (
	// restFactor is how many times longer than a sweep the pause after it lasts. Each sweep reads all of conntrack.
	restFactor = 4
	// settleTime is how long the datapath's cached flows may go on translating as before a change.
	// A socket that they have sent back to its old endpoint is found by a second sweep after that.
	settleTime = 2 * time.Second
	// failurePatience is how long sweeps may fail without a warning, as they do when the switch restarts.
	failurePatience = 3 * time.Second
)

// sweepFunc deletes the stale connections of one conntrack zone.
type sweepFunc func(context.Context, *sweeper) error

// sweeper knows the frontends, and has stale connections deleted once a change to them is in force.
type sweeper struct {
	reconciler *keep.Reconciler[int]
	sweep      sweepFunc
	// swept is the last version that a sweep has followed. No other starts before restUntil.
	swept     int
	restUntil time.Time
	// unsettled is a version that awaits its second sweep at settledAt, or 0.
	unsettled int
	settledAt time.Time
	// failingSince is zero unless sweeps fail although the switch seems to be up.
	failingSince time.Time
	engine       *engine.Engine

	mu sync.RWMutex
	// latest is a version that rises with each change that may leave stale connections.
	latest int
	// serving has each frontend, with the endpoints that a UDP socket may stay with.
	serving map[service.Key][]netip.AddrPort
	// former has the UDP frontends that have gone, with the version in which they did.
	former map[service.Key]int
}

func newSweeper(deps feature.Deps, subject string, sweep sweepFunc) *sweeper {
	s := &sweeper{engine: deps.Engine, sweep: sweep, serving: map[service.Key][]netip.AddrPort{}, former: map[service.Key]int{}}
	s.reconciler = keep.NewReconciler(deps.Keep, subject, feature.CheckEvery, s.apply).Unpausable()
	return s
}

// note takes changes that may not be in force yet.
func (s *sweeper) note(changes []service.Change) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// A frontend may pass from one Service to another, so all go before any comes.
	before := map[service.Key]*service.Frontend{}
	for _, change := range changes {
		for _, frontend := range frontendsOf(change.Old) {
			before[frontend.Key] = &frontend
			delete(s.serving, frontend.Key)
		}
	}
	for _, change := range changes {
		for _, frontend := range frontendsOf(change.New) {
			s.serving[frontend.Key] = frontend.Serving
			if mayStrand(before[frontend.Key], frontend) {
				s.latest++
			}
			delete(before, frontend.Key)
		}
	}
	for key := range before {
		s.addFormer(key)
	}
}

func frontendsOf(served *service.Served) []service.Frontend {
	if served == nil {
		return nil
	}
	return served.Frontends
}

// mayStrand reports whether the change of a frontend may leave stale connections. old is nil for a new one.
func mayStrand(old *service.Frontend, now service.Frontend) bool {
	switch {
	case old == nil:
		return true
	case now.Protocol != flows.UDP:
		return false
	case len(old.Backends.Endpoints) == 0 && len(now.Backends.Endpoints) > 0:
		return true // sockets were sent to the port that refuses
	}
	stays := make(map[netip.AddrPort]bool, len(now.Serving))
	for _, endpoint := range now.Serving {
		stays[endpoint] = true
	}
	return slices.ContainsFunc(old.Serving, func(endpoint netip.AddrPort) bool { return !stays[endpoint] })
}

// noteFormer takes frontends that an earlier agent served, and that may be gone.
func (s *sweeper) noteFormer(keys []service.Key) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, key := range keys {
		s.addFormer(key)
	}
}

func (s *sweeper) addFormer(key service.Key) {
	if key.Protocol == flows.UDP {
		s.latest++
		s.former[key] = s.latest
	}
}

// forget is for when the frontends pass to kube-proxy, which looks after their connections from then on.
func (s *sweeper) forget() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.serving = map[service.Key][]netip.AddrPort{}
	s.former = map[service.Key]int{}
}

func (s *sweeper) version() int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.latest
}

// inForce says that new connections are translated as of a version.
func (s *sweeper) inForce(version int) { s.reconciler.Want(version) }

// again is for when the frontends have been missing for a time. It returns the new version.
func (s *sweeper) again() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.latest++
	return s.latest
}

func (s *sweeper) apply(ctx context.Context, version int, _ *keep.Outcome) error {
	due := s.restUntil
	if version == s.swept && s.unsettled == 0 {
		return nil
	}
	if version == s.swept && due.Before(s.settledAt) {
		due = s.settledAt
	}
	start := time.Now()
	if start.Before(due) {
		s.reconciler.TriggerAfter(due.Sub(start))
		return keep.ErrStale
	}
	err := s.sweep(ctx, s)
	s.restUntil = time.Now().Add(restFactor * time.Since(start))
	if err != nil {
		return s.fail(err)
	}
	s.failingSince = time.Time{}
	s.swept = version
	s.settle(start)
	return nil
}

// fail returns the error to report for a sweep that has failed. There is another attempt either way.
func (s *sweeper) fail(cause error) error {
	if s.failingSince.IsZero() || s.engine.State().SwitchDown {
		s.failingSince = time.Now()
	}
	if time.Since(s.failingSince) < failurePatience {
		s.reconciler.TriggerAfter(time.Second)
		return keep.ErrStale
	}
	return fmt.Errorf("delete the stale connections of Services: %w", cause)
}

// settle takes the start of the sweep that has just ended, and has the next made if one is owed.
func (s *sweeper) settle(start time.Time) {
	settled := 0
	if s.unsettled != 0 && !start.Before(s.settledAt) {
		settled = s.unsettled
		s.unsettled = 0
		s.dropFormer(settled)
	}
	if s.unsettled == 0 && s.swept > settled {
		s.unsettled = s.swept
		s.settledAt = start.Add(settleTime)
	}
	s.reconciler.Trigger()
}

// dropFormer forgets the frontends that had gone by a version.
func (s *sweeper) dropFormer(version int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	maps.DeleteFunc(s.former, func(_ service.Key, goneIn int) bool { return goneIn <= version })
}
