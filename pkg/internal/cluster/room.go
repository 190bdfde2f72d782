package cluster

import "go4.org/netipx"

// Room returns the part of the cluster CIDRs in which a new subnet conflicts with none of the nodes, and with no rule.
func (r Rules) Room(nodes []Node) *netipx.IPSet {
	var room netipx.IPSetBuilder
	for _, cidr := range r.ClusterCIDRs {
		room.AddPrefix(cidr)
	}
	for _, reserved := range reservedRanges {
		room.RemovePrefix(reserved.prefix)
	}
	for _, addr := range r.APIServer {
		room.Remove(addr)
	}
	for _, n := range nodes {
		for _, subnet := range n.Subnets {
			room.RemovePrefix(subnet)
		}
		for host := range n.hostPrefixes {
			room.RemovePrefix(host)
		}
	}
	set, _ := room.IPSet() // the error only lists invalid inputs, which are left out
	return set
}
