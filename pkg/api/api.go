// Package api is what the agent offers on its unix socket, and a client for it.
// The routes are JSON over HTTP; docs/api.md lists them.
package api

import (
	"crypto/sha256"
	"encoding/hex"
	"net/netip"
	"time"
)

// The devices that Plait makes on a node.
const (
	Bridge  = "plait0"
	Gateway = "plait-tun0"
	Tunnel  = "plait-tunnel"
	// Uplink is the bridge of the userspaceUplink setting.
	Uplink = "plait-uplink"
	// DevicePrefix begins the name of each of them, and of each pod's link.
	DevicePrefix = "plait"
)

// The annotations that an agent puts on its Node.
const (
	AnnotationPrefix = "plait-net.github.io/"
	// AnnotationUnderlay is the end of the node's tunnels, if a setting picks it.
	AnnotationUnderlay = AnnotationPrefix + "underlay-address"
	// AnnotationSettings is a hash of the settings in force.
	AnnotationSettings = AnnotationPrefix + "settings-hash"
	// AnnotationTunnel is the tunnel's type and port, such as vxlan:4789.
	AnnotationTunnel = AnnotationPrefix + "tunnel"
	// AnnotationMTU is the MTU of new pods.
	AnnotationMTU = AnnotationPrefix + "mtu"
	// AnnotationPaths has the other ways by which the node can be reached, if there are any.
	AnnotationPaths = AnnotationPrefix + "paths"
	// AnnotationSubnetClaim has the subnets that the agent is about to make its Node's podCIDRs.
	AnnotationSubnetClaim = AnnotationPrefix + "subnet-claim"
)

// SocketName is the name of the agent's socket in its run directory.
const SocketName = "plaitd.sock"

// DefaultSocket is where the agent listens unless it is told otherwise.
const DefaultSocket = "/run/plait/" + SocketName

// Attachment identifies one interface of one container, as CNI does.
type Attachment struct {
	ContainerID string `json:"containerID"`
	IfName      string `json:"ifname"`
}

// Link returns the name of the host's end of the attachment's veth.
func (a Attachment) Link() string {
	sum := sha256.Sum256([]byte(a.ContainerID + "/" + a.IfName))
	return DevicePrefix + hex.EncodeToString(sum[:5])
}

// HeaderInterface holds a pod's Interface as JSON, in an interim response to an AddRequest.
const HeaderInterface = "Plait-Interface"

// AddRequest asks for addresses and flows for a veth that exists already.
type AddRequest struct {
	Attachment
	// Namespace, Name and UID are the Pod's, if there is one.
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name,omitempty"`
	UID       string `json:"uid,omitempty"`
	// Bandwidth has the pod's limits, if it has any.
	Bandwidth Bandwidth `json:"bandwidth,omitzero"`
}

// Pod is a pod on this node.
type Pod struct {
	Link string `json:"link"`
	// Name is namespace/name, if the runtime gave them.
	Name      string       `json:"name,omitempty"`
	Addresses []netip.Addr `json:"addresses"`
	MTU       int          `json:"mtu"`
	// Bandwidth has its limits, if it has any.
	Bandwidth Bandwidth `json:"bandwidth,omitzero"`
	// Port is its OpenFlow port, or 0 while it has none.
	Port int `json:"port"`
	// Problem is set if the pod lacks anything that a new one would have.
	Problem string `json:"problem,omitempty"`
}

// Interface is how a pod's end of its veth must be configured.
type Interface struct {
	Addresses  []Address `json:"addresses"`
	MAC        string    `json:"mac"`
	GatewayMAC string    `json:"gatewayMAC"`
	MTU        int       `json:"mtu"`
	// NoOffload is set where the datapath cannot finish a packet's checksum.
	NoOffload bool `json:"noOffload"`
}

// Address is one of a pod's addresses, with its subnet's length and gateway.
type Address struct {
	Prefix  netip.Prefix `json:"prefix"`
	Gateway netip.Addr   `json:"gateway"`
}

// Node is a node of the cluster, as this agent sees it.
type Node struct {
	Name    string         `json:"name"`
	Address netip.Addr     `json:"address"`
	Subnets []netip.Prefix `json:"subnets"`
	// Tunnel and MTU are what its own agent announces, if it does.
	Tunnel string `json:"tunnel,omitempty"`
	MTU    int    `json:"mtu,omitempty"`
	// PublicKey is the WireGuard key that it announces, in base64.
	PublicKey string `json:"publicKey,omitempty"`
	// Paths has the path to each of Subnets, in their order. This node and those with a Problem have none.
	Paths []Path `json:"paths,omitempty"`
	// Problem says why it is left out of the overlay.
	Problem string `json:"problem,omitempty"`
}

// Policy is a NetworkPolicy that selects pods of this node.
type Policy struct {
	// Name is namespace/name.
	Name string       `json:"name"`
	Pods []netip.Addr `json:"pods"`
	// Isolates has "ingress", "egress" or both.
	Isolates []string `json:"isolates"`
	Rules    []Rule   `json:"rules"`
	// Problem is set if the policy, or a part of it, is refused and so allows nothing.
	Problem string `json:"problem,omitempty"`
}

