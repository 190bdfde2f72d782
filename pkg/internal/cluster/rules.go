package cluster

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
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

// check returns what is wrong with a node whatever its peers claim.
func (r Rules) check(n, self Node) error {
	switch {
	case len(n.Subnets) == 0:
		return ErrNoSubnet
	case repeatsFamily(n.Subnets):
		return fmt.Errorf("it has more than one subnet of an address family: %v", n.Subnets)
	case !n.Underlay.IsValid():
		return errors.New("it has no address")
	case !n.Underlay.IsGlobalUnicast():
		return fmt.Errorf("its address %s cannot be the end of a tunnel", n.Underlay)
	}
	for _, subnet := range n.Subnets {
		if err := r.checkSubnet(subnet, n, self); err != nil {
			return fmt.Errorf("its subnet %s %w", subnet, err)
		}
	}
	return nil
}

func repeatsFamily(subnets []netip.Prefix) bool {
	if len(subnets) == 2 {
		return subnets[0].Addr().Is4() == subnets[1].Addr().Is4()
	}
	return len(subnets) > 2
}

// checkSubnet returns an error that continues a sentence about one of n's subnets.
func (r Rules) checkSubnet(subnet netip.Prefix, n, self Node) error {
	if err := r.checkSize(subnet); err != nil {
		return err
	}
	if !r.withinClusterCIDRs(subnet) {
		return fmt.Errorf("lies outside the cluster CIDR %v", r.ClusterCIDRs)
	}
	for _, reserved := range reservedRanges {
		if reserved.prefix.Overlaps(subnet) {
			return fmt.Errorf("covers %s addresses", reserved.name)
		}
	}
	for _, addr := range r.APIServer {
		if subnet.Contains(addr) {
			return fmt.Errorf("covers the API server's address %s", addr)
		}
	}
	if err := checkAvoidsNode(subnet, n); err != nil {
		return err
	}
	return checkAvoidsNode(subnet, self)
}

func (r Rules) checkSize(subnet netip.Prefix) error {
	widest := r.WidestIPv6
	if subnet.Addr().Is4() {
		widest = r.WidestIPv4
	}
	if subnet.Bits() < widest {
		return fmt.Errorf("is wider than /%d, the widest that the settings allow", widest)
	}
	const minHostBits = 2
	hostBits := subnet.Addr().BitLen() - subnet.Bits()
	if hostBits < minHostBits {
		return errors.New("has no room for a gateway and a pod")
	}
	return nil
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

func checkAvoidsNode(subnet netip.Prefix, n Node) error {
	for host := range n.hostPrefixes {
		if subnet.Overlaps(host) {
			return fmt.Errorf("covers the address %s of node %q", host.Addr(), n.Name)
		}
	}
	return nil
}

// checkReachable returns why this node cannot tunnel to a peer, though other nodes may be able to.
func checkReachable(peer, self Node) error {
	if self.Underlay.IsValid() && peer.Underlay.Is4() != self.Underlay.Is4() {
		return fmt.Errorf("its address %s is of another family than this node's, %s", peer.Underlay, self.Underlay)
	}
	for host := range self.hostPrefixes {
		if host.Addr() == peer.Underlay {
			return fmt.Errorf("it claims the address %s of node %q", peer.Underlay, self.Name)
		}
	}
	return nil
}
