// Package inspect looks at one node for plaitctl. Requests and replies are plain
// data, so that a request can be answered in this process or through pods/exec.
package inspect

import (
	"net/netip"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/capture"
)

// Operation is a kind of request.
type Operation string

// The operations.
const (
	OpStatus   Operation = "status"
	OpNodes    Operation = "nodes"
	OpPods     Operation = "pods"
	OpServices Operation = "services"
	OpPause    Operation = "pause"
	OpFlows    Operation = "flows"
	OpTrace    Operation = "trace"
	OpDoctor   Operation = "doctor"
	OpBundle   Operation = "bundle"

	OpConnections Operation = "connections"
	OpRotateKey   Operation = "rotate-key"
)

// The operations of Stream.
const (
	// OpWatch writes a line of JSON for each api.Sighting.
	OpWatch Operation = "watch"
	// OpCapture writes what a capture.Receiver reads.
	OpCapture Operation = "capture"
)

// Request is one question to a node. Each operation reads only its own fields.
type Request struct {
	Operation Operation `json:"operation"`
	// RunDir and OVSRunDir are "" for the default directories.
	RunDir    string `json:"runDir,omitempty"`
	OVSRunDir string `json:"ovsRunDir,omitempty"`
	// SwitchOnly is set in the OVS pod, which sees neither the agent nor the host's files.
	SwitchOnly bool `json:"switchOnly,omitempty"`

	// Service is namespace/name. OpServices returns only that one, and OpTrace names no other.
	Service string `json:"service,omitempty"`
	// Called makes OpServices return only those that have a frontend at its address, or its port for a node port.
	Called netip.AddrPort `json:"called,omitzero"`

	// Pause is how long OpPause suspends repair.
	Pause time.Duration `json:"pause,omitempty"`

	// Raw makes OpFlows fill in Flow.Raw.
	Raw bool `json:"raw,omitempty"`
	// Diff makes OpFlows return only the differences between the switch and what the agent wants.
	Diff bool `json:"diff,omitempty"`
	// Watch makes OpFlows fill in Reply.Version, and wait for a limited time until that differs from After.
	Watch bool   `json:"watch,omitempty"`
	After string `json:"after,omitempty"`

	// Traffic is what OpWatch reports. OpConnections reads its Filter.
	Traffic api.WatchRequest `json:"traffic,omitzero"`

	// Capture is what OpCapture captures.
	Capture Capture `json:"capture,omitzero"`

	// Packet is what OpTrace traces.
	Packet Packet `json:"packet,omitzero"`

	// Probes is how many peers the doctor pings at most.
	Probes int `json:"probes,omitempty"`
	// Peers, if set, names the only peers that it pings.
	Peers []string `json:"peers,omitempty"`
}

// Capture says which packets of which pod to capture.
type Capture struct {
	// Pod is the name that the pod has on its node. Address picks one of its links, if it has several.
	Pod     string     `json:"pod"`
	Address netip.Addr `json:"address,omitzero"`
	capture.Options
}

// Reply is a node's answer. Each operation fills in only its own fields.
type Reply struct {
	Error  string     `json:"error,omitempty"`
	Status api.Status `json:"status,omitzero"`
	Nodes  []api.Node `json:"nodes,omitempty"`
	Pods   []api.Pod  `json:"pods,omitempty"`
	// PodsError says why the agent gave no list of pods. Pods then comes from the links, and has no problems marked.
	PodsError string        `json:"podsError,omitempty"`
	Services  []api.Service `json:"services,omitempty"`
	// Tables names the bridge's tables in order.
	Tables  []string          `json:"tables,omitempty"`
	Flows   []Flow            `json:"flows,omitempty"`
	Version string            `json:"version,omitempty"`
	Leg     Leg               `json:"leg,omitzero"`
	Checks  []Check           `json:"checks,omitempty"`
	Files   map[string]string `json:"files,omitempty"`

	Connections api.Connections `json:"connections,omitzero"`
	Key         NodeKey         `json:"key,omitzero"`
	// OwnerErrors says, by Flow.Kind, why the names of that kind's owners are missing from Flows.
	OwnerErrors map[string]string `json:"ownerErrors,omitempty"`
}

// NodeKey is the key that OpRotateKey has given a node.
type NodeKey struct {
	Node string `json:"node"`
	api.Key
}

// The values of api.Frontend.Kind.
const (
	ClusterIP    = "ClusterIP"
	NodePort     = "NodePort"
	LoadBalancer = "LoadBalancer"
	ExternalIP   = "ExternalIP"
)

// ListsServices reports whether an agent in that mode knows the Services, and translates them in its switch.
func ListsServices(mode api.ServiceMode) bool {
	return mode == api.ServicesForPods || mode == api.ServicesForAll
}

// The values of Flow.Kind.
const (
	KindPipeline = "pipeline"
	KindDrop     = "drop"
	KindPeer     = "peer"
	KindPod      = "pod"
	KindPolicy   = "policy"
	KindAudit    = "audit"
	KindService  = "service"
	// KindClusterPolicy is a rule of a ClusterNetworkPolicy, or what leads packets to those.
	KindClusterPolicy = "cluster-policy"
	// KindLearned is a client's affinity to an endpoint of a Service. The switch adds these itself.
	KindLearned = "learned"
	// KindCopy copies packets to the agent, for plaitctl watch.
	KindCopy = "copy"
	// KindSizeLimit hands the host what is too big for a peer or a pod.
	KindSizeLimit = "mtu"
	// KindOperator is a flow that someone has added with the cookie that the agent leaves alone.
	KindOperator = "operator"
	// KindForeign is any other flow that is not Plait's.
	KindForeign = "foreign"
)

