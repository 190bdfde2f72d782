package rtable

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"
)

var examples = []Route{
	{
		Table: 254, Destination: netip.MustParsePrefix("10.244.2.0/24"), Protocol: 112, Link: 7,
		Gateway: netip.MustParseAddr("169.254.1.1"), Source: netip.MustParseAddr("10.244.1.1"),
	},
	{
		Table: 28780, Destination: netip.MustParsePrefix("fd00:2::/64"), Protocol: 112, Link: 7,
		Gateway: netip.MustParseAddr("fe80::1:1"), Source: netip.MustParseAddr("fd00:1::1"), MTU: 1400, LockedMTU: true,
	},
}

// The lab's tests show that the kernel reads and writes routes in the same way.
func FuzzDecode(f *testing.F) {
	for _, route := range examples {
		message := route.append(nil)
		if got, ok := decode(message); !ok || got != route {
			f.Errorf("%+v reads as %+v", route, got)
		}
		f.Add(message)
	}
	f.Fuzz(func(t *testing.T, message []byte) {
		if route, ok := decode(message); ok && !route.Destination.IsValid() {
			t.Errorf("%+v has no destination", route)
		}
	})
}

func TestDefaultRouteHasADestination(t *testing.T) {
	for family, want := range map[byte]string{unix.AF_INET: "0.0.0.0/0", unix.AF_INET6: "::/0"} {
		message := make([]byte, unix.SizeofRtMsg)
		message[familyOffset] = family
		if route, ok := decode(message); !ok || route.Destination.String() != want {
			t.Errorf("%s reads as %+v", want, route)
		}
	}
}
