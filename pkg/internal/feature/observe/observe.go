// Package observe is the feature that shows what the node's packets do: its drops and
// connections by name, and the figures for monitoring. It changes no packet's way.
package observe

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/beat"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
)

// Kind reads Inputs.Pods, Inputs.Settings, Inputs.Plan, Inputs.Cluster, Inputs.Services and Inputs.Policies.
var Kind = feature.Kind{New: newFeature}

// tickEvery is the time over which repeats are summed up, and senders' copies counted.
const tickEvery = time.Second

var copiesOwner = engine.Owner{Kind: "the copies for plaitctl watch"}

// detail is how much the switch copies. Each level includes those below.
type detail int32

const (
	noCopies detail = iota
	// pastDrops is what the history needs.
	pastDrops
	// liveDrops adds the audited packets of established connections.
	liveDrops
	liveConnections
)

type observe struct {
	deps      feature.Deps
	changed   *feature.Signal
	directory *directory
	recorder  *recorder
	meters    *meters
	metrics   *metrics
	fill      *fillMonitor
	peers     *peerMonitor
	// dumping is full while a request reads the conntrack table.
	dumping chan struct{}
	// inForce is the detail that the switch's flows have. connected is true while their copies can arrive.
	inForce   atomic.Int32
	connected atomic.Bool
	host      hostCopies

	// The rest belongs to the engine's goroutine.
	hasMeters bool
	detail    detail
	copies    flows.Copies
}

func newFeature(deps feature.Deps) (engine.Feature, error) {
	o := &observe{deps: deps, changed: deps.NewSignal(), metrics: newMetrics(deps.Metrics)}
	var listPods podLister
	if deps.Kube != nil {
		listPods = deps.Kube.PodsOn
	}
	o.directory = newDirectory(deps.Flags.NodeName, listPods)
	o.recorder = newRecorder(deps.Flags.NodeName, o.changed.Raise)
	o.meters = newMeters(o.changed.Raise)
	o.fill = o.newFillMonitor()
	o.peers = newPeerMonitor(deps.Metrics)
	o.dumping = make(chan struct{}, 1)
	return o, nil
}

func (o *observe) Run(ctx context.Context) error {
	var running sync.WaitGroup
	running.Go(func() { o.receiveCopies(ctx) })
	running.Go(func() { o.followHost(ctx) })
	running.Go(func() { o.tick(ctx) })
	running.Go(func() { o.fill.run(ctx) })
	running.Go(func() { o.peers.run(ctx) })
	running.Wait()
	return nil
}

func (o *observe) tick(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-beat.Next(tickEvery):
			o.recorder.tick()
			o.meters.tick()
			o.directory.tick()
			o.metrics.tick()
		}
	}
}

func (o *observe) Step(in *engine.Inputs, wants *engine.Wants) {
	if !o.hasMeters {
		o.hasMeters = true
		wants.SetMeters(flows.CopyMeters())
	}
	o.recorder.setOutage("the switch's packets", wants.HeldBack(copiesOwner))
	changed := o.changed.Take()
	o.recorder.keepHistory(in.Settings.DropHistory)
	wanted := o.recorder.wanted()
	if !changed && wanted == o.detail && slices.Equal(in.Plan.Subnets, o.copies.Subnets) {
		return
	}
	o.detail = wanted
	o.copies = flows.Copies{
		Subnets:     in.Plan.Subnets,
		Drops:       wanted >= pastDrops,
		Ongoing:     wanted >= liveDrops,
		Connections: wanted >= liveConnections,
		Noisy:       o.meters.noisy(),
	}
	wants.SetFlows(copiesOwner, o.copies.Flows())
}

func (o *observe) Report(in *engine.Inputs, result engine.Result) engine.Report {
	o.directory.follow(in, result)
	o.peers.follow(in, result)
	if result.InSync {
		o.inForce.Store(int32(o.detail))
	} else {
		o.inForce.Store(int32(noCopies))
	}
	return engine.Report{Describe: func(status *api.Status) { status.Watchers = o.recorder.watcherCount() }}
}