// The values of Flow.Change.
const (
	Missing  = "missing"
	Unwanted = "unwanted"
	Added    = "added"
	Removed  = "removed"
)

// Flow is a flow as text, with names in place of the numbers of tables and ports.
type Flow struct {
	Table    string `json:"table"`
	Priority int    `json:"priority"`
	Match    string `json:"match"`
	Actions  string `json:"actions"`
	// Kind says what the flow is for. Owner names the pod, peer, policy or Service, or the reason for a drop.
	Kind  string `json:"kind"`
	Owner string `json:"owner,omitempty"`
	// Policies names the NetworkPolicies that the flow is a part of, and ClusterPolicies the ClusterNetworkPolicies.
	Policies        []string `json:"policies,omitempty"`
	ClusterPolicies []string `json:"clusterPolicies,omitempty"`
	Cookie          string   `json:"cookie"`
	Packets         uint64   `json:"packets"`
	Bytes           uint64   `json:"bytes"`
	Seconds         uint32   `json:"seconds"`
	// Raw is in the syntax of ovs-ofctl add-flows.
	Raw string `json:"raw,omitempty"`
	// Change is Missing or Unwanted in a diff, and Added or Removed in a watch.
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
	// FromTunnel is another node, by whichever path.
	FromTunnel Side = "tunnel"
)

// Protocols has the values of Packet.Protocol.
var Protocols = []string{"tcp", "udp", "sctp", "icmp"}

// Packet is a packet to trace.
type Packet struct {
	Side Side `json:"side"`
	// Peer is the tunnel's far end, for FromTunnel.
	Peer netip.Addr `json:"peer,omitzero"`
	// Crossing is how that node has sent it. It is zero if the node's plaitctl is too old to say.
	Crossing Crossing `json:"crossing,omitzero"`

	Protocol    string         `json:"protocol"`
	Source      netip.AddrPort `json:"source"`
	Destination netip.AddrPort `json:"destination"`
	// Client, if set, is the pod of this node whose egress rules apply to the packet, if the host is what judges it.
	Client netip.Addr `json:"client,omitzero"`
	// Reply makes the packet part of a connection that its destination opened.
	Reply bool `json:"reply,omitempty"`
	// Marks is Translation.Marks, for a reply on the node that has translated its request.
	Marks []uint32 `json:"marks,omitempty"`
}

// Crossing is how a packet goes from one node to another.
type Crossing struct {
	// Via is as in api.Path.
	Via string `json:"via"`
	// SourceMAC and DestinationMAC are set for direct routing.
	SourceMAC      string `json:"sourceMAC,omitempty"`
	DestinationMAC string `json:"destinationMAC,omitempty"`
}

// Outcome is what a switch does with a packet.
type Outcome string

// The outcomes.
const (
	Delivered Outcome = "delivered"
	// Tunnelled is for a packet that goes to another node, by whichever path.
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
	// Crossing is set if it goes to a node.
	Crossing Crossing `json:"path,omitzero"`
	// MTU is set if the switch hands larger packets for this destination to the host.
	MTU int `json:"mtu,omitempty"`
	// Table and Reason say where and why it is dropped.
	Table  string `json:"table,omitempty"`
	Reason string `json:"reason,omitempty"`
	// Translation is set if the packet is for a frontend that this switch serves.
	Translation *Translation `json:"translation,omitempty"`
	// Decisions has the rules of policies that it matches in the switch, in order.
	Decisions []api.Decision `json:"decisions,omitempty"`
	// Notes say which policies allow or deny it.
	Notes []string `json:"notes,omitempty"`
	Steps []Step   `json:"steps"`
}

// Translation is what a switch does with a pod's call to a Service.
type Translation struct {
	// Service is namespace/name, if the agent can be asked for it.
	Service  string         `json:"service,omitempty"`
	Frontend netip.AddrPort `json:"frontend"`
	// Backend is the endpoint that the switch chooses, unless it drops the packet first.
	Backend netip.AddrPort `json:"backend,omitzero"`
	// Refused is true if the Service has no endpoint. Backend is then the port at which the host refuses.
	Refused bool `json:"refused,omitempty"`
	// Remembered is true if session affinity has made the choice.
	Remembered bool `json:"remembered,omitempty"`
	// Marks has the conntrack mark of each translation, in order. A pod's call to itself has two.
	Marks []uint32 `json:"marks,omitempty"`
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
	// Unknown is for a check that could not be made.
	Unknown Result = "unknown"
)

// CheckSubnets is the name of the check for conflicts between nodes, which gives the same result on each of them.
const CheckSubnets = "subnets"

// Check is one finding of the doctor. A check with several failures gives one for each.
type Check struct {
	Node   string `json:"node"`
	Name   string `json:"name"`
	Result Result `json:"result"`
	// Note is set on a check that passes, but has found something that may explain a symptom.
	Note bool `json:"note,omitempty"`
	// Peer is the other node of a pair that fails.
	Peer   string `json:"peer,omitempty"`
	Detail string `json:"detail"`
	Remedy string `json:"remedy,omitempty"`
}
