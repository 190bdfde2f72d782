package flows

import of "github.com/plait-net/plait/ovs/openflow"

// The address fields, as OVS's database names them.
const (
	prefixIPv4Src = "ip_src"
	prefixIPv4Dst = "ip_dst"
	prefixIPv6Src = "ipv6_src"
	prefixIPv6Dst = "ipv6_dst"
)

// Prefixes returns, for each table that matches addresses, the fields that OVS
// should look up by prefix. Without that, one flow for a single address makes the
// datapath cache a flow for every other address that it sees.
//
// OVS before 3.5 takes only three fields, and after a rollback could not open a database with
// four. Each list therefore leaves out the field in which that table can see the fewest values.
func Prefixes() map[of.Table][]string {
	byDestination := []string{prefixIPv4Dst, prefixIPv6Dst, prefixIPv4Src}
	return map[of.Table][]string{
		tableClassify:        byDestination,
		tableService:         byDestination,
		tableRoute:           byDestination,
		tableEgressPolicy:    byDestination,
		tableEgressPeer:      {prefixIPv4Dst, prefixIPv6Dst},
		tableEgressAdmin:     byDestination,
		tableEgressBaseline:  byDestination,
		tableIngressPeer:     {prefixIPv4Src, prefixIPv6Src},
		tableIngressAdmin:    {prefixIPv4Dst, prefixIPv6Dst},
		tableIngressBaseline: {prefixIPv4Dst, prefixIPv6Dst},
		// Of an IPv6 destination, Guard reads only the first byte.
		tableGuard: {prefixIPv4Src, prefixIPv6Src, prefixIPv4Dst},
		// Every destination here is in a pod subnet, and those of IPv4 are small.
		tableIngressPolicy: {prefixIPv4Src, prefixIPv6Src, prefixIPv6Dst},
		tableCopy:          {prefixIPv4Src, prefixIPv6Src},
	}
}
