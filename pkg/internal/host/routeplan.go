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
	covered := setOf(slices.Concat(subnets, wider))
	routes = covered.Prefixes()

	// Only a foreign route within the merged ones can win over them.
	var rivals []netip.Prefix
	for _, prefix := range foreign {
		if covered.ContainsPrefix(prefix) {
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
