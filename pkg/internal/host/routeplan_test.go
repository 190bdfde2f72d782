package host

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

// longestMatch returns the length of the narrowest prefix that holds addr, or -1.
func longestMatch(prefixes []netip.Prefix, addr netip.Addr) int {
	longest := -1
	for _, prefix := range prefixes {
		if prefix.Contains(addr) {
			longest = max(longest, prefix.Bits())
		}
	}
	return longest
}

func TestEverySubnetIsRoutedUnlessAForeignRouteWithinItTakesTheAddress(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	address := func(i int) netip.Addr { return netip.AddrFrom4([4]byte{10, 0, byte(i / 2), byte(i % 2 * 128)}) }
	for range 2000 {
		var subnets, wider, foreign []netip.Prefix
		for i := range 16 {
			if random.IntN(4) > 0 {
				subnets = append(subnets, netip.PrefixFrom(address(2*i), 24))
			}
		}
		if random.IntN(3) == 0 {
			wider = []netip.Prefix{netip.MustParsePrefix("10.0.0.0/20")}
		}
		for range random.IntN(4) {
			foreign = append(foreign, netip.PrefixFrom(address(random.IntN(32)), 19+random.IntN(7)).Masked())
		}
		routes, taken := planRoutes(subnets, wider, foreign)
		for i := range 32 {
			addr := address(i)
			inSubnet, ours := longestMatch(subnets, addr) >= 0, longestMatch(routes, addr)
			wins, isTaken := ours > longestMatch(foreign, addr), longestMatch(taken, addr) >= 0
			if inSubnet && wins == isTaken || !inSubnet && len(wider) == 0 && ours >= 0 {
				t.Fatalf("%s goes wrong with subnets %v, wider %v and foreign %v: routes %v, taken %v",
					addr, subnets, wider, foreign, routes, taken)
			}
		}
		if len(foreign) == 0 && !slices.Equal(routes, setOf(slices.Concat(subnets, wider)).Prefixes()) {
			t.Fatalf("%v and %v are not merged: %v", subnets, wider, routes)
		}
	}
}
