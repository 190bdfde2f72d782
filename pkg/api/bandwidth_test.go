package api

import (
	"math"
	"testing"
)

func TestNoRateBecomesUnlimitedOrWrapsAround(t *testing.T) {
	rates := map[uint64]uint32{0: 0, 1: 1, 2_000_999: 2000, 1000 << 32: math.MaxUint32, math.MaxUint64: math.MaxUint32}
	for bits, want := range rates {
		if have := NewBandwidth(bits, 0); have != (Bandwidth{IngressKbps: want}) {
			t.Errorf("%d bits a second give %+v in place of %d", bits, have, want)
		}
	}
}
