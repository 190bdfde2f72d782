package openflow

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
)

// Ping checks that the switch still answers.
func (c *Conn) Ping(ctx context.Context) error {
	return c.request(ctx, func(xid uint32) []byte { return appendMessage(nil, typeEchoRequest, xid, nil) }, anyReply)
}

func anyReply(message) (bool, error) { return true, nil }

// Dump returns the flows whose cookie agrees with cookie in the bits of mask.
// A zero mask selects them all.
func (c *Conn) Dump(ctx context.Context, cookie, mask Cookie) ([]Entry, error) {
	var entries []Entry
	err := c.request(ctx, func(xid uint32) []byte { return dumpRequest(xid, cookie, mask) }, func(m message) (done bool, err error) {
		var more bool
		entries, more, err = parseDump(entries, m.body)
		return !more, err
	})
	if err != nil {
		return nil, fmt.Errorf("dump flows: %w", err)
	}
	return entries, nil
}

// Monitor has changed called whenever something other than this connection may
// have changed a flow. changed must neither block nor use the connection.
// OVS before 3.0 refuses with an Error.
func (c *Conn) Monitor(ctx context.Context, changed func()) error {
	c.mu.Lock()
	c.changed = changed
	c.mu.Unlock()
	if err := c.request(ctx, monitorRequest, anyReply); err != nil {
		return fmt.Errorf("monitor flows: %w", err)
	}
	return nil
}

// MatchFirstFragments lets flows see the ports in a packet's first fragment. It
// holds for the whole bridge, until ovs-vswitchd restarts.
func (c *Conn) MatchFirstFragments(ctx context.Context) error {
	const fragNXMatch = 3
	return c.request(ctx, func(xid uint32) []byte {
		return appendMessage(appendMessage(nil, typeSetConfig, xid, []byte{0, fragNXMatch, 0, 0}), typeBarrierRequest, xid, nil)
	}, anyReply)
}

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
var errUnknownExtension = Error{Type: 1, Code: 4}

// ForgetProtocols is Forget for the connections of the given IP protocols.
func (c *Conn) ForgetProtocols(ctx context.Context, zone Zone, addr netip.Addr, protocols ...uint8) error {
	err := c.request(ctx, func(xid uint32) (b []byte) {
		for _, protocol := range protocols {
			b = appendFlush(appendFlush(b, xid, zone, protocol, addr, 0), xid, zone, protocol, addr, 1)
		}
		return appendMessage(b, typeBarrierRequest, xid, nil)
	}, anyReply)
	if errors.Is(err, errUnknownExtension) {
		err = c.request(ctx, func(xid uint32) []byte {
			return appendMessage(flushZoneRequest(xid, zone), typeBarrierRequest, xid, nil)
		}, anyReply)
	}
	if err != nil {
		return fmt.Errorf("forget the connections of %s: %w", addr, err)
	}
	return nil
}
