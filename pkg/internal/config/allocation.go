package config

import (
	"fmt"
	"net/netip"
	"slices"
)

// Pool is where a node may take its subnet of one address family.
type Pool struct {
	// Ranges has the cluster CIDRs of that family.
	Ranges []netip.Prefix
	// Length is the prefix length of a new subnet, and Widest the shortest that peers accept.
	Length, Widest int
	// Family is IPv4 or IPv6, as the keys of the settings spell it.
	Family string
}

// Holds reports whether one of the pool's ranges holds the whole of a subnet.
func (p Pool) Holds(subnet netip.Prefix) bool {
	return slices.ContainsFunc(p.Ranges, func(cidr netip.Prefix) bool {
		return cidr.Bits() <= subnet.Bits() && cidr.Contains(subnet.Addr())
	})
}

// Pools returns one for each family that the cluster CIDRs have, IPv4 first.
func (s Settings) Pools() []Pool {
	ipv4 := Pool{Family: "IPv4", Length: s.SubnetLengthIPv4, Widest: s.WidestIPv4}
	ipv6 := Pool{Family: "IPv6", Length: s.SubnetLengthIPv6, Widest: s.WidestIPv6}
	for _, cidr := range s.ClusterCIDRs {
		if cidr.Addr().Is4() {
			ipv4.Ranges = append(ipv4.Ranges, cidr)
		} else {
			ipv6.Ranges = append(ipv6.Ranges, cidr)
		}
	}
	return slices.DeleteFunc([]Pool{ipv4, ipv6}, func(p Pool) bool { return len(p.Ranges) == 0 })
}

// allocationConflicts returns why allocateSubnets could never give a node a working subnet.
func (s Settings) allocationConflicts() []conflict {
	if !s.AllocateSubnets {
		return nil
	}
	if len(s.ClusterCIDRs) == 0 {
		return []conflict{{
			keys:    []string{"allocateSubnets", "clusterCIDR"},
			problem: "allocateSubnets needs clusterCIDR",
			hint:    "set that to the range to take subnets from, such as 10.244.0.0/16",
		}}
	}
	var all []conflict
	for _, pool := range s.Pools() {
		lengthKey := "subnetLength" + pool.Family
		widestKey := "widestSubnet" + pool.Family
		holdsASubnet := func(cidr netip.Prefix) bool { return cidr.Bits() <= pool.Length }
		if !slices.ContainsFunc(pool.Ranges, holdsASubnet) {
			all = append(all, conflict{
				keys: []string{lengthKey, "clusterCIDR", "allocateSubnets"},
				problem: fmt.Sprintf("%s is %d, but clusterCIDR %s is too small for one subnet of that size",
					lengthKey, pool.Length, formatPrefixes(pool.Ranges)),
				hint: "widen clusterCIDR, or raise " + lengthKey,
			})
		}
		if pool.Length < pool.Widest {
			all = append(all, conflict{
				keys: []string{lengthKey, widestKey, "allocateSubnets"},
				problem: fmt.Sprintf("%s is %d, but %s allows no subnet wider than /%d",
					lengthKey, pool.Length, widestKey, pool.Widest),
				hint: fmt.Sprintf("raise %s, or lower %s", lengthKey, widestKey),
			})
		}
	}
	return all
}
