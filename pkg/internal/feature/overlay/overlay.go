// Package overlay is the feature that joins this node to the others. It follows the list of nodes, plans
// this one, and keeps the pipeline, the gateway, a path to each peer, and the host's routes and firewall.
package overlay

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/plan"
	"github.com/plait-net/plait/pkg/internal/server"
	"github.com/plait-net/plait/pkg/internal/wireguard"
)

// Kind reads Inputs.Pods, Inputs.Settings and Inputs.Node, and Inputs.Isolated in its Report. It sets Inputs.Plan,
// Inputs.Cluster and Inputs.Links.
var Kind = feature.Kind{New: newFeature, Uninstall: uninstall}

type overlay struct {
	source *source
	// mu is held by the engine's goroutine while it changes the rest, and by others while they describe the paths.
	mu sync.Mutex

	peers      *peers
	planner    *planner
	paths      *paths
	direct     *directRouting
	encryption *encryption
	host       *hostNetwork
	announcer  *announcer

	demand  demand
	tunnels tunnels
	// working has the open tunnels whose ports the switch has added, and failed those that it could not add.
	working, failed cluster.Tunnels

	bridgeRead, programmed bool
	podsVersion            int
	tally                  tally
}

func newFeature(deps feature.Deps) (engine.Feature, error) {
	source := newSource(deps)
	paths := newPaths(source.view, deps.Kube == nil, deps.Engine.Wake)
	o := &overlay{
		source:     source,
		peers:      newPeers(deps, source),
		planner:    newPlanner(deps, source, paths.allPeersIn),
		paths:      paths,
		direct:     newDirectRouting(deps, source.view, paths.direct),
		encryption: newEncryption(deps, source, paths.encrypted),
		host:       newHostNetwork(deps, source, paths.limits),
		announcer:  newAnnouncer(deps),
	}
	promauto.With(deps.Metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "plait_refused_nodes",
		Help: "Nodes with a subnet that are left out of the overlay.",
	}, func() float64 { return float64(source.view.Refused()) })
	deps.Metrics.MustRegister(pathMetrics(o.countPaths))
	return o, nil
}

func (o *overlay) Run(ctx context.Context) error {
	var running sync.WaitGroup
	running.Go(func() { o.source.run(ctx) })
	running.Go(func() { o.planner.surveyor.run(ctx) })
	running.Go(func() { o.planner.migration.run(ctx) })
	running.Go(func() { o.direct.exchange.Run(ctx) })
	running.Go(func() { o.encryption.exchange.Run(ctx) })
	others := []keep.Worker{o.announcer.reconciler, o.direct.reconciler, o.encryption.reconciler}
	keep.RunAll(ctx, slices.Concat(o.host.required(), o.host.optional(), others)...)
	running.Wait()
	return nil
}

func (o *overlay) Report(in *engine.Inputs, result engine.Result) engine.Report {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.peers.observe(result)
	o.programmed = result.Programmed
	if result.Programmed && o.host.mayConfigure() {
		o.wantHost(in)
	}
	o.announcer.learn(in, o.planner)
	if result.InSync && o.peers.loaded() {
		o.tellPeers(in)
	}

	report := engine.Report{
		Incomplete: !o.peers.loaded() && len(o.paths.found) == 0,
		WakeAfter:  o.peers.wakeAfter(),
		Describe:   o.describer(o.encryption.refusal(in) != nil, o.direct.refusal(in) != nil),
	}
	o.reportOnNodes(&report)
	o.reportOnPlan(in, &report)
	o.planner.migration.report(result, &report)
	// Before there is a plan, flannel's devices may rightly hold a tunnel's port.
	if in.Plan.Valid() {
		o.reportOnTunnels(&report)
	}
	o.reportOnFile(&report)
	o.direct.report(in, result, &report)
	o.encryption.report(in, result, &report)
	report.Require(o.host.required()...)
	report.Mention(result, o.host.optional()...)
	report.Mention(result, o.announcer.reconciler)
	return report
}

func (o *overlay) wantHost(in *engine.Inputs) {
	subnets, addresses := o.paths.standIns()
	o.host.want(in, hostNeeds{
		standInSubnets:   subnets,
		standInAddresses: addresses,
		flannel:          o.paths.common.self.Flannel,
		wired:            o.direct.open || o.encryption.open,
		encrypts:         o.encryption.usable,
	})
	o.direct.want(in, subnets)
	o.encryption.want(in)
}

