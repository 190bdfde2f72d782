// Package plan decides this node's place in the overlay, from the settings, its
// Node and what is known of the host. It does no I/O.
package plan

import (
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/host"
)

// The OpenFlow port numbers that the bridge is asked for.
const (
	gatewayNumber = 1
	tunnelNumber  = 2
)

// Plan is this node's place in the overlay. The zero Plan is not valid.
type Plan struct {
	Underlay host.Underlay
	Subnets  []netip.Prefix
	// MTU is that of new pods.
	MTU int
	// LargestMTU is that of any pod, running or new. The gateway has it, so that the host can answer what is too big.
	LargestMTU int
	Datapath   ovs.Datapath
	// Uplink is true if the agent must put the underlay's link on a userspace bridge.
	Uplink bool
	// Tunnel is the one that the node wants to be reached by. It is among Tunnels.
	Tunnel  config.Encapsulation
	Tunnels Tunnels
	// FlannelOverIPv6 is true if flannel's tunnel may have to run over IPv6.
	FlannelOverIPv6 bool
}

// Valid reports whether a plan has been made.
func (p Plan) Valid() bool { return len(p.Subnets) > 0 }

// Equal reports whether two plans are the same.
func (p Plan) Equal(other Plan) bool {
	return p.Underlay == other.Underlay &&
		slices.Equal(p.Subnets, other.Subnets) &&
		p.MTU == other.MTU &&
		p.Datapath == other.Datapath &&
		p.Uplink == other.Uplink &&
		p.Tunnel == other.Tunnel &&
		p.Tunnels == other.Tunnels &&
		p.LargestMTU == other.LargestMTU &&
		p.FlannelOverIPv6 == other.FlannelOverIPv6
}

// Bridge returns the bridge without its ports and labels.
func (p Plan) Bridge() ovs.Bridge {
	bridge := ovs.Bridge{Name: api.Bridge, Datapath: p.Datapath, Tables: flows.Tables(), PortPrefix: api.DevicePrefix}
	// OVS's default serves IPv4.
	if slices.ContainsFunc(p.Subnets, isIPv6) {
		bridge.Prefixes = flows.Prefixes()
	}
	return bridge
}

func isIPv6(subnet netip.Prefix) bool { return subnet.Addr().Is6() }

// GatewayPort returns the port between the switch and the host.
func (p Plan) GatewayPort() ovs.Port {
	mac := flows.GatewayMAC().String()
	return ovs.Port{Name: api.Gateway, Type: "internal", MAC: mac, MTU: p.LargestMTU, Number: gatewayNumber}
}
