// Package cluster turns a list of nodes into the subnets that this node routes
// to, resolving their conflicts as every other agent does.
package cluster

import (
	"cmp"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strings"

	"k8s.io/utils/ptr"

	"github.com/plait-net/plait/pkg/internal/nearest"
	"github.com/plait-net/plait/pkg/internal/yamlfile"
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
	// Tunnel, MTU and Offer are what its agent announces, if it does. Most nodes have no Offer.
	Tunnel string
	MTU    int
	Offer  *Offer
	// Flannel is nil unless flannel has run on it.
	Flannel *Flannel
}

// Offered returns the zero Offer if there is none.
func (n Node) Offered() Offer { return ptr.Deref(n.Offer, Offer{}) }

// RunsFlannel reports whether flannel has announced itself on the node, and no agent has.
func (n Node) RunsFlannel() bool { return n.Flannel != nil && n.Tunnel == "" }

func (n Node) equal(other Node) bool {
	return n.Name == other.Name &&
		n.Created == other.Created &&
		n.Underlay == other.Underlay &&
		n.Tunnel == other.Tunnel &&
		n.MTU == other.MTU &&
		ptr.Equal(n.Offer, other.Offer) &&
		ptr.Equal(n.Flannel, other.Flannel) &&
		slices.Equal(n.Addresses, other.Addresses) &&
		slices.Equal(n.Subnets, other.Subnets)
}

// ByAge puts the older of two nodes first.
func ByAge(a, b *Node) int {
	if a.Created != b.Created {
		return cmp.Compare(a.Created, b.Created)
	}
	return strings.Compare(a.Name, b.Name)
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
func unknownNodeError(name string, known iter.Seq[string]) yamlfile.Fault {
	const suggestions = 3
	return yamlfile.Fault{
		Problem: fmt.Sprintf("no node is named %q", name),
		Hint:    "the closest names are " + nearest.Names(name, slices.Collect(known), suggestions),
	}
}
