package conntrack

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

func encodeTuple(direction int, protocol uint8, t Tuple) []byte {
	outer := nl.NewRtAttr(unix.NLA_F_NESTED|direction, nil)
	addresses := outer.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_IP, nil)
	addresses.AddRtAttr(nl.CTA_IP_V6_SRC, t.Source.Addr().AsSlice())
	addresses.AddRtAttr(nl.CTA_IP_V6_DST, t.Destination.Addr().AsSlice())
	ports := outer.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_TUPLE_PROTO, nil)
	ports.AddRtAttr(nl.CTA_PROTO_NUM, []byte{protocol})
	ports.AddRtAttr(nl.CTA_PROTO_SRC_PORT, nl.BEUint16Attr(t.Source.Port()))
	ports.AddRtAttr(nl.CTA_PROTO_DST_PORT, nl.BEUint16Attr(t.Destination.Port()))
	return outer.Serialize()
}

// encode returns a TCP connection over IPv6 in the state TIME_WAIT, as a dump has it.
func encode(e Entry) []byte {
	info := nl.NewRtAttr(unix.NLA_F_NESTED|nl.CTA_PROTOINFO, nil)
	tcp := info.AddRtAttr(unix.NLA_F_NESTED|nl.CTA_PROTOINFO_TCP, nil)
	tcp.AddRtAttr(nl.CTA_PROTOINFO_TCP_STATE, []byte{nl.TCP_CONNTRACK_TIME_WAIT})
	return slices.Concat(
		make([]byte, nl.SizeofNfgenmsg),
		encodeTuple(nl.CTA_TUPLE_ORIG, e.Protocol, e.Original),
		encodeTuple(nl.CTA_TUPLE_REPLY, e.Protocol, e.Reply),
		nl.NewRtAttr(nl.CTA_ZONE, nl.BEUint16Attr(e.Zone)).Serialize(),
		nl.NewRtAttr(nl.CTA_STATUS, nl.BEUint32Attr(statusSeenReply)).Serialize(),
		nl.NewRtAttr(nl.CTA_MARK, nl.BEUint32Attr(e.Mark)).Serialize(),
		info.Serialize(),
	)
}

var example = Entry{
	Protocol: unix.IPPROTO_TCP,
	Original: Tuple{netip.MustParseAddrPort("[fd00::1]:1"), netip.MustParseAddrPort("[fd00::2]:2")},
	Reply:    Tuple{netip.MustParseAddrPort("[fd00::3]:3"), netip.MustParseAddrPort("[fd00::4]:4")},
	Zone:     7,
	Answered: true,
	Closed:   true,
	Mark:     3,
}

func TestEntryIsDecoded(t *testing.T) {
	entry, err := decode(encode(example))
	if err != nil || entry != example {
		t.Errorf("it reads as %+v: %v", entry, err)
	}
}

func FuzzConntrackEntry(f *testing.F) {
	f.Add(encode(example))
	f.Fuzz(func(t *testing.T, message []byte) {
		entry, err := decode(message)
		if err != nil && entry != (Entry{}) {
			t.Errorf("a bad entry reads as %+v", entry)
		}
	})
}
