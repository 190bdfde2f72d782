// Package overlay is the feature that joins this node to the others. It follows the list of nodes, plans
// this one, and keeps the pipeline, the gateway, the tunnel, the peers, and the host's routes and firewall.
package overlay

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/plan"
	"github.com/plait-net/plait/pkg/internal/server"
)

// Kind reads Inputs.Settings and Inputs.Node, and Inputs.Isolated in its Report. It sets Inputs.Plan,
// Inputs.Cluster and Inputs.Links.
var Kind = feature.Kind{New: newFeature, Uninstall: uninstall}

type overlay struct {
	source    *source
	peers     *peers
	planner   *planner
	host      *hostNetwork
	announcer *announcer
}

func newFeature(deps feature.Deps) (engine.Feature, error) {
	source := newSource(deps)
	promauto.With(deps.Metrics).NewGaugeFunc(prometheus.GaugeOpts{
		Name: "plait_refused_nodes",
		Help: "Nodes with a subnet that are left out of the overlay.",
	}, func() float64 { return float64(source.view.Refused()) })
	return &overlay{
		source:    source,
		peers:     newPeers(deps, source),
		planner:   newPlanner(deps, source),
		host:      newHostNetwork(deps, source),
		announcer: newAnnouncer(deps),
	}, nil
}

func (o *overlay) Run(ctx context.Context) error {
	var running sync.WaitGroup
	running.Go(func() { o.source.run(ctx) })
	running.Go(func() { o.planner.surveyor.run(ctx) })
	running.Go(func() { o.announcer.reconciler.Run(ctx) })
	keep.RunAll(ctx, append(o.host.required(), o.host.optional()...)...)
	running.Wait()
	return nil
}

func (o *overlay) Adopt(_ *engine.Inputs, found []openflow.Flow, wants *engine.Wants) {
	o.peers.adopt(found, wants)
}

func (o *overlay) Step(in *engine.Inputs, wants *engine.Wants) {
	o.peers.step(in, wants)
	in.Cluster = o.source.view
	in.ClusterVersion = o.peers.version
	if o.planner.step(in, o.peers.version) {
		wantPipeline(in.Plan, wants)
	}
}

func (o *overlay) Report(in *engine.Inputs, result engine.Result) engine.Report {
	o.peers.observe(result)
	if result.Programmed {
		o.host.want(in, o.peers)
	}
	o.announcer.learn(in.Node, o.planner)

	count := o.peers.count
	report := engine.Report{
		Incomplete: !o.peers.loaded() && count == 0,
		WakeAfter:  o.peers.wakeAfter(),
		Describe:   func(status *api.Status) { status.Peers = count },
	}
	o.reportOnNodes(&report)
	o.reportOnPlan(in, &report)
	report.Require(o.host.required()...)
	report.Mention(result, o.host.optional()...)
	report.Mention(result, o.announcer.reconciler)
	return report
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
}

func (o *overlay) listNodes(*http.Request) ([]api.Node, error) {
	members := o.source.view.Members()
	nodes := make([]api.Node, len(members))
	for i, m := range members {
		nodes[i] = api.Node{Name: m.Name, Address: m.Underlay, Subnets: m.Subnets, Tunnel: m.Tunnel, MTU: m.MTU}
		if m.Problem != nil {
			nodes[i].Problem = m.Problem.Error()
		}
	}
	return nodes, nil
}

func (*overlay) Drops() (counts []server.DropCount) {
	for reason, packets := range host.Dropped() {
		counts = append(counts, server.DropCount{Reason: reason, Packets: packets})
	}
	return counts
}

func uninstall(ctx context.Context, flags *config.Flags) error {
	return errors.Join(
		host.RemoveFirewall(),
		host.RemovePolicyRules(),
		host.RemoveDropIns(ctx, flags.HostRoot),
		removeAnnotations(ctx, flags),
	)
}