// tellPeers says what this node can receive, as far as the host has followed the switch.
func (o *overlay) tellPeers(in *engine.Inputs) {
	if !o.host.carriesTunnels() {
		return
	}
	now := time.Now()
	if works(o.direct.reconciler) {
		o.direct.speak(now, in.Plan.Subnets)
	}
	if works(o.encryption.reconciler) {
		o.encryption.speak(now, in.Plan.Subnets)
	}

	offer := o.wireOffer()
	// Peers would take an announcement without a key for a node that does not encrypt.
	awaitsKey := o.encryption.wants && !offer.Key.Valid()
	portsWork := in.Bridge.Converged && o.working.Has(in.Plan.Tunnel)
	if o.paths.fromFile || awaitsKey || !portsWork || !o.demand.maySpeak() {
		return
	}
	offer.Receives, offer.Sends = o.demand.offered(in.Plan.Tunnel, o.working, o.paths.usedTunnels())
	if smallest, _ := podMTUs(in.Pods); smallest < in.Plan.MTU {
		offer.SmallestMTU = smallest
	}
	o.announcer.said = statement{tunnel: in.Plan.Tunnel, offer: offer}
}

// works reports whether a worker has applied what is wanted, and has not failed since.
func works(worker keep.Worker) bool {
	_, err := worker.State()
	return err == nil && worker.Converged()
}

// wireOffer returns the part of the node's offer that is about other wires than tunnels.
func (o *overlay) wireOffer() (offer cluster.Offer) {
	if o.direct.usable {
		offer.MAC = o.paths.plan.Underlay.MAC
		offer.Direct = o.direct.departure()
	}
	if o.encryption.usable {
		offer.Key = o.encryption.state.Key
		offer.WireGuard = o.encryption.departure()
	}
	return offer
}

func (o *overlay) reportOnTunnels(report *engine.Report) {
	for _, tunnel := range slices.SortedFunc(maps.Keys(o.tunnels.refused), config.Encapsulation.Compare) {
		report.Warn("TunnelRefused", fmt.Sprintf("the tunnel %s cannot be opened: %v", tunnel, o.tunnels.refused[tunnel]))
	}
}

// reportOnFile warns while a nodes file does not tell peers what an announcement would.
func (o *overlay) reportOnFile(report *engine.Report) {
	if !o.paths.fromFile || o.peers.self == nil {
		return
	}
	const advice = "peers cannot use %s until this node's entry in their nodes files has %s: %q"
	listed, actual := o.peers.self.Offered(), o.wireOffer()
	if o.direct.wants && listed.MAC != actual.MAC {
		report.Warn("NodesFileOutdated", fmt.Sprintf(advice, "direct routing", "mac", actual.MAC))
	}
	if o.encryption.wants && actual.Key.Valid() && listed.Key != actual.Key {
		report.Warn("NodesFileOutdated", fmt.Sprintf(advice, "encryption", "publicKey", actual.Key))
	}
}

func (o *overlay) reportOnNodes(report *engine.Report) {
	switch trouble := o.source.trouble(); {
	case !o.peers.loaded():
		report.Fault(trouble)
		report.Fault(plan.ErrNoNode)
	case trouble != nil:
		report.Warn("NodesStale", fmt.Sprintf("%v; the network stays as it is", trouble))
	}
}

func (o *overlay) reportOnPlan(in *engine.Inputs, report *engine.Report) {
	if in.Node != nil && errors.Is(o.planner.err, cluster.ErrNoSubnet) {
		report.Fault(keep.Pending(o.planner.err.Error())) // the subnets feature gives the cause
		return
	}
	report.Fault(o.planner.err)
	if errors.Is(o.planner.err, plan.ErrUnannounced) {
		_, err := o.announcer.reconciler.State()
		report.Fault(err)
	}
	if p := in.Plan; p.Valid() && p.MTU < in.Settings.MTU {
		report.Warn("SettingsLimited", fmt.Sprintf("mtu is %d, but the tunnel over %s carries only %d, which pods get",
			in.Settings.MTU, p.Underlay.Link, p.MTU))
	}
}

func (o *overlay) Follow(state *engine.State) { o.announcer.follow(state) }

func (o *overlay) AddRoutes(mux *http.ServeMux) {
	mux.Handle("GET /v1/nodes", server.JSON(o.listNodes))
	mux.Handle("POST /v1/rotate-key", server.JSON(o.encryption.rotate))
}

func (*overlay) Drops() (counts []server.DropCount) {
	for reason, packets := range host.Dropped() {
		counts = append(counts, server.DropCount{Reason: reason, Packets: packets})
	}
	return counts
}

func uninstall(ctx context.Context, flags *config.Flags) error {
	defer func() { _ = os.Remove(flags.StateDir) }() // unless it holds more, or is a mount point
	return errors.Join(
		host.RemoveFirewall(),
		wireguard.NewKeeper(flags.StateDir).Remove(new(keep.Outcome)),
		host.RemovePolicyRules(),
		host.RemoveDropIns(ctx, flags.HostRoot),
		withdraw(ctx, flags),
	)
}
