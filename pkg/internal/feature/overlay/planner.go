package overlay

import (
	"net/netip"

	"go.uber.org/zap"

	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/plan"
)

var errNoSurvey = keep.Pending("reading the node's links and addresses")

// planner gathers the facts for package plan.
type planner struct {
	deps       feature.Deps
	source     *source
	surveyor   *surveyor
	migration  *migration
	allPeersIn func(netip.Prefix) bool

	// basis is what the last attempt went by, and err is why that failed.
	basis basis
	err   error
	// underlay is where tunnels should end, even while there is no plan to match.
	underlay netip.Addr
	// underlayIsOurs is true if a setting or a guess chose that address, so that peers must be told of it.
	underlayIsOurs bool
}

// basis identifies the facts, without the cost of comparing them.
type basis struct {
	settingsVersion, viewVersion int
	survey                       *survey
	config                       *bridge.Config
	databaseErr, migrationErr    error
	needs
}

// needs is what the rest of the overlay asks of the plan. plan.Facts explains the fields.
type needs struct {
	tunnel, goal                   config.Encapsulation
	tunnels                        plan.Tunnels
	encryptionFailed, directFailed bool
	largestPodMTU                  int
	// standIns counts the peers that were read from the switch.
	standIns int
}

func newPlanner(deps feature.Deps, source *source, allPeersIn func(netip.Prefix) bool) *planner {
	return &planner{
		deps:       deps,
		source:     source,
		surveyor:   newSurveyor(deps),
		migration:  newMigration(deps, source.view),
		allPeersIn: allPeersIn,
	}
}

// step reports whether it has set a new plan. It keeps the last if it cannot make one: a working network is left alone.
func (p *planner) step(in *engine.Inputs, needs needs) (changed bool) {
	now := basis{
		settingsVersion: in.SettingsVersion,
		viewVersion:     in.ClusterVersion,
		survey:          p.surveyor.latest.Load(),
		config:          in.Bridge.Config,
		databaseErr:     in.Bridge.DatabaseErr,
		migrationErr:    p.migration.obstacle(),
		needs:           needs,
	}
	if now == p.basis {
		return false
	}
	p.basis = now
	if now.survey != nil && now.survey.err == nil {
		in.Links = &now.survey.links
	}
	next, err := p.make(in)
	p.err = err
	p.surveyor.planned.Store(err == nil)
	if err != nil || next.Equal(in.Plan) {
		return false
	}
	in.Plan = next
	p.deps.Log.Info("planned the node",
		zap.Stringer("address", next.Underlay.Address),
		zap.String("uplink", next.Underlay.Link),
		zap.Stringers("subnets", next.Subnets),
		zap.Stringer("tunnel", next.Tunnel),
		zap.Stringer("open", cluster.TunnelsOf(next.Tunnels[:]...)),
		zap.Int("mtu", next.MTU),
		zap.String("datapath", string(next.Datapath)))
	return true
}

func (p *planner) make(in *engine.Inputs) (plan.Plan, error) {
	survey := p.basis.survey
	switch {
	case !in.Settings.Usable:
		return plan.Plan{}, in.Settings.Refused
	case survey == nil:
		return plan.Plan{}, errNoSurvey
	case survey.err != nil:
		return plan.Plan{}, survey.err
	}
	facts := plan.Facts{
		Settings:         in.Settings.Settings,
		Previous:         in.Plan,
		Tunnel:           p.basis.tunnel,
		Tunnels:          p.basis.tunnels,
		Goal:             p.basis.goal,
		EncryptionFailed: p.basis.encryptionFailed,
		DirectFailed:     p.basis.directFailed,
		AllPeersIn:       p.allPeersIn,
		LargestPodMTU:    p.basis.largestPodMTU,
		Links:            survey.links,
		KernelDatapath:   survey.kernelDatapath,
		DatabaseErr:      in.Bridge.DatabaseErr,
		BridgeLabels:     in.Bridge.Labels,
		UserspacePorts:   in.Bridge.UserspacePorts,
	}
	if p.basis.viewVersion == 0 {
		return plan.Make(facts)
	}
	node, problem := p.source.view.Self()
	facts.Node = &node
	facts.NodeErr = problem
	// An external cloud provider gives the Node its addresses, and may need the pod network to start.
	guessed := len(node.Addresses) == 0 && p.deps.Kube != nil
	if guessed {
		facts.FallbackAddress = survey.defaultSource
	}
	underlay, _ := facts.Underlay() // Make returns the error
	p.underlay = underlay.Address
	p.underlayIsOurs = guessed || in.Settings.Underlay != ""
	return p.migration.plan(facts, survey.links, p.basis.viewVersion)
}
