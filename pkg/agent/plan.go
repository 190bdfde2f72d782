package agent

import (
	"errors"
	"reflect"

	"go.uber.org/zap"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/plan"
)

var errNotLoaded = plan.ErrNoNode

// replan keeps the last plan if it cannot make a new one: a working network is left alone.
func (l *loop) replan() {
	var next plan.Plan
	var err error
	if l.todo&dirtyLinks != 0 {
		var survey host.Survey
		if survey, err = host.TakeSurvey(); err == nil {
			if l.survey = survey; l.kube != nil {
				l.kube.Prune(survey.HasAddress)
			}
		}
	}
	if err == nil {
		next, err = l.makePlan()
	}
	if l.planErr = err; err != nil {
		l.postpone(dirtyLinks, retryEvery)
		return
	}
	if !reflect.DeepEqual(next, l.plan) {
		l.plan = next
		l.todo |= dirtyDatabase
		l.log.Info("planned the node", zap.Stringer("address", next.Underlay.Address), zap.String("uplink", next.Underlay.Link),
			zap.Stringers("subnets", next.Subnets), zap.String("tunnel", string(next.Tunnel)), zap.Int("mtu", next.MTU),
			zap.String("datapath", string(next.Datapath)))
	}
}

func (l *loop) makePlan() (plan.Plan, error) {
	if !l.config.Usable {
		return plan.Plan{}, l.config.Refused
	}
	facts := plan.Facts{Settings: l.config.Settings, Previous: l.plan, Links: l.survey, UserspacePorts: map[string]bool{}}
	if !l.plan.Valid() {
		facts.KernelDatapath = host.HasKernelDatapath()
	}
	db, err := l.database.get()
	if facts.DatabaseErr = err; err == nil {
		for name, datapath := range db.Switch().Bridges {
			bridge, _ := db.Bridge(name)
			if name == api.Bridge {
				facts.BridgeLabels = bridge.Labels
			}
			for port := range bridge.Ports {
				facts.UserspacePorts[port] = name != api.Uplink && datapath == ovs.Userspace
			}
		}
	}
	if l.peers.loaded {
		self, problem := l.view.Self()
		facts.Node, facts.NodeErr = &self, problem
		// An external cloud provider gives the Node its addresses, and may need the pod network to start.
		if l.guessedUnderlay = len(self.Addresses) == 0 && l.kube != nil; l.guessedUnderlay {
			facts.FallbackAddress = host.DefaultRouteSource()
		}
		underlay, _ := facts.Underlay()
		l.underlay = underlay.Address
	}
	next, err := plan.Make(facts)
	if errors.Is(err, plan.ErrUnannounced) {
		_, trouble := l.duties.node.State()
		err = errors.Join(err, trouble)
	}
	return next, err
}

func pipelineNode(p plan.Plan, ports map[string]ovs.PortState) flows.Node {
	return flows.Node{Address: p.Underlay.Address, Subnets: p.Subnets, GatewayPort: ports[api.Gateway].Number, TunnelPort: ports[api.Tunnel].Number}
}
