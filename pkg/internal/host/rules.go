package host

import (
	"net/netip"

	"github.com/google/nftables"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// Rules is the input from which the node's nftables table is built.
type Rules struct {
	Underlay netip.Addr
	Subnets  []netip.Prefix
	// Peers has the subnets of the other nodes.
	Peers []netip.Prefix
	// Port is the tunnel's UDP port, or 0 for GRE.
	Port int
	// Uplink is true if a userspace bridge listens on the underlay's link, beside the host.
	Uplink bool
	// Masquerade, RandomPorts and Exempt are the masquerade settings.
	Masquerade  bool
	RandomPorts bool
	Exempt      []netip.Prefix
	// Nodes has the addresses of all nodes, if NeedsNodes.
	Nodes []netip.Addr
	// Isolated has the pods that a policy isolates for ingress.
	Isolated []netip.Addr
}

// NeedsNodes reports whether the rules must distinguish nodes from other destinations.
func (r Rules) NeedsNodes() bool { return !r.Masquerade || len(r.Exempt) > 0 }

// ForgedSource is the reason for dropping packets from outside the cluster that claim the address of a pod or of this node.
const ForgedSource = "forged_source"

var (
	fromGateway = nft.InLink(nft.Is, api.Gateway)
	fromOthers  = nft.InLink(nft.IsNot, api.Gateway)
	toGateway   = nft.OutLink(nft.Is, api.Gateway)
	toOthers    = nft.OutLink(nft.IsNot, api.Gateway)
)

// The priorities of Plait's chains that do not run at one of nftables' standard ones.
var (
	// forwardPriority is ahead of other programs' filters.
	forwardPriority = *nftables.ChainPriorityFilter - 10
	// natPriority is after other programs' source NAT, such as kube-proxy's.
	natPriority = *nftables.ChainPriorityNATSource + 10
	// leavingPriority is after all source NAT.
	leavingPriority = *nftables.ChainPriorityNATSource + 20
)

func filterHook(hook *nftables.ChainHook, priority nftables.ChainPriority) nft.Hook {
	return nft.Hook{Type: nftables.ChainTypeFilter, Number: *hook, Priority: priority}
}

// markAsHost is the statement that lets a packet past every ingress policy.
func markAsHost(family nft.Family) nft.Expr { return nft.SetTTL(family, flows.HostTTL) }

func (r Rules) table() *nft.Table {
	t := &nft.Table{}
	for _, cause := range firewallCauses {
		t.Counters = append(t.Counters, cause.Reason)
		t.LogChains = append(t.LogChains, cause.LogChain)
	}
	r.addPrerouting(t)
	r.addOutput(t)
	r.addOrigin(t)
	forward := r.addForward(t)
	r.addPostrouting(t, forward)
	r.addLeaving(t)
	return t
}

// tunnel matches the outer packets of the tunnel.
func (r Rules) tunnel() nft.Expr {
	if r.Port == 0 {
		return nft.Protocol(unix.IPPROTO_GRE)
	}
	return nft.All(nft.Protocol(unix.IPPROTO_UDP), nft.DestinationPorts(uint16(r.Port), uint16(r.Port)))
}

// addPrerouting adds the chain that sees packets before conntrack and any translation do.
func (r Rules) addPrerouting(t *nft.Table) {
	chain := t.AddChain("prerouting", filterHook(nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw))
	// Plait's other links have a dash after the prefix.
	fromPodLink := nft.All(nft.InLink(nft.Is, api.DevicePrefix+"*"), nft.InLink(nft.IsNot, api.DevicePrefix+"-*"))
	tunnelToUs := nft.All(nft.Destination.Address(r.Underlay), r.tunnel())

	chain.Add("pods reach the host through the switch only", fromPodLink, nft.Drop())
	chain.Add("pods send no tunnel packets to this node", fromGateway, tunnelToUs, forgedTunnel.Apply())
	if r.Uplink {
		chain.Add("the host has its own copy of these", nft.InLink(nft.Is, api.Uplink), nft.Drop())
		chain.Add("the switch has its own copy of these", tunnelToUs, nft.Drop())
	}
	// A set decides this, and not the routes: those depend on rp_filter, policy rules and other programs.
	fromOutside := nft.All(fromOthers, nft.InLink(nft.IsNot, "lo"))
	for _, subnet := range r.Subnets {
		podSubnets := append([]netip.Prefix{subnet}, r.Peers...)
		pods := t.AddSet(nft.Ranges("pods", nft.FamilyOf(subnet.Addr()), podSubnets))
		chain.Add("pod addresses come from the switch only", fromOutside, nft.Source.Set(nft.Is, pods), forgedSource.Apply())
	}
	chain.Add("outer packets need no state", tunnelToUs, nft.NoTrack())
}

// addOutput adds the chain for what this node's own processes send.
func (r Rules) addOutput(t *nft.Table) {
	chain := t.AddChain("output", filterHook(nftables.ChainHookOutput, *nftables.ChainPriorityRaw))
	redirect4 := nft.All(nft.Protocol(unix.IPPROTO_ICMP), nft.ICMPType(uint8(ipv4.ICMPTypeRedirect)))
	redirect6 := nft.All(nft.Protocol(unix.IPPROTO_ICMPV6), nft.ICMPType(uint8(ipv6.ICMPTypeRedirect)))
	chain.Add("outer packets need no state", nft.Source.Address(r.Underlay), r.tunnel(), nft.NoTrack())
	chain.Add("pods have one way out", toGateway, redirect4, nft.Drop())
	chain.Add("pods have one way out", toGateway, redirect6, nft.Drop())
}

// addOrigin adds the chain that marks what this node's own processes send to its pods.
func (r Rules) addOrigin(t *nft.Table) {
	chain := t.AddChain("origin", filterHook(nftables.ChainHookOutput, *nftables.ChainPriorityFilter))
	for _, subnet := range r.Subnets {
		// The outgoing link is stale after a Service's translation, so this goes by the destination.
		// It checks the source because IPVS forwards through this hook too.
		chain.Add("no policy keeps this node's processes from its pods",
			nft.Destination.Prefix(nft.Is, subnet), nft.LocalSource(), markAsHost(nft.FamilyOf(subnet.Addr())))
	}
}

// addForward adds the chain that sees where a packet really goes, after a Service's translation.
func (r Rules) addForward(t *nft.Table) *nft.Chain {
	chain := t.AddChain("forward", filterHook(nftables.ChainHookForward, forwardPriority))
	const why = "masqueraded, these would pass for this node's tunnel packets"
	chain.Add(why, fromGateway, toOthers, r.tunnel(), forgedTunnel.Apply())
	chain.Add(why, toOthers, r.tunnel(), nft.DestinationTranslated(), forgedTunnel.Apply())
	// The kernel refuses these itself, but only in IPv4, and not with accept_local.
	chain.Add("this node's addresses do not come from outside", fromOthers, toGateway, nft.LocalSource(), forgedSource.Apply())
	for _, subnet := range r.Subnets {
		family := nft.FamilyOf(subnet.Addr())
		selves := t.AddSet(nft.SelfPairs("selves", family, r.Isolated))
		chain.Add("a pod reaches itself, also if the host has translated the call",
			fromGateway, nft.PairIn(selves), markAsHost(family))
	}
	return chain
}

// addLeaving adds the chain that sees packets after every translation.
func (r Rules) addLeaving(t *nft.Table) {
	chain := t.AddChain("leaving", filterHook(nftables.ChainHookPostrouting, leavingPriority))
	chain.Add("another program's masquerade would make these this node's tunnel packets",
		toOthers, r.tunnel(), nft.SourceTranslated(), forgedTunnel.Apply())
}
