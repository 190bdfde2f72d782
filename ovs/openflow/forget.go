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
			b = appendFlush(b, xid, zone, protocol, appendAddress(nil, propSource, addr))
			b = appendFlush(b, xid, zone, protocol, appendAddress(nil, propDestination, addr))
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

// Connection is the first packet of a TCP, UDP or SCTP connection.
type Connection struct {
	Protocol            uint8
	Source, Destination netip.AddrPort
}

// ForgetConnections drops just the given connections from a conntrack zone. OVS before 3.1 refuses with an Error.
func (c *Conn) ForgetConnections(ctx context.Context, zone Zone, connections []Connection) error {
	err := c.request(ctx, func(xid uint32) (b []byte) {
		for _, connection := range connections {
			tuple := appendAddress(nil, propSource, connection.Source.Addr())
			tuple = appendAddress(tuple, propDestination, connection.Destination.Addr())
			tuple = appendNumber(tuple, propSourcePort, connection.Source.Port())
			tuple = appendNumber(tuple, propDestinationPort, connection.Destination.Port())
			b = appendFlush(b, xid, zone, connection.Protocol, tuple)
		}
		return appendBarrier(b, xid)
	}, anyReply)
	if err != nil {
		return fmt.Errorf("forget %d connections: %w", len(connections), err)
	}
	return nil
}

// The properties of a flush, and those within its tuple. Each begins with its type and its length.
const (
	propOriginal = 0
	propZone     = 2

	propSource          = 0
	propDestination     = 1
	propSourcePort      = 2
	propDestinationPort = 3
)

// appendFlush asks OVS to forget the connections of a zone whose first packet fits the properties in tuple.
func appendFlush(b []byte, xid uint32, zone Zone, protocol uint8, tuple []byte) []byte {
	const paddedHeaderLen = 8
	start := len(b)
	b = appendVendorHeader(b, xid, vendorNicira, nxFlushTuple)
	b = pad8(append(b, protocol), start)

	b = be.AppendUint16(b, propOriginal)
	b = be.AppendUint16(b, uint16(paddedHeaderLen+len(tuple)))
	b = append(pad8(b, start), tuple...)

	return seal(appendNumber(b, propZone, uint16(zone)), start)
}

func appendAddress(b []byte, property uint16, addr netip.Addr) []byte {
	const length = 20
	start := len(b)
	b = be.AppendUint16(b, property)
	b = be.AppendUint16(b, length)
	mapped := addr.As16()
	return pad8(append(b, mapped[:]...), start)
}

func appendNumber(b []byte, property, value uint16) []byte {
	const length = 6
	start := len(b)
	b = be.AppendUint16(b, property)
	b = be.AppendUint16(b, length)
	return pad8(be.AppendUint16(b, value), start)
}

func flushZoneRequest(xid uint32, zone Zone) []byte {
	b := appendVendorHeader(nil, xid, vendorNicira, nxFlushZone)
	b = be.AppendUint64(b, uint64(zone)) // after six bytes of padding
	return seal(b, 0)
}
