package host

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

func encodeTuple(direction int, t tuple) []byte {
	outer := nl.NewRtAttr(unix.NLA_F_NESTED|direction, nil)
	addresses := outer.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
	addresses.AddRtAttr(nl.CTA_IP_V6_SRC, t.source.AsSlice())
	addresses.AddRtAttr(nl.CTA_IP_V6_DST, t.destination.AsSlice())
	return outer.Serialize()
}

// encodeConnection returns a TCP connection over IPv6, as a dump has it.
func encodeConnection(conn connection) []byte {
	info := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_PROTOINFO, nil)
	tcp := info.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_PROTOINFO_TCP, nil)
	tcp.AddRtAttr(nl.CTA_PROTOINFO_TCP_STATE, []byte{conn.tcpState})
	return slices.Concat(
		make([]byte, nl.SizeofNfgenmsg),
		encodeTuple(nl.CTA_TUPLE_ORIG, conn.original),
		encodeTuple(nl.CTA_TUPLE_REPLY, conn.reply),
		nl.NewRtAttr(nl.CTA_ZONE, nl.BEUint16Attr(conn.zone)).Serialize(),
		info.Serialize(),
	)
}

var exampleConnection = connection{
	original: tuple{netip.MustParseAddr("fd00::1"), netip.MustParseAddr("fd00::2")},
	reply:    tuple{netip.MustParseAddr("fd00::3"), netip.MustParseAddr("fd00::4")},
	zone:     7,
	isTCP:    true,
	tcpState: nl.TCP_CONNTRACK_ESTABLISHED,
}

func TestConntrackEntryIsDecoded(t *testing.T) {
	conn, err := decodeConnection(encodeConnection(exampleConnection))
	if err != nil || conn != exampleConnection {
		t.Errorf("it reads as %+v: %v", conn, err)
	}
}

func FuzzConntrackEntry(f *testing.F) {
	f.Add(encodeConnection(exampleConnection))
	f.Fuzz(func(t *testing.T, entry []byte) {
		conn, err := decodeConnection(entry)
		if err != nil && conn != (connection{}) {
			t.Errorf("a bad entry reads as %+v", conn)
		}
	})
}
