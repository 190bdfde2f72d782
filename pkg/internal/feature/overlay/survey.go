package overlay

import (
	"context"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/plait-net/plait/pkg/internal/beat"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/host"
)

// resurveyEvery is the time between surveys while there is no plan. Nothing announces a kernel module.
const resurveyEvery = time.Second

// survey is what a plan needs to know about the host. It is never changed.
type survey struct {
	links host.Survey
	err   error
	// defaultSource is the address from which the default route sends.
	defaultSource netip.Addr
	// kernelDatapath is true if the openvswitch module was asked for, and is there.
	kernelDatapath bool
}

// surveyor reads the host whenever a link or an address changes.
type surveyor struct {
	deps    feature.Deps
	trigger chan struct{}
	latest  atomic.Pointer[survey]
	// planned is true while the last plan could be made.
	planned atomic.Bool
}

func newSurveyor(deps feature.Deps) *surveyor {
	s := &surveyor{deps: deps, trigger: make(chan struct{}, 1)}
	deps.Host.Subscribe(host.ChangedLinks, s.again)
	return s
}

func (s *surveyor) again() {
	select {
	case s.trigger <- struct{}{}:
	default:
	}
}

func (s *surveyor) run(ctx context.Context) {
	s.take()
	takenAt := time.Now()
	for {
		select {
		case <-ctx.Done():
			return
		case <-s.trigger:
		case <-beat.Next(resurveyEvery):
			if s.planned.Load() && time.Since(takenAt) < feature.CheckEvery {
				continue
			}
		}
		s.take()
		takenAt = time.Now()
	}
}

func (s *surveyor) take() {
	next := &survey{defaultSource: host.DefaultRouteSource()}
	next.links, next.err = host.TakeSurvey()
	// Asking tries to load the module, which is worth doing only while the datapath is in question.
	if !s.planned.Load() {
		next.kernelDatapath = host.HasKernelDatapath()
	}
	if next.err == nil && s.deps.Kube != nil {
		s.deps.Kube.Prune(next.links.HasAddress)
	}
	s.latest.Store(next)
	s.deps.Engine.Wake()
}
