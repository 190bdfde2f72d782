// Package config holds the agent's settings: their defaults, the flags, and the
// file with its profiles.
package config

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"go.uber.org/zap/zapcore"

	"github.com/plait-net/plait/ovs"
)

// Tunnel is an encapsulation.
type Tunnel string

// The tunnels.
const (
	VXLAN  Tunnel = "vxlan"
	GRE    Tunnel = "gre"
	Geneve Tunnel = "geneve"
)

// PolicyMode is what becomes of NetworkPolicies.
type PolicyMode string

// The modes.
const (
	PolicyEnforce PolicyMode = "enforce"
	PolicyAudit   PolicyMode = "audit"
	PolicyOff     PolicyMode = "off"
)

// AutoDatapath leaves the choice of datapath to the agent.
const AutoDatapath ovs.Datapath = "auto"

// Settings are what a file or a flag can set.
type Settings struct {
	Tunnel Tunnel
	// TunnelPort is 0 for the tunnel's usual port.
	TunnelPort             int
	ClusterCIDRs           []netip.Prefix
	WidestIPv4, WidestIPv6 int
	Datapath               ovs.Datapath
	UserspaceUplink        bool
	// Underlay is an interface name or a CIDR, or "" for the node's address.
	Underlay string
	// MTU is the pods', or 0 to derive it from the underlay.
	MTU                   int
	Masquerade            bool
	MasqueradeExempt      []netip.Prefix
	MasqueradeRandomPorts bool
	NetworkPolicy         PolicyMode
	LogLevel              zapcore.Level
}

func defaults() Settings {
	return Settings{
		Tunnel: VXLAN, WidestIPv4: 16, WidestIPv6: 48, Datapath: AutoDatapath,
		Masquerade: true, MasqueradeRandomPorts: true, NetworkPolicy: PolicyEnforce,
	}
}

// Port returns the tunnel's UDP port, or 0 for GRE.
func (s Settings) Port() int {
	switch {
	case s.Tunnel == GRE:
		return 0
	case s.TunnelPort != 0:
		return s.TunnelPort
	case s.Tunnel == Geneve:
		return 6081
	}
	return 4789
}

// Overhead returns how many bytes the tunnel adds to a packet that it sends from addr.
func (s Settings) Overhead(addr netip.Addr) int {
	const ethernet, udpAndHeader, greWithKey = 14, 16, 8
	overhead := ethernet + udpAndHeader
	if s.Tunnel == GRE {
		overhead = ethernet + greWithKey
	}
	if addr.Is4() {
		return overhead + 20
	}
	return overhead + 40
}

// Values returns the text of each setting, by its key in the file.
func (s Settings) Values() map[string]string {
	values := map[string]string{}
	for _, o := range options {
		values[o.key] = o.value(&s).String()
	}
	return values
}

// Hash tells different settings apart.
func (s Settings) Hash() string {
	sum := sha256.Sum256(fmt.Append(nil, s.Values()))
	return fmt.Sprintf("%x", sum[:6])
}

// MinIPv6MTU is the smallest MTU that can carry IPv6.
const MinIPv6MTU = 1280

func (s Settings) check() error {
	switch {
	case s.Tunnel == GRE && s.TunnelPort != 0:
		return errors.New("tunnelPort is set, but GRE has no port")
	case s.UserspaceUplink && s.Datapath == ovs.Kernel:
		return errors.New("userspaceUplink needs the netdev datapath, but datapath is system")
	case s.MTU != 0 && s.MTU < MinIPv6MTU && slices.ContainsFunc(s.ClusterCIDRs, func(p netip.Prefix) bool { return p.Addr().Is6() }):
		return fmt.Errorf("mtu is %d, but IPv6 needs at least %d", s.MTU, MinIPv6MTU)
	}
	return nil
}

// option describes one of the Settings.
type option struct {
	key, flag string
	// clusterWide settings must be the same on all nodes, so no profile may hold them.
	clusterWide bool
	// splits is true if a change cuts the node off from its peers or its pods.
	splits bool
	value  func(*Settings) value
	usage  string
}

var options = []option{
	{"tunnel", "tunnel", true, true, func(s *Settings) value { return oneOf(&s.Tunnel, VXLAN, GRE, Geneve) },
		"encapsulation: `vxlan|gre|geneve`"},
	{"tunnelPort", "tunnel-port", true, true, func(s *Settings) value { return number(&s.TunnelPort, 1, 65535, true) },
		"UDP `port` of the tunnel; 0 means 4789 for VXLAN and 6081 for Geneve"},
	{"clusterCIDR", "cluster-cidr", true, true, func(s *Settings) value { return prefixes(&s.ClusterCIDRs) },
		"`CIDRs` that must hold every node's subnets, separated by commas"},
	{"widestSubnetIPv4", "widest-subnet-ipv4", true, true, func(s *Settings) value { return number(&s.WidestIPv4, 1, 30, false) },
		"shortest prefix `length` that a node's IPv4 subnet may have"},
	{"widestSubnetIPv6", "widest-subnet-ipv6", true, true, func(s *Settings) value { return number(&s.WidestIPv6, 1, 126, false) },
		"shortest prefix `length` that a node's IPv6 subnet may have"},
	{"underlay", "underlay", false, true, func(s *Settings) value { return underlay(&s.Underlay) },
		"`interface or CIDR` that picks the tunnel's address, in place of the Node's"},
	{"datapath", "datapath", false, true, func(s *Settings) value { return oneOf(&s.Datapath, AutoDatapath, ovs.Kernel, ovs.Userspace) },
		"OVS datapath: `auto|system|netdev`"},
	{"userspaceUplink", "userspace-uplink", false, true, func(s *Settings) value { return boolean(&s.UserspaceUplink) },
		"put the node's uplink on a userspace bridge, for kernels without the openvswitch module"},
	{"mtu", "mtu", false, false, func(s *Settings) value { return number(&s.MTU, 576, 65000, true) },
		"MTU of pods in `bytes`; 0 derives it from the underlay"},
	{"masquerade", "masquerade", false, false, func(s *Settings) value { return boolean(&s.Masquerade) },
		"give traffic that leaves the cluster the node's address"},
	{"masqueradeExempt", "masquerade-exempt", false, false, func(s *Settings) value { return prefixes(&s.MasqueradeExempt) },
		"`CIDRs` that pods reach under their own address, separated by commas"},
	{"masqueradeRandomPorts", "masquerade-random-ports", false, false,
		func(s *Settings) value { return boolean(&s.MasqueradeRandomPorts) },
		"give each masqueraded connection a random port; false keeps one port for each socket, as UDP hole punching needs"},
	{"networkPolicy", "network-policy", false, false, func(s *Settings) value { return oneOf(&s.NetworkPolicy, PolicyEnforce, PolicyAudit, PolicyOff) },
		"what becomes of NetworkPolicies: `enforce|audit|off`; audit only counts"},
	{"logLevel", "log-level", false, false, func(s *Settings) value { return level(&s.LogLevel) },
		"least `level` that is logged: debug, info, warn or error"},
}

// layer holds the checked text of some options, by key.
type layer map[string]string

func (l layer) applyTo(s *Settings) {
	for _, o := range options {
		if text, ok := l[o.key]; ok {
			_ = o.value(s).set(text)
		}
	}
}
