package rtable

import (
	"encoding/binary"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/internal/nlattr"
)

// Route is an IPv4 or IPv6 route, as far as Plait sets one. Its gateway counts as being on its link.
type Route struct {
	Table       uint32
	Destination netip.Prefix
	// Protocol says who has made it.
	Protocol uint8
	// Link is an interface's index.
	Link            uint32
	Gateway, Source netip.Addr
	// MTU is 0 for that of the link.
	MTU       uint32
	LockedMTU bool
}

// The offsets of fields in struct rtmsg.
const (
	familyOffset   = 0
	lengthOffset   = 1
	tableOffset    = 4
	protocolOffset = 5
	scopeOffset    = 6
	typeOffset     = 7
	flagsOffset    = 8
)

const mtuLock = 1 << unix.RTAX_MTU

// appendKey adds a struct rtmsg, and the attributes that a route is known by.
func (r Route) appendKey(b []byte, scope, kind uint8, flags uint32) []byte {
	var header [unix.SizeofRtMsg]byte
	header[familyOffset] = unix.AF_INET6
	if r.Destination.Addr().Is4() {
		header[familyOffset] = unix.AF_INET
	}
	header[lengthOffset] = byte(r.Destination.Bits())
	header[protocolOffset] = r.Protocol
	header[scopeOffset] = scope
	header[typeOffset] = kind
	binary.NativeEndian.PutUint32(header[flagsOffset:], flags)
	b = append(b, header[:]...)
	b = appendNumber(b, unix.RTA_TABLE, r.Table)
	return appendAddress(b, unix.RTA_DST, r.Destination.Addr())
}

// appendDeletion matches a route of any scope and type that has the same table, destination and protocol.
func (r Route) appendDeletion(b []byte) []byte {
	return r.appendKey(b, unix.RT_SCOPE_NOWHERE, unix.RTN_UNSPEC, 0)
}

func (r Route) append(b []byte) []byte {
	b = r.appendKey(b, unix.RT_SCOPE_UNIVERSE, unix.RTN_UNICAST, unix.RTNH_F_ONLINK)
	b = appendNumber(b, unix.RTA_OIF, r.Link)
	b = appendAddress(b, unix.RTA_GATEWAY, r.Gateway)
	b = appendAddress(b, unix.RTA_PREFSRC, r.Source)
	if r.MTU == 0 {
		return b
	}
	metrics := appendNumber(nil, unix.RTAX_MTU, r.MTU)
	if r.LockedMTU {
		metrics = appendNumber(metrics, unix.RTAX_LOCK, mtuLock)
	}
	return nlattr.Append(b, unix.RTA_METRICS, metrics)
}

// decode reports false for a route of another family, and for an entry of the kernel's cache.
func decode(message []byte) (Route, bool) {
	if len(message) < unix.SizeofRtMsg {
		return Route{}, false
	}
	family := message[familyOffset]
	cached := binary.NativeEndian.Uint32(message[flagsOffset:])&unix.RTM_F_CLONED != 0
	if cached || family != unix.AF_INET && family != unix.AF_INET6 {
		return Route{}, false
	}
	r := Route{Table: uint32(message[tableOffset]), Protocol: message[protocolOffset]}
	// A default route has no attribute for it.
	destination := netip.IPv6Unspecified()
	if family == unix.AF_INET {
		destination = netip.IPv4Unspecified()
	}
	for kind, value := range nlattr.All(message[unix.SizeofRtMsg:]) {
		switch kind {
		case unix.RTA_TABLE:
			r.Table = numberOf(value)
		case unix.RTA_OIF:
			r.Link = numberOf(value)
		case unix.RTA_DST:
			destination, _ = netip.AddrFromSlice(value)
		case unix.RTA_GATEWAY:
			r.Gateway, _ = netip.AddrFromSlice(value)
		case unix.RTA_PREFSRC:
			r.Source, _ = netip.AddrFromSlice(value)
		case unix.RTA_METRICS:
			r.decodeMetrics(value)
		}
	}
	r.Destination = netip.PrefixFrom(destination, int(message[lengthOffset]))
	return r, r.Destination.IsValid()
}

func (r *Route) decodeMetrics(metrics []byte) {
	for kind, value := range nlattr.All(metrics) {
		switch kind {
		case unix.RTAX_MTU:
			r.MTU = numberOf(value)
		case unix.RTAX_LOCK:
			r.LockedMTU = numberOf(value)&mtuLock != 0
		}
	}
}

const numberSize = 4

func appendNumber(b []byte, kind uint16, number uint32) []byte {
	b, start := nlattr.Start(b, kind)
	return nlattr.End(binary.NativeEndian.AppendUint32(b, number), start)
}

func appendAddress(b []byte, kind uint16, addr netip.Addr) []byte {
	return nlattr.Append(b, kind, addr.AsSlice())
}

// numberOf returns 0 for a value of another size.
func numberOf(value []byte) uint32 {
	if len(value) != numberSize {
		return 0
	}
	return binary.NativeEndian.Uint32(value)
}
