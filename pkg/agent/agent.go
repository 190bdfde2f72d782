package agent

import (
	"context"
	"fmt"
	"sync/atomic"

	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/events"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/kube"
	"github.com/plait-net/plait/pkg/internal/nft"
	"github.com/plait-net/plait/pkg/internal/pods"
	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

// dirty is a set of inputs that have changed since the loop last looked.
type dirty uint32

const (
	dirtyNodes dirty = 1 << iota
	dirtySettings
	dirtyPods
	dirtyPolicies
	dirtyLinks
	dirtyDatabase
	dirtyFlows // by someone else
	dirtyState // anything that shows only in the status
)

// agent has the parts that all goroutines share. Each is safe for concurrent use.
type agent struct {
	flags    *config.Flags
	log      *zap.Logger
	metrics  *metrics
	journal  *keep.Journal
	settings *config.Manager
	view     *cluster.View
	pods     *pods.Registry
	duties   *duties
	routes   host.Routes
	nftables *nft.Conn
	database session[*ovs.Database]
	bridge   session[*openflow.Conn]

	// kube is nil with a nodes file.
	kube   *kube.Client
	events *events.Log
	self   atomic.Pointer[kube.Self]
	// nodesFile has the error from the last reading of that file.
	nodesFile atomic.Pointer[error]
	// policed is the version of the policies that the host enforces.
	policed atomic.Pointer[policing]
	// unmonitored is true if the switch cannot announce changes to its flows.
	unmonitored atomic.Bool

	dirty   atomic.Uint32
	woken   chan struct{}
	queries chan func(*loop)
	state   atomic.Pointer[state]
}

// wake records a change for the loop. It never blocks.
func (a *agent) wake(what dirty) {
	a.dirty.Or(uint32(what))
	select {
	case a.woken <- struct{}{}:
	default:
	}
}

func (a *agent) waker(what dirty) func() { return func() { a.wake(what) } }

// run returns once ctx has ended and its workers have stopped. It leaves the network as it is.
func run(ctx context.Context, flags *config.Flags, log *zap.Logger, level zap.AtomicLevel) (err error) {
	a := &agent{flags: flags, log: log, woken: make(chan struct{}, 1), queries: make(chan func(*loop))}
	if flags.NodesFile == "" {
		if a.kube, err = kube.Connect(flags.Kubeconfig, flags.APIServer); err != nil {
			return err
		}
	}
	a.events = events.NewLog(flags.NodeName, log, a.kube)
	unlock, err := lock(flags.RunDir)
	if err != nil {
		return err
	}
	defer unlock()
	log.Info("starting", zap.String("node", flags.NodeName), zap.String("version", version()))
	// Listening comes before the first look, so that no change falls between them.
	watcher, err := host.NewWatcher(&a.routes)
	if err != nil {
		return err
	}
	if a.nftables, err = nft.Dial(); err != nil {
		return err
	}
	defer a.nftables.Close()
	if err := a.load(); err != nil {
		return err
	}
	servers, err := a.listen()
	if err != nil {
		return err
	}

	workers, ctx := errgroup.WithContext(ctx)
	start := func(work func(context.Context)) { workers.Go(func() error { work(ctx); return nil }) }
	start(a.followNodes)
	start(a.keepDatabase)
	start(a.keepBridge)
	start((&loop{agent: a, level: level, cni: cniFiles(flags)}).run)
	for _, d := range a.duties.all() {
		start(d.Run)
	}
	if flags.ConfigFile != "" {
		start(a.followSettings)
	}
	start(a.events.Run)
	workers.Go(func() error { return watcher.Run(ctx, a.hostChanged) })
	workers.Go(func() error { return a.nftables.Watch(ctx) })
	for _, s := range servers {
		workers.Go(func() error { return s.run(ctx) })
	}
	defer log.Info("stopped; the network stays as it is")
	return workers.Wait()
}

// load makes the agent's parts from what the node has stored.
func (a *agent) load() error {
	a.state.Store(startingState())
	a.metrics = newMetrics(a)
	a.journal = keep.NewJournal(func(r keep.Repair) {
		a.metrics.repairs.WithLabelValues(r.Subject).Inc()
		a.events.Repaired(r)
	})
	a.view = cluster.NewView(a.flags.NodeName, a.waker(dirtyNodes))
	a.database.init(a.waker(dirtyDatabase))
	a.bridge.init(a.waker(dirtyState))
	a.duties = newDuties(a)

	registry, notes, err := pods.Open(a.flags.LeaseDir, a.waker(dirtyPods), a.forget)
	if err != nil {
		return err
	}
	a.pods = registry
	for _, note := range notes {
		a.events.Warn("LeaseDamaged", note)
	}
	if a.settings, err = config.NewManager(a.flags, func() bool { return len(a.pods.List()) > 0 }); err != nil {
		a.events.Warn("SettingsLost", fmt.Sprintf("the last good settings are lost: %v", err))
	}
	if a.flags.ConfigFile != "" {
		a.settings.SetFile(yamlfile.Read(a.flags.ConfigFile))
	}
	return nil
}

func (a *agent) followNodes(ctx context.Context) {
	if a.kube != nil {
		a.kube.FollowNodes(ctx, a.flags.NodeName, a.view, func() {
			a.settings.SetLabels(a.kube.Self().Labels)
			a.self.Store(a.kube.Self())
			a.wake(dirtySettings)
		})
		return
	}
	yamlfile.Follow(ctx, a.flags.NodesFile, func(data []byte, err error) {
		var nodes []cluster.Node
		if err == nil {
			nodes, err = cluster.ParseFile(data, a.flags.NodeName)
		}
		if err == nil {
			a.view.Replace(nodes)
		} else {
			err = fmt.Errorf("nodes file %s: %w", a.flags.NodesFile, err)
		}
		a.nodesFile.Store(&err)
		a.wake(dirtyState)
	})
}

// sourceTrouble returns why the nodes that the agent knows may be out of date.
func (a *agent) sourceTrouble() error {
	if a.kube != nil {
		return a.kube.Trouble()
	} else if err := a.nodesFile.Load(); err != nil {
		return *err
	}
	return nil
}

func (a *agent) followSettings(ctx context.Context) {
	yamlfile.Follow(ctx, a.flags.ConfigFile, func(data []byte, err error) {
		a.settings.SetFile(data, err)
		a.wake(dirtySettings)
	})
}

func (a *agent) hostChanged(change host.Change) {
	if change&host.ChangedLinks != 0 {
		a.wake(dirtyLinks)
	}
	if change&host.ChangedPodLinks != 0 {
		a.duties.podLinks.Trigger()
		a.duties.leases.Trigger()
	}
	if change&host.ChangedGateway != 0 {
		a.duties.gateway.Trigger()
	}
	if change&host.ChangedRoutes != 0 {
		a.duties.routes.Trigger()
	}
}
