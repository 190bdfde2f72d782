package host

import (
	"net/netip"

	"github.com/google/nftables"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/hello"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// Rules is the input from which the node's nftables table is built.
type Rules struct {
	Underlay netip.Addr
	Subnets  []netip.Prefix
	// Peers has the subnets of the other nodes.
	Peers []netip.Prefix
	// Ports has the UDP port of each open tunnel, with 0 for GRE.
	Ports []uint16
	// OtherEnds has the addresses beside Underlay at which flannel's nodes reach this one.
	OtherEnds []netip.Addr
	// Wired is true while the node has a Wire, and Encrypts while one of those leads to WireGuard.
	Wired, Encrypts bool
	// Limited is true while the switch hands the host packets that are too big.
	Limited bool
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

// ExemptCall is the reason for dropping an unmasqueraded call to an address of this node that other nodes do not know.
// The answer would go through the overlay, which admits no such source.
const ExemptCall = "exempt_call"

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
	sets := r.addSets(t)
	r.addPrerouting(t, sets)
	r.addOutput(t)
	r.addOrigin(t)
	forward := r.addForward(t)
	r.addPostrouting(t, forward, sets)
	r.addLeaving(t, sets)
	return t
}

// addressSets has the sets of one family that more than one chain uses.
type addressSets struct {
	// subnet is this node's.
	subnet netip.Prefix
	pods   nft.Set
	// nodes is there if NeedsNodes.
	nodes nft.Set
}

func (r Rules) addSets(t *nft.Table) (all []addressSets) {
	for _, subnet := range r.Subnets {
		family := nft.FamilyOf(subnet.Addr())
		sets := addressSets{subnet: subnet}
		sets.pods = t.AddSet(nft.Ranges("pods", family, append([]netip.Prefix{subnet}, r.Peers...)))
		if r.NeedsNodes() {
			sets.nodes = t.AddSet(nft.Ranges("nodes", family, hostPrefixes(r.Nodes)))
		}
		all = append(all, sets)
	}
	return all
}

// tunnels returns a match for the outer packets of each tunnel.
func (r Rules) tunnels() (matches []nft.Expr) {
	for _, port := range r.Ports {
		if port == 0 {
			matches = append(matches, nft.Protocol(unix.IPPROTO_GRE))
		} else {
			matches = append(matches, nft.All(nft.Protocol(unix.IPPROTO_UDP), nft.DestinationPorts(port, port)))
		}
	}
	return matches
}

// ownTunnels returns a match for each kind of outer packet that has this node at one end.
func (r Rules) ownTunnels(end nft.End) (matches []nft.Expr) {
	for _, addr := range append([]netip.Addr{r.Underlay}, r.OtherEnds...) {
		for _, tunnel := range r.tunnels() {
			matches = append(matches, nft.All(end.Address(addr), tunnel))
		}
	}
	return matches
}

// addPrerouting adds the chain that sees packets before conntrack and any translation do.
func (r Rules) addPrerouting(t *nft.Table, families []addressSets) {
	chain := t.AddChain("prerouting", filterHook(nftables.ChainHookPrerouting, *nftables.ChainPriorityRaw))
	// Plait's other links have a dash after the prefix.
	fromPodLink := nft.All(nft.InLink(nft.Is, api.DevicePrefix+"*"), nft.InLink(nft.IsNot, api.DevicePrefix+"-*"))
	tunnelsToUs := r.ownTunnels(nft.Destination)

	chain.Add("pods reach the host through the switch only", fromPodLink, nft.Drop())
	for _, tunnel := range tunnelsToUs {
		chain.Add("pods send no tunnel packets to this node", fromGateway, tunnel, forgedTunnel.Apply())
	}
	if r.Uplink {
		chain.Add("the host has its own copy of these", nft.InLink(nft.Is, api.Uplink), nft.Drop())
		for _, tunnel := range tunnelsToUs {
			chain.Add("the switch has its own copy of these", tunnel, nft.Drop())
		}
	}
	if r.Encrypts {
		chain.Add("decrypted packets go to the switch only", nft.InLink(nft.Is, api.WireGuard), nft.Drop())
	}
	for _, sets := range families {
		r.guardPodSources(chain, sets)
	}
	for _, tunnel := range tunnelsToUs {
		chain.Add("outer packets need no state", tunnel, nft.NoTrack())
	}
}

// guardPodSources goes by a set, and not by the routes: those depend on rp_filter, policy rules and other programs.
func (r Rules) guardPodSources(chain *nft.Chain, sets addressSets) {
	if r.Wired {
		toAgent := nft.Destination.Address(hello.Address(sets.subnet))
		chain.Add("the agent has its own copy of these", toAgent, nft.Protocol(hello.Protocol), nft.Drop())
	}
	forged := nft.All(fromOthers, nft.InLink(nft.IsNot, "lo"), nft.Source.Set(nft.Is, sets.pods))
	if r.NeedsNodes() {
		unlisted := nft.All(nft.Destination.Set(nft.IsNot, sets.nodes), nft.Destination.Set(nft.IsNot, sets.pods))
		chain.Add("the answer would not be admitted", forged, unlisted, nft.LocalDestination(), exemptCall.Apply())
	}
	chain.Add("pod addresses come from the switch only", forged, forgedSource.Apply())
}

// addOutput adds the chain for what this node's own processes send.
func (r Rules) addOutput(t *nft.Table) {
	chain := t.AddChain("output", filterHook(nftables.ChainHookOutput, *nftables.ChainPriorityRaw))
	redirect4 := nft.All(nft.Protocol(unix.IPPROTO_ICMP), nft.ICMPType(uint8(ipv4.ICMPTypeRedirect)))
	redirect6 := nft.All(nft.Protocol(unix.IPPROTO_ICMPV6), nft.ICMPType(uint8(ipv6.ICMPTypeRedirect)))
	for _, tunnel := range r.ownTunnels(nft.Source) {
		chain.Add("outer packets need no state", tunnel, nft.NoTrack())
	}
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
	for _, tunnel := range r.tunnels() {
		chain.Add(why, fromGateway, toOthers, tunnel, forgedTunnel.Apply())
		chain.Add(why, toOthers, tunnel, nft.DestinationTranslated(), forgedTunnel.Apply())
	}
	if r.Limited {
		// They get here only while a route lacks its MTU. The switch would take them for a new connection.
		tooBig := nft.All(fromGateway, nft.SourceMAC(flows.TooBigMAC()), nft.Protocol(unix.IPPROTO_TCP))
		chain.Add("segments that are too big do not go round again", tooBig, toGateway, nft.Drop())
	}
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
func (r Rules) addLeaving(t *nft.Table, families []addressSets) {
	chain := t.AddChain("leaving", filterHook(nftables.ChainHookPostrouting, leavingPriority))
	for _, tunnel := range r.tunnels() {
		chain.Add("another program's masquerade would make these this node's tunnel packets",
			toOthers, tunnel, nft.SourceTranslated(), forgedTunnel.Apply())
	}
	if !r.Encrypts {
		return
	}
	for _, sets := range families {
		toPods := nft.All(nft.OutLink(nft.IsNot, "lo"), nft.Destination.Set(nft.Is, sets.pods))
		chain.Add("pods are reached through the switch only", toOthers, toPods, unencrypted.Apply())
	}
}
