// Package config holds the agent's settings: their defaults, the flags, and the
// file with its profiles.
package config

import (
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"

	"go.uber.org/zap/zapcore"

	"github.com/plait-net/plait/ovs"
)

// Encryption says how packets between nodes are protected.
type Encryption string

// The choices.
const (
	NoEncryption Encryption = "none"
	WireGuard    Encryption = "wireguard"
)

// Network is a pod network that a cluster may be leaving.
type Network string

// The choices.
const (
	NoNetwork Network = "none"
	Flannel   Network = "flannel"
)

// PolicyMode says how NetworkPolicies are applied.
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
	TunnelPort    int
	Encryption    Encryption
	DirectRouting bool
	MigrateFrom   Network
	ClusterCIDRs  []netip.Prefix
	// WidestIPv4 and WidestIPv6 are the shortest prefix lengths that a node's subnet may have.
	WidestIPv4 int
	WidestIPv6 int
	// AllocateSubnets lets a node that has no subnets take its own, with these prefix lengths.
	AllocateSubnets  bool
	SubnetLengthIPv4 int
	SubnetLengthIPv6 int
	Datapath         ovs.Datapath
	UserspaceUplink  bool
	// Underlay is an interface name or a CIDR, or "" for the node's address.
	Underlay string
	// MTU is the pods', or 0 to derive it from the underlay.
	MTU                   int
	Masquerade            bool
	MasqueradeExempt      []netip.Prefix
	MasqueradeRandomPorts bool
	NetworkPolicy         PolicyMode
	// AuditNamespaces is sorted.
	AuditNamespaces  []string
	ReplaceKubeProxy bool
	DropHistory      bool
	ProbePeers       bool
	LogLevel         zapcore.Level
}

func defaults() Settings {
	return Settings{
		Tunnel:                VXLAN,
		Encryption:            NoEncryption,
		MigrateFrom:           NoNetwork,
		WidestIPv4:            16,
		WidestIPv6:            48,
		SubnetLengthIPv4:      24,
		SubnetLengthIPv6:      64,
		Datapath:              AutoDatapath,
		Masquerade:            true,
		MasqueradeRandomPorts: true,
		NetworkPolicy:         PolicyEnforce,
		DropHistory:           true,
		ProbePeers:            true,
	}
}

// Encapsulation returns the tunnel with its port.
func (s Settings) Encapsulation() Encapsulation {
	return encapsulationOf(s.Tunnel, uint16(s.TunnelPort))
}

// Port returns the tunnel's UDP port, or 0 for GRE.
func (s Settings) Port() int { return int(s.Encapsulation().Port) }

// Audits reports whether the policies of a namespace's pods only count what they would drop.
func (s Settings) Audits(namespace string) bool {
	_, listed := slices.BinarySearch(s.AuditNamespaces, namespace)
	return s.NetworkPolicy == PolicyAudit || s.NetworkPolicy == PolicyEnforce && listed
}

// Values returns the text of each setting, by its key in the file.
func (s Settings) Values() map[string]string {
	values := map[string]string{}
	for _, o := range options {
		values[o.key] = o.value(&s).get()
	}
	return values
}

// Hash returns a short text that differs between different settings.
func (s Settings) Hash() string {
	const hashBytes = 6
	sum := sha256.Sum256(fmt.Append(nil, s.Values()))
	return fmt.Sprintf("%x", sum[:hashBytes])
}

// The smallest MTUs that pods of each family can have.
const (
	MinIPv4MTU = 576
	MinIPv6MTU = 1280
)

// TooSmallForIPv6 reports whether the mtu setting rules out IPv6.
func (s Settings) TooSmallForIPv6() bool { return s.MTU != 0 && s.MTU < MinIPv6MTU }
