// Package cluster turns a list of nodes into the subnets that this node routes
// to, settling their conflicts as every other agent does.
package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"
)

// Node is what the overlay needs to know about a node.
type Node struct {
	Name string
	// Created orders nodes by age. Of two that conflict, the older one prevails.
	Created int64
	// Underlay is the end of its tunnels.
	Underlay netip.Addr
	// Addresses are those it is known by, the primary one first.
	Addresses []netip.Addr
	// Subnets has its pods' addresses, IPv4 first.
	Subnets []netip.Prefix
	// Tunnel and MTU are what its agent announces, if it does. They are only passed on.
	Tunnel string
	MTU    int
}

func (n Node) equal(o Node) bool {
	return n.Name == o.Name && n.Created == o.Created && n.Underlay == o.Underlay && n.Tunnel == o.Tunnel && n.MTU == o.MTU &&
		slices.Equal(n.Addresses, o.Addresses) && slices.Equal(n.Subnets, o.Subnets)
}

func byAge(a, b Node) int {
	return cmp.Or(cmp.Compare(a.Created, b.Created), cmp.Compare(a.Name, b.Name))
}

// hosts yields the node's addresses and its underlay address as prefixes.
func (n Node) hosts(yield func(netip.Prefix) bool) {
	for _, addr := range n.Addresses {
		if !yield(netip.PrefixFrom(addr, addr.BitLen())) {
			return
		}
	}
	if n.Underlay.IsValid() && !slices.Contains(n.Addresses, n.Underlay) {
		yield(netip.PrefixFrom(n.Underlay, n.Underlay.BitLen()))
	}
}

// Rules limit the subnets that a node may claim, so that none can capture the hosts' routes.
type Rules struct {
	// ClusterCIDRs, if there are any, must hold every subnet.
	ClusterCIDRs []netip.Prefix
	// WidestIPv4 and WidestIPv6 are the shortest prefix lengths allowed.
	WidestIPv4, WidestIPv6 int
	// APIServer has the addresses through which this node reaches the API.
	APIServer []netip.Addr
}

func (r Rules) equal(o Rules) bool {
	return r.WidestIPv4 == o.WidestIPv4 && r.WidestIPv6 == o.WidestIPv6 &&
		slices.Equal(r.ClusterCIDRs, o.ClusterCIDRs) && slices.Equal(r.APIServer, o.APIServer)
}

// ErrNoSubnet is the state of every new Node for a moment.
var ErrNoSubnet = errors.New("it has no pod subnet yet")

// special is the address space that can hold no pods.
var special = []struct {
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
	case len(n.Subnets) > 2 || len(n.Subnets) == 2 && n.Subnets[0].Addr().Is4() == n.Subnets[1].Addr().Is4():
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

func (r Rules) checkSubnet(subnet netip.Prefix, n, self Node) error {
	widest := r.WidestIPv6
	if subnet.Addr().Is4() {
		widest = r.WidestIPv4
	}
	inside := func(cidr netip.Prefix) bool { return cidr.Bits() <= subnet.Bits() && cidr.Contains(subnet.Addr()) }
	switch {
	case subnet.Bits() < widest:
		return fmt.Errorf("is wider than /%d, the widest that the settings allow", widest)
	case subnet.Bits() > subnet.Addr().BitLen()-2:
		return errors.New("has no room for a gateway and a pod")
	case len(r.ClusterCIDRs) > 0 && !slices.ContainsFunc(r.ClusterCIDRs, inside):
		return fmt.Errorf("lies outside the cluster CIDR %v", r.ClusterCIDRs)
	}
	for _, s := range special {
		if s.prefix.Overlaps(subnet) {
			return fmt.Errorf("covers %s addresses", s.name)
		}
	}
	for _, addr := range r.APIServer {
		if subnet.Contains(addr) {
			return fmt.Errorf("covers the API server's address %s", addr)
		}
	}
	for _, owner := range [...]Node{n, self} {
		for host := range owner.hosts {
			if subnet.Overlaps(host) {
				return fmt.Errorf("covers the address %s of node %q", host.Addr(), owner.Name)
			}
		}
	}
	return nil
}

// reach returns why this node cannot tunnel to a peer that others may reach.
func reach(peer, self Node) error {
	if self.Underlay.IsValid() && peer.Underlay.Is4() != self.Underlay.Is4() {
		return fmt.Errorf("its address %s is of another family than this node's, %s", peer.Underlay, self.Underlay)
	}
	for host := range self.hosts {
		if host.Addr() == peer.Underlay {
			return fmt.Errorf("it claims the address %s of node %q", peer.Underlay, self.Name)
		}
	}
	return nil
}
