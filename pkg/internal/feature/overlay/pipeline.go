package overlay

import (
	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/plan"
)

// wantPipeline sets the flows and ports that every node has.
func wantPipeline(p plan.Plan, wants *engine.Wants) {
	node := nodeOf(p)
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
	for i, tunnel := range p.Tunnels {
		wire := flows.Wire(i)
		if !tunnel.Valid() {
			wants.RemovePort(plan.TunnelName(wire))
			continue
		}
		wants.SetPort(engine.Port{
			Row:         p.TunnelPort(wire),
			Description: "the tunnel " + tunnel.String(),
			Vital:       true,
			Spare:       tunnel != p.Tunnel,
			Link:        p.TunnelDevice(tunnel),
			Flows:       wireFlows(flows.WirePort{Node: node, Wire: wire, Flannel: tunnel == config.FlannelVXLAN}),
		})
	}
}

// wantWirePort sets the port of a wire that is no tunnel, or removes it.
func wantWirePort(name string, wire flows.Wire, open bool, p plan.Plan, wants *engine.Wants) {
	if !open {
		wants.RemovePort(name)
		return
	}
	wants.SetPort(engine.Port{
		Row:         ovs.Port{Name: name, Type: "internal", MTU: max(p.Underlay.MTU, p.LargestMTU)},
		Description: "its setting",
		Vital:       true,
		Spare:       true,
		Link:        name,
		Flows:       wireFlows(flows.WirePort{Node: nodeOf(p), Wire: wire, MAC: p.Underlay.MAC}),
	})
}

func nodeOf(p plan.Plan) flows.Node {
	return flows.Node{Address: p.Underlay.Address, Subnets: p.Subnets}
}

func wireFlows(port flows.WirePort) func(openflow.Port, bool) []openflow.Flow {
	return func(number openflow.Port, _ bool) []openflow.Flow {
		port.Port = number
		return port.Flows()
	}
}

// tunnelStates returns those of the open tunnels whose ports the switch has added, and those that it could not add.
func tunnelStates(open plan.Tunnels, rows *bridge.Config) (working, failed cluster.Tunnels) {
	var added, notAdded []config.Encapsulation
	for wire, tunnel := range open.All {
		switch port := rows.Ports[plan.TunnelName(wire)]; {
		case rows.Tunnels[wire] != tunnel:
		case port.Error != "":
			notAdded = append(notAdded, tunnel)
		case port.Number != 0:
			added = append(added, tunnel)
		}
	}
	return cluster.TunnelsOf(added...), cluster.TunnelsOf(notAdded...)
}
