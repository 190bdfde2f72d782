package api

import (
	"net/netip"
	"slices"
	"strings"
	"time"
)

// PartyKind says what has an address.
type PartyKind string

// The kinds. An address that is none of these has the empty kind.
const (
	// PartyPod has an address in a node's pod subnet.
	PartyPod PartyKind = "pod"
	// PartyNode is a node's own processes, its pods on the host network, and the clients that it masquerades.
	PartyNode PartyKind = "node"
	// PartyService is a Service whose endpoint is not known, or was never chosen.
	PartyService PartyKind = "service"
)

// Party is one end of a connection.
type Party struct {
	Address netip.Addr `json:"address,omitzero"`
	Port    uint16     `json:"port,omitempty"`
	Kind    PartyKind  `json:"kind,omitempty"`
	// Name is namespace/name, or a node's name. It is empty for a pod that cannot be named.
	Name string `json:"name,omitempty"`
	// Node is where a pod runs.
	Node string `json:"node,omitempty"`
}

// Namespace returns that of a pod or a Service, and otherwise "".
func (p Party) Namespace() string {
	if namespace, _, found := strings.Cut(p.Name, "/"); found {
		return namespace
	}
	return ""
}

// Call says who calls whom.
type Call struct {
	// Protocol is TCP, UDP, SCTP, ICMP, ICMPv6 or ARP, or else the number of an IP protocol, or an EtherType such as 0x88cc.
	Protocol    string `json:"protocol,omitempty"`
	Source      Party  `json:"source"`
	Destination Party  `json:"destination"`
	// Service is the namespace/name of the one that the source has called at Frontend. Only the source's node knows it.
	Service  string         `json:"service,omitempty"`
	Frontend netip.AddrPort `json:"frontend,omitzero"`
}

// Filter selects the calls that fit all of its fields. The zero Filter selects all.
type Filter struct {
	// Namespace is that of either party, or of the Service.
	Namespace string `json:"namespace,omitempty"`
	// Pods has names of the form namespace/name, of which either party must have one.
	Pods []string `json:"pods,omitempty"`
	// Port is that of either party, or of the frontend.
	Port uint16 `json:"port,omitempty"`
}

// Selects reports whether a call fits the filter.
func (f Filter) Selects(c Call) bool {
	inNamespace := c.Source.Namespace() == f.Namespace ||
		c.Destination.Namespace() == f.Namespace ||
		strings.HasPrefix(c.Service, f.Namespace+"/")
	isWanted := func(p Party) bool { return p.Kind == PartyPod && slices.Contains(f.Pods, p.Name) }
	hasPort := c.Source.Port == f.Port || c.Destination.Port == f.Port || c.Frontend.Port() == f.Port
	return (f.Namespace == "" || inNamespace) &&
		(len(f.Pods) == 0 || isWanted(c.Source) || isWanted(c.Destination)) &&
		(f.Port == 0 || hasPort)
}

// Verdict is what a node has done with a packet.
type Verdict string

// The verdicts.
const (
	// VerdictAllowed is for a new connection that went to a pod of the node, or to its host.
	VerdictAllowed Verdict = "allowed"
	// VerdictForwarded is for one that went into the tunnel. The destination's node has yet to judge it.
	VerdictForwarded Verdict = "forwarded"
	// VerdictAudited is for a packet that a policy in audit mode has passed, and would have dropped.
	VerdictAudited Verdict = "audited"
	VerdictDropped Verdict = "dropped"
)

// Event is a new connection, or packets that were dropped alike.
type Event struct {
	// Time is that of the last packet, and First that of the first if Count is above 1.
	Time    time.Time `json:"time"`
	First   time.Time `json:"first,omitzero"`
	Count   uint64    `json:"count"`
	Node    string    `json:"node"`
	Verdict Verdict   `json:"verdict"`
	Call
	// Reason is the short name of a drop's cause, and Explanation is that in words.
	Reason      string `json:"reason,omitempty"`
	Explanation string `json:"explanation,omitempty"`
	// Policies names those that isolate the pod, for a policy's drop.
	Policies []string `json:"policies,omitempty"`
	// Decisions has the rules of policies that it has matched on this node, in order.
	Decisions []Decision `json:"decisions,omitempty"`
	// Masqueraded is true if the node has sent it to one of its own pods for another client, as of a node port.
	Masqueraded bool `json:"masqueraded,omitempty"`
}

// Decision is a policy's rule that a packet has matched. Unless its action is Pass, it is the last of its direction.
type Decision struct {
	Direction string `json:"direction"`
	// Tier is "Admin", "NetworkPolicy" or "Baseline".
	Tier string `json:"tier"`
	// Policy is namespace/name in the NetworkPolicy tier. It is empty if the agent cannot name the policy.
	Policy string `json:"policy,omitempty"`
	// Rule counts the policy's rules of that direction from 1.
	Rule     int    `json:"rule,omitempty"`
	RuleName string `json:"ruleName,omitempty"`
	// Action is "Accept", "Deny" or "Pass".
	Action string `json:"action"`
	// Cause is set if the rule denies because the node is unsure, and says of what.
	Cause string `json:"cause,omitempty"`
}

// Gap says that events are missing.
type Gap struct {
	Time time.Time `json:"time"`
	Node string    `json:"node"`
	// LeftOut counts the packets or events, or is 0 if their number is unknown.
	LeftOut uint64 `json:"leftOut"`
	// Sender is set if they all came from one pod or address.
	Sender Party `json:"sender,omitzero"`
	// OnlyDrops is true if none of them was passed.
	OnlyDrops bool   `json:"onlyDrops,omitempty"`
	Cause     string `json:"cause"`
}

// Sighting is one line of a watch. One of its fields is set, or none in a line that only shows that the agent is there.
type Sighting struct {
	Event *Event `json:"event,omitempty"`
	Gap   *Gap   `json:"gap,omitempty"`
	// Live follows the past events. From that time on, the node reports what happens.
	Live time.Time `json:"live,omitzero"`
}

// WatchRequest says what a watch reports.
type WatchRequest struct {
	Filter
	// Dropped leaves out all but the verdicts dropped and audited.
	Dropped bool `json:"dropped,omitempty"`
	// Since has the watch begin with those of that many nanoseconds back.
	Since time.Duration `json:"since,omitempty"`
	// Follow has it go on after them, until its client hangs up.
	Follow bool `json:"follow,omitempty"`
}

// OpenCall is the open connections from one address to one address and port. Its source has no port.
type OpenCall struct {
	Call
	Count int `json:"count"`
	// Unanswered counts those of them in which only the source has sent anything, as far as the datapath tells.
	Unanswered int `json:"unanswered,omitempty"`
}

// Holder is the source of some connections.
type Holder struct {
	Party
	Count int `json:"count"`
}

// Connections is what a node's switch has open.
type Connections struct {
	Node string `json:"node"`
	// Calls and Holders have the largest counts first.
	Calls   []OpenCall `json:"calls"`
	Holders []Holder   `json:"holders"`
	// LeftOut counts the connections for which Calls had no room.
	LeftOut int `json:"leftOut,omitempty"`
	// Entries is how many the node's conntrack table holds, others' too, and Limit is how many it can.
	Entries int `json:"entries"`
	Limit   int `json:"limit"`
}