// Rule is one of a policy's ingress or egress rules.
type Rule struct {
	Direction string `json:"direction"`
	// Number counts the rules of that direction from 1.
	Number int `json:"number"`
	// Allows is the rule in words.
	Allows string `json:"allows"`
	// IDs are its conjunctions in the switch.
	IDs []uint32 `json:"ids"`
}

// ClusterPolicy is a ClusterNetworkPolicy that selects pods of this node.
type ClusterPolicy struct {
	Name string `json:"name"`
	// Tier is "Admin" or "Baseline".
	Tier     string        `json:"tier"`
	Priority int           `json:"priority"`
	Pods     []netip.Addr  `json:"pods"`
	Rules    []ClusterRule `json:"rules"`
	// Problem is set if the policy, or a rule of it, cannot be applied and so fails closed.
	Problem string `json:"problem,omitempty"`
}

// ClusterRule is one of a ClusterPolicy's ingress or egress rules.
type ClusterRule struct {
	Direction string `json:"direction"`
	// Number counts the rules of that direction from 1.
	Number int    `json:"number"`
	Name   string `json:"name,omitempty"`
	// Action is "Accept", "Deny" or "Pass", as it is written.
	Action string `json:"action"`
	// Matches is the rule's peers and ports in words.
	Matches string `json:"matches"`
	// IDs are its conjunctions in the tables of its tier.
	IDs []uint32 `json:"ids"`
}

// Connection is one that a pod of this node might open.
type Connection struct {
	Protocol    string         `json:"protocol"`
	Source      netip.Addr     `json:"source"`
	Destination netip.AddrPort `json:"destination"`
}

// Status is the state of an agent.
type Status struct {
	Node    string `json:"node"`
	Version string `json:"version"`
	Ready   bool   `json:"ready"`
	// Reason says why it is not ready.
	Reason string `json:"reason,omitempty"`
	// SwitchDown is true while the agent has no connection to its bridge.
	SwitchDown bool `json:"switchDown,omitempty"`
	// Warnings are faults that do not keep it from serving pods.
	Warnings []string `json:"warnings,omitempty"`
	// PausedUntil is set while repair is paused.
	PausedUntil time.Time `json:"pausedUntil,omitzero"`

	Address    netip.Addr     `json:"address"`
	Subnets    []netip.Prefix `json:"subnets"`
	Tunnel     string         `json:"tunnel"`
	TunnelPort int            `json:"tunnelPort"`
	MTU        int            `json:"mtu"`
	Datapath   string         `json:"datapath"`
	OVSVersion string         `json:"ovsVersion"`

	// Tunnels has all that are open, such as vxlan:4789. There are several while nodes differ.
	Tunnels []string `json:"tunnels,omitempty"`
	// PublicKey is set while the node has a WireGuard device, and MAC while it takes packets without a tunnel.
	PublicKey string `json:"publicKey,omitempty"`
	MAC       string `json:"mac,omitempty"`
	// PeersByPath counts the subnets of Peers by Path.Via.
	PeersByPath map[string]int `json:"peersByPath,omitempty"`
	// UnencryptedPeers counts those whose Path is Unencrypted.
	UnencryptedPeers int `json:"unencryptedPeers,omitempty"`

	// Peers counts the subnets of other nodes that the switch routes to.
	Peers         int `json:"peers"`
	Pods          int `json:"pods"`
	FreeAddresses int `json:"freeAddresses"`
	Flows         int `json:"flows"`

	// ServiceMode is empty until the agent has tried to read Services, and with a nodes file.
	ServiceMode ServiceMode `json:"serviceMode,omitempty"`
	// Services counts those that GET /v1/services lists.
	Services int `json:"services,omitempty"`

	// AuditAll is true if no NetworkPolicy drops anything. Otherwise that holds for those of AuditNamespaces.
	AuditAll        bool     `json:"auditAll,omitempty"`
	AuditNamespaces []string `json:"auditNamespaces,omitempty"`

	// Watchers counts the clients of POST /v1/watch.
	Watchers int `json:"watchers,omitempty"`

	Settings     map[string]string `json:"settings"`
	SettingsHash string            `json:"settingsHash"`
	Profiles     []string          `json:"profiles,omitempty"`
	// Pending has the changes of settings that are not in force.
	Pending []string `json:"pending,omitempty"`

	Counters Counters `json:"counters"`
	Paths    Paths    `json:"paths"`
}

// Paths are places that the agent uses, as it sees them.
type Paths struct {
	OVSRunDir string `json:"ovsRunDir"`
	CNIConf   string `json:"cniConf"`
	CNIBinDir string `json:"cniBinDir"`
	HostRoot  string `json:"hostRoot"`
}

// Counters count since the agent started.
type Counters struct {
	Bundles      int `json:"bundles"`
	FlowChanges  int `json:"flowChanges"`
	Transactions int `json:"transactions"`
	Repairs      int `json:"repairs"`
}

// Code is a kind of failure.
type Code string

// The kinds of failure.
const (
	// CodeUnavailable means that the same request may succeed later.
	CodeUnavailable Code = "unavailable"
	CodeInvalid     Code = "invalid"
	CodeUnknown     Code = "unknown"
	CodeFull        Code = "full"
	CodeStorage     Code = "storage"
	CodeInternal    Code = "internal"
)

// Error is the body of every reply that is not a success.
type Error struct {
	Code    Code   `json:"code"`
	Message string `json:"message"`
}

func (e *Error) Error() string { return e.Message }
