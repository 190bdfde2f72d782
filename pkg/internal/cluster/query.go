package cluster

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
)

// Self returns this node as of the last Settle, or why it cannot serve pods.
func (v *View) Self() (Node, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if len(v.members) == 0 {
		return Node{}, fmt.Errorf("no node is named %q: the cluster has none", v.self)
	}
	self := v.members[v.self]
	if self == nil {
		return Node{}, unknownNodeError(v.self, maps.Keys(v.members))
	}
	if self.Problem != nil {
		return self.Node, fmt.Errorf("node %q cannot serve pods: %w", v.self, self.Problem)
	}
	return self.Node, nil
}

// Routed returns the subnets that lead to peers as of the last Settle, and its version.
func (v *View) Routed() (subnets []netip.Prefix, version int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	subnets = make([]netip.Prefix, 0, len(v.members))
	for _, m := range v.members {
		if m.Problem == nil && m.Name != v.self {
			subnets = append(subnets, m.Subnets...)
		}
	}
	return subnets, v.version
}

// Peers returns the nodes that Routed has the subnets of, in no order. They must not be changed.
func (v *View) Peers() []*Node {
	peers, _ := v.PeersAt()
	return peers
}

// PeersAt is Peers, with the version of the last Settle.
func (v *View) PeersAt() (peers []*Node, version int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	peers = make([]*Node, 0, len(v.members))
	for _, m := range v.members {
		if v.isRouted(m) {
			peers = append(peers, &m.Node)
		}
	}
	return peers, v.version
}

// Addresses returns the addresses of all nodes as of the last Settle, in order.
func (v *View) Addresses() []netip.Addr {
	var addrs []netip.Addr
	v.mu.Lock()
	for _, m := range v.members {
		for host := range m.hostPrefixes {
			addrs = append(addrs, host.Addr())
		}
	}
	v.mu.Unlock()
	slices.SortFunc(addrs, netip.Addr.Compare)
	return addrs
}

// HasNodeIn reports whether a prefix holds the address of a node, as of the last Settle.
func (v *View) HasNodeIn(prefix netip.Prefix) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.addresses != nil && v.addresses.OverlapsPrefix(prefix)
}

// InSubnet reports whether an address lies in a subnet that a node owns, as of the last Settle.
func (v *View) InSubnet(addr netip.Addr) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.subnets != nil && v.subnets.Contains(addr)
}

// Locate returns the name of the node that has an address or owns its subnet, or "", as of the last Settle.
// subnet is that subnet in the second case.
func (v *View) Locate(addr netip.Addr) (node string, subnet netip.Prefix) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.subnets == nil {
		return "", netip.Prefix{}
	}
	if subnet, m, found := v.subnets.LookupPrefixLPM(netip.PrefixFrom(addr, addr.BitLen())); found {
		return m.Name, subnet
	}
	if m, found := v.addresses.Lookup(addr); found {
		return m.Name, netip.Prefix{}
	}
	return "", netip.Prefix{}
}

// Members returns all nodes as of the last Settle, by name.
func (v *View) Members() []Member {
	v.mu.Lock()
	members := make([]Member, 0, len(v.members))
	for _, m := range v.members {
		members = append(members, *m)
	}
	v.mu.Unlock()
	slices.SortFunc(members, func(a, b Member) int { return cmp.Compare(a.Name, b.Name) })
	return members
}

// InOverlay counts the nodes that are not left out.
func (v *View) InOverlay() int {
	v.mu.Lock()
	defer v.mu.Unlock()
	count := 0
	for _, m := range v.members {
		if m.Problem == nil {
			count++
		}
	}
	return count
}

// Refused counts the nodes that have a subnet, and are left out all the same.
func (v *View) Refused() int {
	v.mu.Lock()
	defer v.mu.Unlock()
	count := 0
	for _, m := range v.members {
		if m.Problem != nil && len(m.Subnets) > 0 {
			count++
		}
	}
	return count
}
