package nft

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"

	"go4.org/netipx"
)

func TestRangesAreJoinedAsAnIPSetJoinsThem(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	family := FamilyOf(netip.IPv4Unspecified())
	for range 2000 {
		var prefixes []netip.Prefix
		var builder netipx.IPSetBuilder
		for range random.IntN(8) {
			// These reach both the first and the last address.
			prefix := netip.PrefixFrom(netip.AddrFrom4([4]byte{byte(random.IntN(256))}), 1+random.IntN(5)).Masked()
			prefixes = append(prefixes, prefix)
			builder.AddPrefix(prefix)
		}
		set, _ := builder.IPSet()
		got, want := Ranges("pods", family, prefixes), RangesOf("pods", family, set)
		if !slices.Equal(got.elements, want.elements) {
			t.Fatalf("%v give %v, want %v", prefixes, got.elements, want.elements)
		}
	}
}
