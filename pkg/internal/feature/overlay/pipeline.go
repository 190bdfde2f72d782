package overlay

import (
	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/plan"
)

// wantPipeline sets the flows and ports that every node has.
func wantPipeline(p plan.Plan, wants *engine.Wants) {
	node := flows.Node{Address: p.Underlay.Address, Subnets: p.Subnets}
	wants.SetEssential(engine.Owner{Kind: "the pipeline"}, node.CoreFlows())
	wants.SetPort(engine.Port{
		Row:   p.GatewayPort(),
		Vital: true,
		Link:  api.Gateway,
		Flows: func(number openflow.Port, _ bool) []openflow.Flow {
			node.GatewayPort = number
			return node.GatewayFlows()
		},
	})
	wants.SetPort(engine.Port{
		Row:   p.TunnelPort(),
		Vital: true,
		Link:  p.TunnelDevice(),
		Flows: func(number openflow.Port, _ bool) []openflow.Flow {
			node.TunnelPort = number
			return node.TunnelFlows()
		},
	})
}
