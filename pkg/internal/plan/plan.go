// Package plan decides this node's place in the overlay, from the settings, its
// Node and what is known of the host. It does no I/O.
package plan

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"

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
	MTU      int
	Datapath ovs.Datapath
	// Uplink is true if the agent must put the underlay's link on a userspace bridge.
	Uplink bool
	Tunnel config.Tunnel
	// Port is the tunnel's UDP port, or 0 for GRE.
	Port int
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
		p.Port == other.Port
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
	return ovs.Port{Name: api.Gateway, Type: "internal", MAC: flows.GatewayMAC().String(), MTU: p.MTU, Number: gatewayNumber}
}

// TunnelPort returns the one port that leads to all peers.
func (p Plan) TunnelPort() ovs.Port {
	port := ovs.Port{
		Name:    api.Tunnel,
		Type:    string(p.Tunnel),
		Number:  tunnelNumber,
		Options: map[string]string{"remote_ip": "flow", "local_ip": "flow", "key": "flow"},
	}
	if p.Port != 0 {
		port.Options["dst_port"] = strconv.Itoa(p.Port)
	}
	switch ipv6 := p.Underlay.Address.Is6(); {
	case ipv6 && p.Tunnel == config.GRE:
		port.Type = "ip6gre"
	case ipv6:
		port.Options["csum"] = "true" // UDP over IPv6 must have a checksum
	}
	return port
}

// TunnelDevice returns the link that the kernel datapath makes for the tunnel, or "".
func (p Plan) TunnelDevice() string {
	switch {
	case p.Datapath != ovs.Kernel:
		return ""
	case p.Tunnel == config.GRE && p.Underlay.Address.Is6():
		return "ip6gre_sys"
	case p.Tunnel == config.GRE:
		return "gre_sys"
	}
	return fmt.Sprintf("%.5s_sys_%d", p.Tunnel, p.Port)
}
