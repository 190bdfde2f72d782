package enginetest

import (
	"context"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/events"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/plan"
)

// Plan is that of a usual node.
var Plan = plan.Plan{
	Underlay:   host.Underlay{Address: netip.MustParseAddr("192.0.2.11"), Link: "eth0", MTU: 1500},
	Subnets:    []netip.Prefix{netip.MustParsePrefix("10.244.1.0/24")},
	MTU:        1450,
	LargestMTU: 1450,
}

// Rig is an engine with its switch.
type Rig struct {
	*engine.Engine
	Switch *Switch
	Deps   engine.Deps
	Logs   *observer.ObservedLogs
}

// NewRig returns one that does not run yet.
func NewRig() *Rig {
	core, logs := observer.New(zap.InfoLevel)
	deps := engine.Deps{Log: zap.New(core), Metrics: prometheus.NewRegistry()}
	deps.Events = events.NewLog("east", deps.Log, nil)
	deps.Journal = keep.NewJournal(deps.Events.Repaired)
	r := &Rig{Engine: engine.New(deps), Switch: NewSwitch(), Deps: deps, Logs: logs}
	r.Switch.wake = r.Wake
	return r
}

// FeatureDeps returns what a feature gets from the agent, without the bridge, nftables and the API server.
func (r *Rig) FeatureDeps(flags *config.Flags) feature.Deps {
	return feature.Deps{
		Flags:   flags,
		Log:     r.Deps.Log,
		Events:  r.Deps.Events,
		Metrics: r.Deps.Metrics,
		Keep:    keep.Deps{Journal: r.Deps.Journal, Log: r.Deps.Log, Changed: r.Wake},
		Engine:  r.Engine,
		Host:    &feature.HostWatch{},
	}
}

// Start runs the engine until the test ends, and returns once it has nothing to do.
func (r *Rig) Start(t *testing.T, features ...engine.Feature) {
	r.Use(r.Switch, features...)
	go func() {
		if err := r.Run(t.Context()); err != nil {
			t.Error(err)
		}
	}()
	synctest.Wait()
}

// Change alters the switch, and returns once the engine has nothing to do.
func (r *Rig) Change(change func(*Model)) {
	r.Switch.Change(change)
	synctest.Wait()
}

// Do has a script take some steps, and returns once the engine has nothing to do.
func (r *Rig) Do(script *Script, step func(*engine.Inputs, *engine.Wants)) {
	script.Add(step)
	r.Wake()
	synctest.Wait()
}

// Script is a feature that does what a test tells it to.
type Script struct {
	mu     sync.Mutex
	steps  []func(*engine.Inputs, *engine.Wants)
	report engine.Report
}

// Add has a function called in the next Step.
func (s *Script) Add(step func(*engine.Inputs, *engine.Wants)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.steps = append(s.steps, step)
}

// SetReport sets what it says from now on.
func (s *Script) SetReport(report engine.Report) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.report = report
}

func (s *Script) Run(context.Context) error { return nil }

func (s *Script) Step(in *engine.Inputs, wants *engine.Wants) {
	s.mu.Lock()
	steps := s.steps
	s.steps = nil
	s.mu.Unlock()
	for _, step := range steps {
		step(in, wants)
	}
}

func (s *Script) Report(*engine.Inputs, engine.Result) engine.Report {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.report
}
