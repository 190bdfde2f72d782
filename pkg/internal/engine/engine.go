package engine

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/beat"
	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/events"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/plan"
)

const (
	// stepEvery is the longest time between two steps. Nothing announces the end of a pause, or trouble with the API.
	stepEvery = time.Second
	// mostAttempts bounds the bundles of one step, while the switch finds more and more to reject.
	mostAttempts = 100
)

// Switch is the way to Open vSwitch, as a *bridge.Bridge is. None of its methods may wait for it.
type Switch interface {
	State() bridge.State
	SetRows(bridge.Rows)
	SetProgress(bridge.Progress)
}

// Deps is what the engine tells of its work.
type Deps struct {
	Log     *zap.Logger
	Events  *events.Log
	Journal *keep.Journal
	Metrics prometheus.Registerer
}

// Engine is the loop. Its exported methods may be called concurrently.
type Engine struct {
	deps      Deps
	metrics   metrics
	woken     chan struct{}
	queries   chan func()
	state     atomic.Pointer[State]
	heartbeat heartbeat
	dumps     sync.WaitGroup

	// These are set once, by Use.
	sw       Switch
	features []Feature
	wants    []*Wants

	// The rest belongs to the loop's goroutine.
	inputs     Inputs
	table      flowTable
	ports      portTable
	meters     meterTable
	rejections map[int][]Rejection
	sync       syncState
	readiness  readinessLog
	// portsFrom is the configuration that the ports' flows were made from.
	portsFrom *bridge.Config
	labels    map[string]string
	// rowsFor is the plan that the rows were made from. rowsChanged is true if they are out of date all the same.
	rowsFor     plan.Plan
	rowsChanged bool
}

// New returns an engine that has no switch and no features yet.
func New(deps Deps) *Engine {
	e := &Engine{
		deps:      deps,
		metrics:   newMetrics(deps.Metrics),
		woken:     make(chan struct{}, 1),
		queries:   make(chan func()),
		table:     newFlowTable(),
		meters:    meterTable{ofFeatures: map[openflow.MeterID]openflow.Meter{}},
		labels:    map[string]string{},
		readiness: readinessLog{log: deps.Log, events: deps.Events},
	}
	e.ports = portTable{flows: &e.table, meters: &e.meters, wanted: map[string]*wantedPort{}}
	e.state.Store(startingState())
	e.heartbeat.beat()
	return e
}

// Use gives the engine its switch and its features. It comes before all methods but Wake.
func (e *Engine) Use(sw Switch, features ...Feature) {
	e.sw = sw
	e.features = features
	for i := range features {
		e.wants = append(e.wants, &Wants{engine: e, feature: i})
	}
}

// Wake asks for a step. It never blocks.
func (e *Engine) Wake() {
	select {
	case e.woken <- struct{}{}:
	default:
	}
}

// Run runs the loop and the features until ctx ends, or a feature fails. It leaves the network as it is.
func (e *Engine) Run(ctx context.Context) error {
	// The features stop after the loop, so that no Step finds its feature stopped.
	featuresCtx, stopFeatures := context.WithCancel(context.WithoutCancel(ctx))
	running, ctx := errgroup.WithContext(ctx)
	for _, feature := range e.features {
		running.Go(func() error { return feature.Run(featuresCtx) })
	}
	e.loop(ctx)
	stopFeatures()
	e.dumps.Wait()
	return running.Wait()
}

func (e *Engine) loop(ctx context.Context) {
	timer := time.NewTimer(0)
	defer timer.Stop()
	for ctx.Err() == nil {
		select {
		case <-ctx.Done():
			return
		case query := <-e.queries:
			query()
			continue
		case <-e.woken:
		case <-timer.C:
		}
		timer.Reset(e.step(ctx))
		e.heartbeat.beat()
	}
}

// step works from the present state, so start-up, a join, a reconnect and a repair
// are the same thing. It returns how soon the next is due.
func (e *Engine) step(ctx context.Context) time.Duration {
	e.inputs.Bridge = e.sw.State()
	e.deps.Journal.SetSwitchDown(e.switchDown())
	sent, syncErr := e.converge(ctx)
	if ctx.Err() != nil {
		return stepEvery
	}
	e.deps.Journal.SetSwitchDown(e.switchDown())
	e.sendRows()
	untilDump, wanted := e.nextDump()
	if wanted && untilDump <= 0 {
		e.startDump(ctx)
	}
	untilWanted := e.publish(sent, syncErr)
	return soonest(beat.Until(stepEvery), untilDump, untilWanted)
}

// switchDown is true from the end of a connection until the flows are right over the next.
func (e *Engine) switchDown() bool {
	return e.inputs.Bridge.ConnErr != nil || e.inputs.Bridge.Session != e.sync.session
}

// converge asks the features what they want and commits it, leaving out what the switch rejects.
// It returns the bundle, or why the switch may not hold what is wanted.
func (e *Engine) converge(ctx context.Context) (openflow.Changes, error) {
	e.sync.repaired = false
	arrived := e.takeDump()
	for attempt := 1; ; attempt++ {
		e.collectWants()
		if err := e.canCommit(arrived); err != nil {
			return openflow.Changes{}, err
		}
		sent, err := e.commit(ctx, arrived)
		if err == nil {
			return sent, nil
		}
		if attempt == mostAttempts || !e.holdBack(err, sent) {
			e.fail(err)
			return openflow.Changes{}, e.sync.err
		}
	}
}

func (e *Engine) collectWants() {
	for i, feature := range e.features {
		feature.Step(&e.inputs, e.wants[i])
	}
	e.rejections = nil
	config := e.inputs.Bridge.Config
	if e.ports.stale || e.table.holdsChanged || config != e.portsFrom {
		e.portsFrom = config
		e.ports.update(config.Ports)
	}
}

// sendRows follows the commit, which would otherwise wait while ovs-vswitchd reconfigures its ports.
func (e *Engine) sendRows() {
	p := e.inputs.Plan
	upToDate := p.Equal(e.rowsFor) && !e.rowsChanged && !e.ports.rowsChanged
	if !p.Valid() || upToDate {
		return
	}
	rows := bridge.Rows{Bridge: p.Bridge(), Devices: map[string]string{}}
	rows.Labels = p.Labels()
	maps.Copy(rows.Labels, e.labels)
	e.ports.addRows(&rows)
	e.sw.SetRows(rows)
	e.rowsFor = p
	e.rowsChanged = false
	e.ports.rowsChanged = false
}

// Flows returns the flows that the switch should hold.
func (e *Engine) Flows(ctx context.Context) ([]openflow.Flow, error) {
	result := make(chan []openflow.Flow, 1)
	select {
	case e.queries <- func() { result <- slices.Collect(e.table.active.All()) }:
		return <-result, nil
	case <-ctx.Done():
		return nil, errors.New("the agent is waiting for the switch")
	}
}

// soonest returns the shortest of the waits that are above zero.
func soonest(waits ...time.Duration) (shortest time.Duration) {
	for _, wait := range waits {
		if wait > 0 && (shortest == 0 || wait < shortest) {
			shortest = wait
		}
	}
	return shortest
}
