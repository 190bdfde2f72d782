package flows

import (
	"net/netip"
	"slices"

	of "github.com/plait-net/plait/ovs/openflow"
)

// Protocol is an IP protocol with ports.
type Protocol uint8

// The protocols that policies name.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

// Ports is a range of destination ports.
type Ports struct {
	Protocol    Protocol
	First, Last uint16
}

// Rule allows connections between some of this node's pods and their peers.
type Rule struct {
	// ID is not 0, and no other rule has it.
	ID        uint32
	Direction Direction
	Pods      []netip.Addr
	// Blocks and ExceptBlocks are the peers of more than one address. The others are members.
	Blocks       []netip.Prefix
	ExceptBlocks []ExceptBlock
	// Ports is empty to allow every protocol.
	Ports []Ports
}

// Policies is what the NetworkPolicies ask of this node. A rule is a conjunction
// of its pods, its peers and its ports, so it costs the sum of their flows.
type Policies struct {
	// Isolated has, for each direction, the pods that only rules let anything reach or leave.
	Isolated [2][]netip.Addr
	Rules    []Rule
	// Audit counts what would be dropped, and lets it pass.
	Audit bool
	// Audited has the pods for which that holds even without Audit.
	Audited []netip.Addr
	// AllInSwitch has the switch judge what pods send to the host too. Without it, the host must
	// judge that, as it has to where only kube-proxy knows the backends of Services. It is
	// false by default for the programs that were written before Services were in the switch.
	AllInSwitch bool
}

// Audits reports whether a pod's isolation only counts.
func (p Policies) Audits(pod netip.Addr) bool { return p.Audit || slices.Contains(p.Audited, pod) }

// Flows returns all flows of the policies but those of members.
func (p Policies) Flows() []of.Flow {
	all := slices.Concat(p.BypassFlows(), p.RuleFlows(), p.PortFlows(), p.BlockFlows())
	for _, d := range directions {
		for _, addr := range p.Isolated[d] {
			all = append(all, p.IsolationFlow(d, addr))
		}
	}
	return all
}

// OfPolicies reports whether a flow that was read from a switch is one of Policies', its members' or the tiers'.
// It goes by the cookie alone, so it reads the pipelines of other releases too.
func OfPolicies(f of.Flow) bool {
	kind := KindOf(f.Cookie)
	drop, isDrop := DropOf(f.Cookie)
	_, byPolicy := drop.Direction()
	return kind == KindPolicy || kind == KindTier || kind == KindAudit || isDrop && byPolicy
}
