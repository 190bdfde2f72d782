// Package cluster turns a list of nodes into the subnets that this node routes
// to, resolving their conflicts as every other agent does.
package cluster

import (
	"cmp"
	"fmt"
	"iter"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/pkg/internal/nearest"
)

// Node is what the overlay needs to know about a node.
type Node struct {
	Name string
	// Created orders nodes by age. Of two that conflict, the older one wins.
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

func (n Node) equal(other Node) bool {
	return n.Name == other.Name &&
		n.Created == other.Created &&
		n.Underlay == other.Underlay &&
		n.Tunnel == other.Tunnel &&
		n.MTU == other.MTU &&
		slices.Equal(n.Addresses, other.Addresses) &&
		slices.Equal(n.Subnets, other.Subnets)
}

func byAge(a, b Node) int {
	return cmp.Or(cmp.Compare(a.Created, b.Created), cmp.Compare(a.Name, b.Name))
}

// hostPrefixes yields the node's addresses and its underlay address, each as a prefix of full length.
func (n Node) hostPrefixes(yield func(netip.Prefix) bool) {
	for _, addr := range n.Addresses {
		if !yield(hostPrefix(addr)) {
			return
		}
	}
	if n.Underlay.IsValid() && !slices.Contains(n.Addresses, n.Underlay) {
		yield(hostPrefix(n.Underlay))
	}
}

func hostPrefix(addr netip.Addr) netip.Prefix {
	return netip.PrefixFrom(addr, addr.BitLen())
}

// unknownNodeError says that no node has a name, and suggests some of the known ones.
func unknownNodeError(name string, known iter.Seq[string]) error {
	const suggestions = 3
	closest := nearest.Names(name, slices.Collect(known), suggestions)
	return fmt.Errorf("no node is named %q; the closest names are %s", name, closest)
}
