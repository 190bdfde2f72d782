package overlay

import (
	"slices"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/plan"
)

func (o *overlay) Adopt(_ *engine.Inputs, found []openflow.Flow, _ *engine.Wants) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.paths.adopt(found, o.peers.loaded())
	encrypts := func(path flows.Path) bool { return path.Wire == flows.WireEncrypted }
	o.encryption.wasSending = slices.ContainsFunc(o.paths.found, encrypts)
}

// Step goes from the cluster to the tunnels, from those to the plan, and from all three to the paths.
func (o *overlay) Step(in *engine.Inputs, wants *engine.Wants) {
	o.mu.Lock()
	defer o.mu.Unlock()
	now := time.Now()
	routes := o.peers.step(in)
	in.Cluster = o.source.view
	in.ClusterVersion = o.peers.version

	o.readBridge(in)
	o.stepTunnels(now, in)
	replanned := o.planner.step(in, o.needs(in))
	if replanned {
		wantPipeline(in.Plan, wants)
	}
	if !in.Plan.Valid() {
		return
	}
	o.stepWires(now, in, replanned, wants)
	if replanned || o.podsVersion != in.PodsVersion {
		o.podsVersion = in.PodsVersion
		o.paths.limits.setPods(in.Pods, in.Plan, wants)
	}
	o.paths.follow(in, o.self(in.Plan), cluster.TunnelsOf(o.demand.wanted...))
	if o.peers.loaded() {
		o.paths.step(now, routes, wants)
	} else {
		o.paths.standIn(wants)
	}
}

// readBridge takes over, once, the ports that an earlier agent has left.
func (o *overlay) readBridge(in *engine.Inputs) {
	if o.bridgeRead || in.Bridge.DatabaseErr != nil {
		return
	}
	o.bridgeRead = true
	o.tunnels.open = in.Bridge.Tunnels
	_, o.direct.inherited = in.Bridge.Ports[api.Direct]
	_, o.encryption.inherited = in.Bridge.Ports[api.Encrypted]
}

func (o *overlay) stepTunnels(now time.Time, in *engine.Inputs) {
	o.demand = o.peers.census.demand(o.peers.self, o.announcer.said, in.Settings.Settings, o.paths.fromFile)
	survey := o.planner.surveyor.latest.Load()
	if !o.bridgeRead || !in.Settings.Usable || survey == nil {
		return
	}
	// Until there is a plan no port has been made, so nothing need stay as it is.
	if !in.Plan.Valid() {
		o.tunnels = tunnels{open: in.Bridge.Tunnels}
	}
	// A firewall may block the detour, so it is taken only if confirmed.
	_, shared := o.tunnels.sharesPort(o.demand.goal)
	if shared && in.Settings.TunnelConfirmed && !o.paths.fromFile {
		o.demand.goal = o.demand.goal.Detour()
	}
	obstacle := func(tunnel config.Encapsulation) error { return survey.links.Obstacle(nil, int(tunnel.Port)) }
	o.tunnels.follow(now, o.demand, obstacle)
	o.working, o.failed = tunnelStates(o.tunnels.open, in.Bridge.Config)
}

func (o *overlay) needs(in *engine.Inputs) needs {
	_, largest := podMTUs(in.Pods)
	// flannel's nodes know nothing of our pods' MTU, so the host must be able to take what they send.
	if underlay := in.Plan.Underlay; in.Settings.MigrateFrom == config.Flannel && o.peers.census.flannel > 0 {
		largest = max(largest, underlay.MTU-config.FlannelVXLAN.Overhead(underlay.Address))
	}
	return needs{
		tunnel:           o.tunnels.own(o.demand, o.working, o.failed),
		goal:             o.demand.goal,
		tunnels:          o.tunnels.open,
		encryptionFailed: o.encryption.failed(time.Now(), in.Settings.Settings),
		directFailed:     o.direct.failed(),
		largestPodMTU:    largest,
		standIns:         len(o.paths.found),
	}
}

func (o *overlay) stepWires(now time.Time, in *engine.Inputs, replanned bool, wants *engine.Wants) {
	// The pairs cover the cluster once the paths have been chosen for it, in the light of what the switch held.
	complete := o.peers.loaded() && o.programmed && !o.paths.hasFound
	directWasOpen, encryptionWasOpen := o.direct.open, o.encryption.open
	o.direct.step(now, in, complete)
	o.encryption.step(now, in, complete)
	if replanned || o.direct.open != directWasOpen {
		wantWirePort(api.Direct, flows.WireDirect, o.direct.open, in.Plan, wants)
	}
	if replanned || o.encryption.open != encryptionWasOpen {
		wantWirePort(api.Encrypted, flows.WireEncrypted, o.encryption.open, in.Plan, wants)
	}
}

func (o *overlay) self(p plan.Plan) Self {
	self := Self{Underlay: p.Underlay, Tunnel: p.Tunnel, Open: p.Tunnels, Usable: o.tunnels.usable(o.demand, o.working)}
	if node := o.peers.self; node != nil && node.Flannel != nil {
		self.Flannel = *node.Flannel
	}
	return self
}
