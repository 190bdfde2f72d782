package observe

import (
	"fmt"
	"net/netip"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

var addr = netip.MustParseAddr

// ports is the start of a transport header, from port 1000 to 53.
var ports = []byte{0x03, 0xe8, 0, 53, 0, 0, 0, 0}

func frame(etherType uint16, parts ...[]byte) []byte {
	return slices.Concat(make([]byte, 12), []byte{byte(etherType >> 8), byte(etherType)}, slices.Concat(parts...))
}

func ipv4Frame(protocol, fragmentOffset byte, options, payload []byte) []byte {
	start := []byte{0x45 + byte(len(options)/4), 0, 0, 0, 0, 0, 0, fragmentOffset, 64, protocol, 0, 0}
	return frame(unix.ETH_P_IP, start, addr("10.0.0.1").AsSlice(), addr("10.0.0.2").AsSlice(), options, payload)
}

func ipv6Frame(to string, next byte, payload ...[]byte) []byte {
	start := []byte{0x60, 0, 0, 0, 0, 0, next, 64}
	return frame(unix.ETH_P_IPV6, start, addr("fd00::1").AsSlice(), addr(to).AsSlice(), slices.Concat(payload...))
}

func arpFrame(sender, target string) []byte {
	return frame(unix.ETH_P_ARP, make([]byte, 14), addr(sender).AsSlice(), make([]byte, 6), addr(target).AsSlice())
}

func extension(next, fragmentOffset byte) []byte {
	return []byte{next, 0, 0, fragmentOffset << 3, 0, 0, 0, 0}
}

const tcp, udp, icmpv6, hopByHop, fragment = 6, 17, 58, 0, 44

var frames = map[string][]byte{
	"TCP 10.0.0.1:1000 10.0.0.2:53":     ipv4Frame(tcp, 0, nil, ports),
	"UDP 10.0.0.1:1000 10.0.0.2:53":     ipv4Frame(udp, 0, make([]byte, 8), ports),
	"UDP 10.0.0.1:0 10.0.0.2:0":         ipv4Frame(udp, 1, nil, ports),
	"TCP 10.0.0.1:0 10.0.0.2:0":         ipv4Frame(tcp, 0, nil, ports[:3]),
	"47 10.0.0.1:0 10.0.0.2:0":          ipv4Frame(47, 0, nil, ports),
	"UDP [fd00::1]:1000 [fd00::2]:53":   ipv6Frame("fd00::2", hopByHop, extension(fragment, 0), extension(udp, 0), ports),
	"UDP [fd00::1]:0 [fd00::2]:0":       ipv6Frame("fd00::2", fragment, extension(udp, 1), ports),
	"ICMPv6 [fd00::1]:0 [ff02::1]:0":    ipv6Frame("ff02::1", icmpv6, []byte{128}),
	"ICMPv6 [fd00::1]:0 [ff02::16]:0 -": ipv6Frame("ff02::16", hopByHop, extension(icmpv6, 0), []byte{143}),
	"ARP 10.0.0.1:0 10.0.0.2:0":         arpFrame("10.0.0.1", "10.0.0.2"),
	"ARP 10.0.0.1:0 10.0.0.1:0 -":       arpFrame("10.0.0.1", "10.0.0.1"),

	"0x88cc invalid AddrPort invalid AddrPort": frame(0x88cc),
}

func TestHeadersGiveTheCallAndMarkHousekeeping(t *testing.T) {
	for want, frame := range frames {
		h := parseFrame(frame)
		from, to := h.call.Source, h.call.Destination
		got := fmt.Sprintf("%s %s %s",
			h.call.Protocol, netip.AddrPortFrom(from.Address, from.Port), netip.AddrPortFrom(to.Address, to.Port))
		if h.housekeeping {
			got += " -"
		}
		if got != want {
			t.Errorf("the frame of %q reads as %q", want, got)
		}
	}
}

func FuzzFrame(f *testing.F) {
	for _, frame := range frames {
		f.Add(frame)
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		for _, h := range []headers{parseFrame(frame), parseIP(frame)} {
			from, to := h.call.Source.Address, h.call.Destination.Address
			if h.isIP && (!from.IsValid() || from.BitLen() != to.BitLen()) {
				t.Errorf("an IP packet goes from %s to %s", from, to)
			}
		}
	})
}
