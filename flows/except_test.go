package flows

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
)

// The lab's random policies check with a real switch that it looks the numbers up as this test does.
func TestNumbersOfABlockStandForExactlyItsAddresses(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	within := func(outer netip.Prefix) netip.Prefix {
		for {
			inner := netip.PrefixFrom(netip.AddrFrom4([4]byte{10, 0, 0, byte(random.IntN(64))}), 26+random.IntN(7)).Masked()
			if inner.Bits() >= outer.Bits() && outer.Overlaps(inner) {
				return inner
			}
		}
	}
	for range 2000 {
		var blocks []ExceptBlock
		numbers := numbering{prefix("::/0")}
		for range 3 {
			block := ExceptBlock{CIDR: within(prefix("10.0.0.0/26"))}
			for range random.IntN(5) {
				block.Except = append(block.Except, within(block.CIDR))
			}
			blocks = append(blocks, block)
			numbers = append(append(numbers, block.CIDR), block.Except...)
		}
		slices.SortFunc(numbers, byAddress)
		numbers = slices.Compact(numbers)
		for a := addr("10.0.0.0"); a != addr("10.0.0.65"); a = a.Next() {
			number, longest := uint64(0), -1
			for i, p := range numbers {
				if p.Contains(a) && p.Bits() > longest {
					number, longest = uint64(i+1), p.Bits()
				}
			}
			hasAddress := func(p netip.Prefix) bool { return p.Contains(a) }
			hasNumber := func(s span) bool { return s.first <= number && number <= s.last }
			for _, block := range blocks {
				want := block.CIDR.Contains(a) && !slices.ContainsFunc(block.Except, hasAddress)
				got := slices.ContainsFunc(numbers.spansOf(block), hasNumber)
				if got != want {
					t.Fatalf("among %v, %v holds %s: %t", numbers, block, a, got)
				}
			}
		}
	}
}
