package inspect

import (
	"maps"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/plan"
)

// A wire is a port by which the switch reaches peers. All here is read from the switch, and so works without the agent.

// netdevTables has the nftables tables that pass frames between a port and a link, by the path that they serve.
var netdevTables = map[string]string{api.PathDirect: host.DirectTable, api.PathWireGuard: host.WireGuardTable}

func isTunnel(port string) bool {
	for wire := range flows.Wire(cluster.MostTunnels) {
		if port == plan.TunnelName(wire) {
			return true
		}
	}
	return false
}

func isWire(port string) bool { return port == api.Direct || port == api.Encrypted || isTunnel(port) }

// wires returns those that the bridge has, in order of their names.
func (n *node) wires() []string {
	ports := slices.Sorted(maps.Keys(n.bridgeState().Ports))
	return slices.DeleteFunc(ports, func(port string) bool { return !isWire(port) })
}

// openPaths returns the api.Path.Via of each of them.
func (n *node) openPaths() []string {
	var paths []string
	for _, port := range n.wires() {
		paths = append(paths, n.pathThrough(port))
	}
	return paths
}

// pathThrough returns the api.Path.Via of a wire's port, or "" if that is unknown.
func (n *node) pathThrough(port string) string {
	switch port {
	case api.Direct:
		return api.PathDirect
	case api.Encrypted:
		return api.PathWireGuard
	}
	db, err := n.database()
	if err != nil {
		return ""
	}
	device, _ := db.Interface(port)
	tunnel := plan.TunnelOf(device)
	if !tunnel.Valid() {
		return ""
	}
	return tunnel.String()
}

// pathOfWire is pathThrough for the wire that a peer's flow names.
func (n *node) pathOfWire(wire flows.Wire) string {
	switch {
	case wire == flows.WireFlannel:
		return api.PathFlannel
	case wire == flows.WireDirect:
		return api.PathDirect
	case wire == flows.WireEncrypted:
		return api.PathWireGuard
	case wire < cluster.MostTunnels:
		return n.pathThrough(plan.TunnelName(wire))
	}
	return "" // of a later release
}

// wireFor returns the port at which the packets of a path arrive. For the path "", any tunnel will do.
func (n *node) wireFor(via string) (port string, exists bool) {
	for _, port := range n.wires() {
		anyWillDo := via == "" && isTunnel(port)
		if anyWillDo || n.pathThrough(port) == via {
			return port, true
		}
	}
	return "", false
}
