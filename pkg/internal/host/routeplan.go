package host

import (
	"net/netip"
	"slices"

	"github.com/gaissmai/bart"
)

// planRoutes returns the routes that lead the subnets and the wider ranges into the switch.
// They are merged into as few as cover the same addresses, but never so far that one of
// the foreign routes would win over a subnet that is narrower than it.
//
// It also returns the foreign routes that win whatever Plait does: those within one subnet.
func planRoutes(subnets, wider, foreign []netip.Prefix) (routes, taken []netip.Prefix) {
	routes = merge(slices.Concat(subnets, wider))

	// Only a foreign route within the merged ones can win over them.
	var rivals []netip.Prefix
	for _, prefix := range foreign {
		if covers(routes, prefix) {
			rivals = append(rivals, prefix)
		}
	}
	if len(rivals) == 0 {
		return routes, nil
	}

	var index bart.Lite
	for _, subnet := range subnets {
		index.Insert(subnet)
	}
	for _, rival := range rivals {
		withinOneSubnet := index.LookupPrefix(rival)
		if withinOneSubnet {
			taken = append(taken, rival)
			continue
		}
		// The subnets within the rival get routes of their own, which are narrower than it.
		routes = slices.AppendSeq(routes, index.Subnets(rival))
	}
	slices.SortFunc(routes, netip.Prefix.Compare)
	return slices.Compact(routes), taken
}

// merge returns the fewest prefixes that cover the same addresses, in order. It works in
// place, where an IPSet takes six times the room.
func merge(prefixes []netip.Prefix) []netip.Prefix {
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	merged := prefixes[:0]
	for _, next := range prefixes {
		if len(merged) > 0 && merged[len(merged)-1].Overlaps(next) {
			continue // the wider of two comes first
		}
		next = next.Masked()
		for len(merged) > 0 && next.Bits() > 0 && parentOf(merged[len(merged)-1]) == parentOf(next) {
			merged = merged[:len(merged)-1]
			next = parentOf(next)
		}
		merged = append(merged, next)
	}
	return merged
}

// parentOf returns the prefix that is twice as wide.
func parentOf(prefix netip.Prefix) netip.Prefix {
	parent, _ := prefix.Addr().Prefix(prefix.Bits() - 1)
	return parent
}

// covers reports whether a prefix lies within one of those that merge has returned.
func covers(merged []netip.Prefix, prefix netip.Prefix) bool {
	i, found := slices.BinarySearchFunc(merged, prefix, netip.Prefix.Compare)
	return found || i > 0 && merged[i-1].Contains(prefix.Addr())
}
