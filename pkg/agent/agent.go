package agent

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"

	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/events"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/kube"
	"github.com/plait-net/plait/pkg/internal/nft"
	"github.com/plait-net/plait/pkg/internal/server"
	"github.com/plait-net/plait/pkg/internal/version"
)

// run returns once ctx has ended and all parts have stopped. It leaves the network as it is.
func run(ctx context.Context, flags *config.Flags, log *zap.Logger, level zap.AtomicLevel) (err error) {
	fitCollector()
	deps := feature.Deps{Flags: flags, Log: log, LogLevel: level, Host: &feature.HostWatch{}}
	if flags.NodesFile == "" {
		deps.Kube, err = kube.Connect(flags.Kubeconfig, flags.APIServer)
		if err != nil {
			return err
		}
	}
	unlock, err := lock(flags.RunDir)
	if err != nil {
		return err
	}
	defer unlock()
	log.Info("starting", zap.String("node", flags.NodeName), zap.String("version", version.String()))

	// Listening comes before the first look, so that no change falls between them.
	watcher, err := host.NewWatcher(&deps.Host.Routes)
	if err != nil {
		return err
	}
	deps.NFT, err = nft.Dial()
	if err != nil {
		return err
	}
	defer deps.NFT.Close()
	if err := deps.NFT.EnableLog(); err != nil {
		log.Warn("plaitctl watch will only count what nftables drops", zap.Error(err))
	}
	socket, err := assemble(&deps)
	if err != nil {
		return err
	}
	if err := socket.Listen(feature.SocketPath(flags)); err != nil {
		return err
	}

	parts, ctx := errgroup.WithContext(ctx)
	parts.Go(func() error { return deps.Engine.Run(ctx) })
	parts.Go(func() error { return deps.Bridge.Run(ctx) })
	parts.Go(func() error { return deps.Events.Run(ctx) })
	parts.Go(func() error { return deps.NFT.Watch(ctx) })
	parts.Go(func() error { return watcher.Run(ctx, deps.Host.Notify) })
	parts.Go(func() error { return socket.Run(ctx) })
	defer log.Info("stopped; the network stays as it is")
	return parts.Wait()
}

// assemble completes deps, makes the features, and returns the server that answers for them all.
func assemble(deps *feature.Deps) (*server.Server, error) {
	metrics := prometheus.NewRegistry()
	metrics.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	deps.Metrics = metrics
	deps.Events = events.NewLog(deps.Flags.NodeName, deps.Log, deps.Kube)
	journal := newJournal(deps.Events, metrics)
	deps.Engine = engine.New(engine.Deps{Log: deps.Log, Events: deps.Events, Journal: journal, Metrics: metrics})
	deps.Keep = keep.Deps{Journal: journal, Log: deps.Log, Changed: deps.Engine.Wake}
	deps.Bridge = bridge.New(deps.Flags.OVSRunDir, deps.Keep)
	deps.Host.Subscribe(host.ChangedLinks, deps.Bridge.Recheck)

	var made []engine.Feature
	for _, kind := range features {
		f, err := kind.New(*deps)
		if err != nil {
			return nil, err
		}
		made = append(made, f)
	}
	deps.Engine.Use(deps.Bridge, made...)
	return server.New(server.Deps{
		Flags:     deps.Flags,
		Version:   version.String(),
		Log:       deps.Log,
		Events:    deps.Events,
		Journal:   journal,
		Metrics:   metrics,
		Engine:    deps.Engine,
		Features:  made,
		ReadFlows: deps.Bridge.ReadFlows,
	}), nil
}

// newJournal returns a journal that counts each repair, and tells of it.
func newJournal(log *events.Log, metrics prometheus.Registerer) *keep.Journal {
	repairs := promauto.With(metrics).NewCounterVec(prometheus.CounterOpts{
		Name: "plait_repairs_total",
		Help: "Outside changes that the agent undid.",
	}, []string{"subject"})
	// A series that starts at zero lets a rate see its first increase.
	repairs.WithLabelValues(engine.Subject)
	repairs.WithLabelValues(bridge.Subject)
	return keep.NewJournal(func(repair keep.Repair) {
		repairs.WithLabelValues(repair.Subject).Inc()
		log.Repaired(repair)
	})
}
