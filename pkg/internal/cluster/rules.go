package cluster

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/pkg/internal/config"
)

// Rules limit the subnets that a node may claim, so that none can capture the hosts' routes.
type Rules struct {
	// ClusterCIDRs, if there are any, must hold every subnet.
	ClusterCIDRs []netip.Prefix
	// WidestIPv4 and WidestIPv6 are the shortest prefix lengths allowed.
	WidestIPv4 int
	WidestIPv6 int
	// APIServer has the addresses through which this node reaches the API.
	APIServer []netip.Addr
}

// RulesOf returns the rules that some settings make.
func RulesOf(settings config.Settings, apiServer []netip.Addr) Rules {
	return Rules{
		ClusterCIDRs: settings.ClusterCIDRs,
		WidestIPv4:   settings.WidestIPv4,
		WidestIPv6:   settings.WidestIPv6,
		APIServer:    apiServer,
	}
}

func (r Rules) equal(other Rules) bool {
	return r.WidestIPv4 == other.WidestIPv4 &&
		r.WidestIPv6 == other.WidestIPv6 &&
		slices.Equal(r.ClusterCIDRs, other.ClusterCIDRs) &&
		slices.Equal(r.APIServer, other.APIServer)
}

// ErrNoSubnet is the state of every new Node for a moment.
var ErrNoSubnet = errors.New("it has no pod subnet yet")

// reservedRanges is the address space that can hold no pods.
var reservedRanges = []struct {
	prefix netip.Prefix
	name   string
}{
	{netip.MustParsePrefix("0.0.0.0/8"), "unspecified"},
	{netip.MustParsePrefix("127.0.0.0/8"), "loopback"},
	{netip.MustParsePrefix("169.254.0.0/16"), "link-local"},
	{netip.MustParsePrefix("224.0.0.0/4"), "multicast"},
	{netip.MustParsePrefix("255.255.255.255/32"), "broadcast"},
	{netip.MustParsePrefix("::/64"), "loopback or IPv4-mapped"},
	{netip.MustParsePrefix("fe80::/10"), "link-local"},
	{netip.MustParsePrefix("ff00::/8"), "multicast"},
}

// flaw is a reason to leave a node out of the overlay.
type flaw struct {
	err error
	// key is the field of a nodes file that it is about. subnet is valid if it is about one of the subnets.
	key    string
	subnet netip.Prefix
	// hint says how to put a nodes file right.
	hint string
}

func addressFlaw(err error, hint string) flaw {
	return flaw{err: err, key: keyAddress, hint: hint}
}

// subnetFlaw takes a problem that continues a sentence about the subnet.
func subnetFlaw(subnet netip.Prefix, problem, hint string) flaw {
	return flaw{err: fmt.Errorf("its subnet %s %s", subnet, problem), key: keySubnets, subnet: subnet, hint: hint}
}

// firstError returns nil if there is no flaw.
func firstError(flaws []flaw) error {
	if len(flaws) == 0 {
		return nil
	}
	return flaws[0].err
}

const (
	hintOwnAddress  = "give it the address at which the other nodes reach it, such as address: 192.0.2.10"
	hintAvoidsNodes = "keep the pods' subnets apart from the nodes' own network"
)

// flaws returns what is wrong with a node whatever its peers claim.
func (r Rules) flaws(n, self Node) []flaw {
	var flaws []flaw
	switch {
	case len(n.Subnets) == 0:
		flaws = append(flaws, flaw{err: ErrNoSubnet, key: keySubnets, hint: "give it one, such as subnets: [10.244.1.0/24]"})
	case repeatsFamily(n.Subnets):
		err := fmt.Errorf("it has more than one subnet of an address family: %v", n.Subnets)
		flaws = append(flaws, flaw{err: err, key: keySubnets, hint: "keep one for IPv4, one for IPv6, or one of each"})
	}
	switch {
	case !n.Underlay.IsValid():
		flaws = append(flaws, addressFlaw(errors.New("it has no address"), hintOwnAddress))
	case !n.Underlay.IsGlobalUnicast():
		flaws = append(flaws, addressFlaw(fmt.Errorf("its address %s cannot be the end of a tunnel", n.Underlay), hintOwnAddress))
	}
	for _, subnet := range n.Subnets {
		flaws = append(flaws, r.subnetFlaws(subnet, n, self)...)
	}
	return flaws
}

