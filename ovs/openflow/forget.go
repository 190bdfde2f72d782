package openflow

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
)

// Forget drops the connections to and from addr in a conntrack zone. OVS before
// 3.1 cannot select by address, so there it drops the whole zone.
//
// Of IPv6 it drops TCP, UDP and SCTP alone, which is safe in every version of OVS.
// A caller that knows the version can choose with ForgetProtocols.
func (c *Conn) Forget(ctx context.Context, zone Zone, addr netip.Addr) error {
	const tcp, udp, sctp = 6, 17, 132
	if addr.Is6() {
		return c.ForgetProtocols(ctx, zone, addr, tcp, udp, sctp)
	}
	return c.ForgetProtocols(ctx, zone, addr, AnyProtocol)
}

// AnyProtocol stands for all IP protocols in ForgetProtocols.
const AnyProtocol uint8 = 0

// errUnknownExtension is the refusal of a request that the switch is too old to know.
var errUnknownExtension = Error{Type: badRequest, Code: codeBadSubtype}

// ForgetProtocols is Forget for the connections of the given IP protocols.
func (c *Conn) ForgetProtocols(ctx context.Context, zone Zone, addr netip.Addr, protocols ...uint8) error {
	err := c.request(ctx, func(xid uint32) (b []byte) {
		for _, protocol := range protocols {
			b = appendFlush(b, xid, zone, protocol, addr, endSource)
			b = appendFlush(b, xid, zone, protocol, addr, endDestination)
		}
		return appendBarrier(b, xid)
	}, anyReply)
	if errors.Is(err, errUnknownExtension) {
		err = c.request(ctx, func(xid uint32) []byte {
			return appendBarrier(flushZoneRequest(xid, zone), xid)
		}, anyReply)
	}
	if err != nil {
		return fmt.Errorf("forget the connections of %s: %w", addr, err)
	}
	return nil
}

// The ends of a connection, as the properties of a flush number them.
const (
	endSource      = 0
	endDestination = 1
)

// appendFlush asks OVS to forget the connections of a zone that have addr at one end of their first packet.
func appendFlush(b []byte, xid uint32, zone Zone, protocol uint8, addr netip.Addr, end uint16) []byte {
	// Each property begins with its type and its length.
	const propOriginal, originalLen = 0, 32
	const propZone, zoneLen = 2, 6
	const addressLen = 20
	start := len(b)
	b = appendVendorHeader(b, xid, vendorNicira, nxFlushTuple)
	b = pad8(append(b, protocol), start)

	b = be.AppendUint16(b, propOriginal)
	b = be.AppendUint16(b, originalLen)
	b = pad8(b, start)
	b = be.AppendUint16(b, end)
	b = be.AppendUint16(b, addressLen)
	mapped := addr.As16()
	b = pad8(append(b, mapped[:]...), start)

	b = be.AppendUint16(b, propZone)
	b = be.AppendUint16(b, zoneLen)
	b = be.AppendUint16(b, uint16(zone))
	return seal(pad8(b, start), start)
}

func flushZoneRequest(xid uint32, zone Zone) []byte {
	b := appendVendorHeader(nil, xid, vendorNicira, nxFlushZone)
	b = be.AppendUint64(b, uint64(zone)) // after six bytes of padding
	return seal(b, 0)
}
