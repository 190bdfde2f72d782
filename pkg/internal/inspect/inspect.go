// Package inspect looks at one node for plaitctl. Requests and replies are plain
// data, so that the same look can be taken in this process or through pods/exec.
package inspect

import (
	"net/netip"
	"time"

	"github.com/plait-net/plait/pkg/api"
)

// Operation is a kind of request.
type Operation string

// The operations.
const (
	OpStatus Operation = "status"
	OpNodes  Operation = "nodes"
	OpPods   Operation = "pods"
	OpPause  Operation = "pause"
	OpFlows  Operation = "flows"
	OpTrace  Operation = "trace"
	OpDoctor Operation = "doctor"
	OpBundle Operation = "bundle"
)

// Request is one question to a node. Only the fields of its operation count.
type Request struct {
	Operation Operation `json:"operation"`
	// RunDir and OVSRunDir are "" for the usual ones.
	RunDir    string `json:"runDir,omitempty"`
	OVSRunDir string `json:"ovsRunDir,omitempty"`
	// SwitchOnly is set in the OVS pod, which sees neither the agent nor the host's files.
	SwitchOnly bool `json:"switchOnly,omitempty"`

	Pause time.Duration `json:"pause,omitempty"`
	// Raw asks for Flow.Raw, and Diff for the differences alone.
	Raw  bool `json:"raw,omitempty"`
	Diff bool `json:"diff,omitempty"`
	// Watch asks for Reply.Version, and makes the reply wait a while until that differs from After.
	Watch  bool   `json:"watch,omitempty"`
	After  string `json:"after,omitempty"`
	Packet Packet `json:"packet,omitzero"`
	// Probes is the most peers to probe, and Peers names the only ones to probe.
	Probes int      `json:"probes,omitempty"`
	Peers  []string `json:"peers,omitempty"`
}

// Reply has the fields of the request's operation.
type Reply struct {
	Error  string     `json:"error,omitempty"`
	Status api.Status `json:"status,omitzero"`
	Nodes  []api.Node `json:"nodes,omitempty"`
	Pods   []api.Pod  `json:"pods,omitempty"`
	// Tables names the bridge's tables in order.
	Tables  []string          `json:"tables,omitempty"`
	Flows   []Flow            `json:"flows,omitempty"`
	Version string            `json:"version,omitempty"`
	Leg     Leg               `json:"leg,omitzero"`
	Checks  []Check           `json:"checks,omitempty"`
	Files   map[string]string `json:"files,omitempty"`
}

// Flow is a flow in words.
type Flow struct {
	Table    string `json:"table"`
	Priority int    `json:"priority"`
	Match    string `json:"match"`
	Actions  string `json:"actions"`
	// Kind is pipeline, drop, peer, pod, policy, audit, operator or foreign. Owner says which one, where there are many.
	Kind  string `json:"kind"`
	Owner string `json:"owner,omitempty"`
	// Policies names those that the flow serves.
	Policies []string `json:"policies,omitempty"`
	Cookie   string   `json:"cookie"`
	Packets  uint64   `json:"packets"`
	Bytes    uint64   `json:"bytes"`
	Seconds  uint32   `json:"seconds"`
	// Raw is in the syntax of ovs-ofctl add-flows.
	Raw string `json:"raw,omitempty"`
	// Change is "missing" or "unwanted" in a diff, and "added" or "removed" in a watch.
	Change string `json:"change,omitempty"`
}

// Side is where a packet enters a node's switch.
type Side string

// The sides.
const (
	FromPod Side = "pod"
	// FromHost is a process of the node itself, and FromGateway what the node forwards.
	FromHost    Side = "host"
	FromGateway Side = "gateway"
	FromTunnel  Side = "tunnel"
)

// Packet is a packet to trace.
type Packet struct {
	Side Side `json:"side"`
	// Peer is the tunnel's far end, for FromTunnel.
	Peer        netip.Addr     `json:"peer,omitzero"`
	Protocol    string         `json:"protocol"`
	Source      netip.AddrPort `json:"source"`
	Destination netip.AddrPort `json:"destination"`
	// Client is the pod of this node whose egress rules the host judges it by, if there is one.
	Client netip.Addr `json:"client,omitzero"`
	// Reply makes it part of a connection that its destination opened.
	Reply bool `json:"reply,omitempty"`
}

// Outcome is what a switch does with a packet.
type Outcome string

// The outcomes.
const (
	Delivered Outcome = "delivered"
	Tunnelled Outcome = "tunnelled"
	ToHost    Outcome = "host"
	Dropped   Outcome = "dropped"
)

// Leg is a packet's way through one switch.
type Leg struct {
	Node string `json:"node"`
	// Address is the node's end of its tunnels.
	Address netip.Addr `json:"address"`
	Outcome Outcome    `json:"outcome"`
	// To is the pod or the node that it goes to, and Peer that node's address.
	To   string     `json:"to,omitempty"`
	Peer netip.Addr `json:"peer,omitzero"`
	// Table and Reason say where and why it is dropped.
	Table  string `json:"table,omitempty"`
	Reason string `json:"reason,omitempty"`
	// Notes say what policies made of it.
	Notes []string `json:"notes,omitempty"`
	Steps []Step   `json:"steps"`
}

// Step is one flow that a packet hits.
type Step struct {
	Table   string `json:"table"`
	Owner   string `json:"owner"`
	Match   string `json:"match"`
	Actions string `json:"actions"`
}

// Result is the outcome of a check.
type Result string

// The results.
const (
	Pass Result = "pass"
	Fail Result = "fail"
	// Unknown is for a check that another failure makes impossible.
	Unknown Result = "unknown"
)

// Check is one finding of the doctor. A check with several failures gives one for each.
type Check struct {
	Node   string `json:"node"`
	Name   string `json:"name"`
	Result Result `json:"result"`
	// Peer is the other node of a pair that fails.
	Peer   string `json:"peer,omitempty"`
	Detail string `json:"detail"`
	Remedy string `json:"remedy,omitempty"`
}