func repeatsFamily(subnets []netip.Prefix) bool {
	if len(subnets) == 2 {
		return subnets[0].Addr().Is4() == subnets[1].Addr().Is4()
	}
	return len(subnets) > 2
}

// subnetFlaws returns what is wrong with one of n's subnets.
func (r Rules) subnetFlaws(subnet netip.Prefix, n, self Node) []flaw {
	var flaws []flaw
	add := func(problem, hint string) { flaws = append(flaws, subnetFlaw(subnet, problem, hint)) }

	widest, setting := r.widest(subnet)
	if subnet.Bits() < widest {
		add(fmt.Sprintf("is wider than /%d, the widest that the settings allow", widest), "narrow it, or lower "+setting)
	}
	const minHostBits = 2
	if narrowest := subnet.Addr().BitLen() - minHostBits; subnet.Bits() > narrowest {
		add("has no room for a gateway and a pod", fmt.Sprintf("make it a /%d or wider", narrowest))
	}
	if !r.withinClusterCIDRs(subnet) {
		add(fmt.Sprintf("lies outside the cluster CIDR %v", r.ClusterCIDRs), "take one from within, or add to clusterCIDR")
	}
	for _, reserved := range reservedRanges {
		if reserved.prefix.Overlaps(subnet) {
			add(fmt.Sprintf("covers %s addresses", reserved.name), "take one from a private range, such as 10.244.0.0/16")
		}
	}
	for _, addr := range r.APIServer {
		if subnet.Contains(addr) {
			add(fmt.Sprintf("covers the API server's address %s", addr), hintAvoidsNodes)
		}
	}
	for _, node := range []Node{n, self} {
		for host := range node.hostPrefixes {
			if subnet.Overlaps(host) {
				add(fmt.Sprintf("covers the address %s of node %q", host.Addr(), node.Name), hintAvoidsNodes)
			}
		}
	}
	return flaws
}

// widest returns the shortest prefix length for a subnet's family, and the key of that setting.
func (r Rules) widest(subnet netip.Prefix) (bits int, setting string) {
	if subnet.Addr().Is4() {
		return r.WidestIPv4, "widestSubnetIPv4"
	}
	return r.WidestIPv6, "widestSubnetIPv6"
}

// withinClusterCIDRs is true of every subnet if there are no cluster CIDRs.
func (r Rules) withinClusterCIDRs(subnet netip.Prefix) bool {
	for _, cidr := range r.ClusterCIDRs {
		if cidr.Bits() <= subnet.Bits() && cidr.Contains(subnet.Addr()) {
			return true
		}
	}
	return len(r.ClusterCIDRs) == 0
}

// unreachable returns why one node cannot tunnel to a peer, though other nodes may be able to.
func unreachable(peer, from Node) []flaw {
	if from.Underlay.IsValid() && peer.Underlay.Is4() != from.Underlay.Is4() {
		err := fmt.Errorf("its address %s is of another family than %s of node %q", peer.Underlay, from.Underlay, from.Name)
		return []flaw{addressFlaw(err, "give all nodes an IPv4 address, or all an IPv6 one")}
	}
	for host := range from.hostPrefixes {
		if host.Addr() == peer.Underlay {
			err := fmt.Errorf("it claims the address %s of node %q", peer.Underlay, from.Name)
			return []flaw{addressFlaw(err, "give each node its own address")}
		}
	}
	return nil
}
