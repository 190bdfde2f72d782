package flows

import of "github.com/plait-net/plait/ovs/openflow"

// Drop is a reason why the pipeline drops packets.
type Drop uint8

// The reasons. Cookies hold them, so the values are fixed.
const (
	dropUnknownPort Drop = 1 + iota
	dropMisdirected
	dropUnknownPeer
	dropSpoofed
	dropMulticast
	dropUnanswered
	dropUnsupported
	dropInvalid
	dropNoRoute
	dropIngress
	dropEgress
	dropLoopback
	dropNoEndpoint
	dropSourceRange
	dropDeniedReply
	dropRefused
	dropIngressTier
	dropEgressTier
)

var drops = map[Drop]struct{ name, meaning string }{
	dropUnknownPort: {"unknown_port", "it came from a port that is no pod, gateway or tunnel of this node"},
	dropMisdirected: {"misdirected", "it came through the tunnel but is not for this node's subnet"},
	dropUnknownPeer: {"unknown_peer", "it came through the tunnel from a node that does not own its source address"},
	dropSpoofed:     {"spoofed", "the pod sent it under an address or MAC that is not its own"},
	dropMulticast:   {"multicast", "multicast and broadcast are not forwarded"},
	dropUnanswered:  {"unanswered_arp", "it is an ARP packet that needs no answer, or asks for an address that nobody here has"},
	dropUnsupported: {"unsupported", "it is of a protocol or address family that this node does not carry"},
	dropInvalid:     {"invalid", "conntrack finds that it fits no connection"},
	dropNoRoute:     {"no_route", "no pod or peer has its destination address"},
	dropIngress:     {"ingress_policy", "a NetworkPolicy isolates the destination, and no rule allows this"},
	dropEgress:      {"egress_policy", "a NetworkPolicy isolates the source, and no rule allows this"},
	dropLoopback:    {"loopback", "it is for a loopback address, which only the node's own processes may call"},
	dropNoEndpoint:  {"no_local_endpoint", "the Service's traffic policy is Local, and only other nodes have endpoints"},
	dropSourceRange: {"source_range", "its source is not in the Service's loadBalancerSourceRanges"},
	dropDeniedReply: {"denied_reply", "it answers a call to a Service that a policy has denied"},
	dropRefused:     {"no_endpoint", "the Service has no ready endpoint, so the call is refused"},
	dropIngressTier: {"ingress_cluster_policy", "an ingress rule of a ClusterNetworkPolicy denies it"},
	dropEgressTier:  {"egress_cluster_policy", "an egress rule of a ClusterNetworkPolicy denies it"},
}

// DropOf returns the reason that a cookie names, if it names one.
func DropOf(c of.Cookie) (Drop, bool) {
	reason := Drop(c) // the last byte
	_, known := drops[reason]
	return reason, known && c == cookie(KindDrop, uint64(reason))
}

func (d Drop) term() of.Term { return regReason.Is(uint64(d)) }

// instructions drop a packet: nothing leaves the Copy table but for the agent.
func (d Drop) instructions() of.Instructions { return of.Do(of.Set(d.term())).Goto(tableCopy) }

// Direction returns that of the drop of a policy of either kind, and false for any other.
func (d Drop) Direction() (Direction, bool) {
	if d == dropEgress || d == dropEgressTier {
		return Egress, true
	}
	return Ingress, d == dropIngress || d == dropIngressTier
}

// String returns the reason's short name.
func (d Drop) String() string { return drops[d].name }

// Meaning says why such a packet is dropped.
func (d Drop) Meaning() string { return drops[d].meaning }

// AuditOf returns the reason for which a flow with that cookie would drop, if policies were enforced.
func AuditOf(c of.Cookie) (Drop, bool) {
	d, known := DropOf(cookie(KindDrop, uint64(c)))
	return d, known && KindOf(c) == KindAudit
}
