package plan

import (
	"errors"
	"fmt"
	"slices"
	"strconv"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
)

// Tunnels has the open tunnels by their flows.Wire. A port cannot be renamed
// without losing packets, so a tunnel keeps its place for as long as it is open.
type Tunnels [cluster.MostTunnels]config.Encapsulation

// All yields the open ones.
func (t Tunnels) All(yield func(flows.Wire, config.Encapsulation) bool) {
	for wire, tunnel := range t {
		if tunnel.Valid() && !yield(flows.Wire(wire), tunnel) {
			return
		}
	}
}

// Wire returns that of a tunnel, or false if it is not open.
func (t Tunnels) Wire(tunnel config.Encapsulation) (flows.Wire, bool) {
	i := slices.Index(t[:], tunnel)
	return flows.Wire(max(i, 0)), i >= 0 && tunnel.Valid()
}

// TunnelName returns the name of a tunnel's port.
func TunnelName(wire flows.Wire) string {
	if wire == flows.WireTunnel {
		return api.Tunnel
	}
	return fmt.Sprint(api.Tunnel, wire+1)
}

// TunnelPort returns the port of an open tunnel. It leads to all peers.
func (p Plan) TunnelPort(wire flows.Wire) ovs.Port {
	tunnel := p.Tunnels[wire]
	port := ovs.Port{
		Name:    TunnelName(wire),
		Type:    string(tunnel.Tunnel),
		Options: map[string]string{"remote_ip": "flow", "local_ip": "flow", "key": "flow"},
	}
	if wire == flows.WireTunnel {
		port.Number = tunnelNumber
	}
	if tunnel.Port != 0 {
		port.Options["dst_port"] = strconv.Itoa(int(tunnel.Port))
	}
	switch ipv6 := p.Underlay.Address.Is6(); {
	case ipv6 && tunnel.Tunnel == config.GRE:
		port.Type = "ip6gre"
	case ipv6, p.FlannelOverIPv6 && tunnel == config.FlannelVXLAN:
		port.Options["csum"] = "true" // UDP over IPv6 must have a checksum
	}
	return port
}

// TunnelOf reads what TunnelPort wrote. It returns the zero value for any other port.
func TunnelOf(port ovs.Interface) config.Encapsulation {
	text := port.Type
	if text == "ip6gre" {
		text = string(config.GRE)
	}
	if udpPort := port.Options["dst_port"]; udpPort != "" {
		text += ":" + udpPort
	}
	tunnel, _ := config.ParseEncapsulation(text)
	return tunnel
}

// TunnelDevice returns the link that the kernel datapath makes for a tunnel, or "".
func (p Plan) TunnelDevice(tunnel config.Encapsulation) string {
	switch {
	case p.Datapath != ovs.Kernel:
		return ""
	case tunnel.Tunnel == config.GRE && p.Underlay.Address.Is6():
		return "ip6gre_sys"
	case tunnel.Tunnel == config.GRE:
		return "gre_sys"
	}
	return fmt.Sprintf("%.5s_sys_%d", tunnel.Tunnel, tunnel.Port)
}

// CannotEncrypt returns why WireGuard would not work under the plan, or nil.
func (p Plan) CannotEncrypt() error {
	mtu := p.Underlay.MTU - config.WireGuardOverhead(p.Underlay.Address)
	switch {
	case p.Datapath != ovs.Kernel:
		return errors.New("it needs the kernel datapath, and this node uses the userspace one")
	case mtu < config.MinIPv6MTU && slices.ContainsFunc(p.Subnets, isIPv6):
		return fmt.Errorf("over %s it would leave pods an MTU of %d, and IPv6 needs %d", p.Underlay.Link, mtu, config.MinIPv6MTU)
	}
	return nil
}

// CannotRouteDirectly returns the same for direct routing.
func (p Plan) CannotRouteDirectly() error {
	if p.Underlay.MAC == (openflow.MAC{}) {
		return fmt.Errorf("it needs the node's address on an Ethernet link, which %s is not", p.Underlay.Link)
	}
	return nil
}
