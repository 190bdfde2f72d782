package host

import (
	"math"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// addPostrouting adds the chain that translates source addresses. To the
// forward chain it adds drops for the packets that would escape that.
func (r Rules) addPostrouting(t *nft.Table, forward *nft.Chain, families []addressSets) {
	postrouting := t.AddChain("postrouting", nft.Hook{
		Type:     nftables.ChainTypeNAT,
		Number:   *nftables.ChainHookPostrouting,
		Priority: natPriority,
	})
	for _, sets := range families {
		translateIntoOverlay(postrouting, sets.subnet)
		for _, traffic := range r.masqueradedTraffic(t, sets) {
			forward.Add("conntrack would not masquerade these", traffic.match, nft.Invalid(), unmasqueraded.Apply())
			r.addMasquerade(postrouting, traffic)
		}
	}
}

// translateIntoOverlay gives what the host sends to other nodes' pods a source in this node's
// subnet, since peers accept no other. Only the node's own packets get the gateway's address.
func translateIntoOverlay(postrouting *nft.Chain, subnet netip.Prefix) {
	toPeers := nft.All(toGateway, nft.Source.Prefix(nft.IsNot, subnet), nft.Destination.Prefix(nft.IsNot, subnet))
	postrouting.Add("peers know this node by its gateway", toPeers, nft.LocalSource(), nft.SourceNAT(flows.Gateway(subnet)))
	postrouting.Add("a client that is routed through this node is not the node", toPeers, nft.SourceNAT(subnet.Addr()))
}

// traffic is a match, with the comment for its rules.
type traffic struct {
	comment string
	match   nft.Expr
}

// masqueradedTraffic returns the traffic of a subnet that leaves from the node's address, and
// adds the set of exempt addresses. It must agree with Rules.masquerades.
func (r Rules) masqueradedTraffic(t *nft.Table, sets addressSets) []traffic {
	leaving := nft.All(toOthers, nft.Source.Prefix(nft.Is, sets.subnet))
	if !r.NeedsNodes() {
		return []traffic{{comment: "leaving the cluster", match: leaving}}
	}
	toNodes := traffic{
		comment: "a node would answer through the tunnel, from an address that is not admitted",
		match:   nft.All(leaving, nft.Destination.Set(nft.Is, sets.nodes)),
	}
	if !r.Masquerade {
		return []traffic{toNodes}
	}
	exempt := t.AddSet(nft.Ranges("exempt", nft.FamilyOf(sets.subnet.Addr()), r.Exempt))
	toOutside := traffic{
		comment: "leaving the cluster",
		match:   nft.All(leaving, nft.Destination.Set(nft.IsNot, exempt)),
	}
	return []traffic{toNodes, toOutside}
}

func (r Rules) addMasquerade(postrouting *nft.Chain, traffic traffic) {
	if slices.Max(r.Ports) != 0 {
		first, last := r.udpSourcePorts()
		postrouting.Add(traffic.comment, traffic.match, nft.Protocol(unix.IPPROTO_UDP),
			nft.MasqueradeToPorts(first, last, r.RandomPorts))
	}
	postrouting.Add(traffic.comment, traffic.match, nft.Masquerade(r.RandomPorts))
}

// udpSourcePorts returns the ports that masqueraded UDP may use. A reply to a tunnel's
// port would be taken for a tunnel packet, so they are the longest run without one.
func (r Rules) udpSourcePorts() (first, last uint16) {
	const firstUnprivilegedPort = 1024
	bounds := []int{0, math.MaxUint16 + 1}
	for _, port := range r.Ports {
		bounds = append(bounds, int(port))
	}
	slices.Sort(bounds)
	below, above := 0, 0
	for i := range len(bounds) - 1 {
		if bounds[i+1]-bounds[i] >= above-below {
			below, above = bounds[i], bounds[i+1]
		}
	}
	return uint16(max(below+1, firstUnprivilegedPort)), uint16(above - 1)
}

func hostPrefixes(addrs []netip.Addr) []netip.Prefix {
	prefixes := make([]netip.Prefix, len(addrs))
	for i, addr := range addrs {
		prefixes[i] = hostPrefix(addr)
	}
	return prefixes
}
