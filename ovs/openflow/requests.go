package openflow

import "context"

// Ping checks that the switch still answers.
func (c *Conn) Ping(ctx context.Context) error {
	return c.request(ctx, func(xid uint32) []byte { return appendMessage(nil, typeEchoRequest, xid, nil) }, anyReply)
}

func anyReply(message) (bool, error) { return true, nil }

// MatchFirstFragments lets flows see the ports in a packet's first fragment. It
// holds for the whole bridge, until ovs-vswitchd restarts.
func (c *Conn) MatchFirstFragments(ctx context.Context) error { return c.configure(ctx, 0) }

// configure takes how much of a packet that misses goes to a controller.
func (c *Conn) configure(ctx context.Context, missLength uint16) error {
	const fragNXMatch = 3
	config := be.AppendUint16(nil, fragNXMatch)
	config = be.AppendUint16(config, missLength)
	return c.request(ctx, func(xid uint32) []byte {
		return appendBarrier(appendMessage(nil, typeSetConfig, xid, config), xid)
	}, anyReply)
}
