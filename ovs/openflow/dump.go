package openflow

import (
	"context"
	"fmt"
)

// Dump returns the flows whose cookie agrees with cookie in the bits of mask.
// A zero mask selects them all.
func (c *Conn) Dump(ctx context.Context, cookie, mask Cookie) ([]Entry, error) {
	var entries []Entry
	err := c.DumpEach(ctx, cookie, mask, func(entry Entry) { entries = append(entries, entry) })
	if err != nil {
		return nil, err
	}
	return entries, nil
}

// DumpEach is Dump, but hands each flow to visit as it arrives. visit must neither block nor use the connection.
func (c *Conn) DumpEach(ctx context.Context, cookie, mask Cookie, visit func(Entry)) error {
	var entries []Entry
	build := func(xid uint32) []byte { return dumpRequest(xid, cookie, mask) }
	err := c.request(ctx, build, func(m message) (done bool, err error) {
		var more bool
		entries, more, err = parseDump(entries[:0], m.body)
		for _, entry := range entries {
			visit(entry)
		}
		return !more, err
	})
	if err != nil {
		return fmt.Errorf("dump flows: %w", err)
	}
	return nil
}

// dumpRequest is an ofp_flow_stats_request for the flows whose cookie has the given bits.
func dumpRequest(xid uint32, cookie, mask Cookie) []byte {
	b := appendMultipartHeader(nil, xid, multipartFlows)
	b = append(b, allTables, 0, 0, 0)
	b = be.AppendUint32(b, anyPort)
	b = be.AppendUint32(b, anyGroup)
	b = be.AppendUint32(b, 0) // padding
	b = be.AppendUint64(b, uint64(cookie))
	b = be.AppendUint64(b, uint64(mask))
	b = Match{}.append(b)
	return seal(b, 0)
}

// Where the fields of an ofp_flow_stats begin. Its length comes first.
const (
	statsTable       = 2
	statsSeconds     = 4
	statsPriority    = 12
	statsIdleTimeout = 14
	statsHardTimeout = 16
	statsCookie      = 24
	statsPackets     = 32
	statsBytes       = 40
	statsMatch       = 48
)

// parseDump appends the flows of one multipart reply, and reports whether more follow.
func parseDump(entries []Entry, body []byte) (_ []Entry, more bool, err error) {
	rest, more, err := splitMultipart(body)
	if err != nil {
		return nil, false, err
	}
	for len(rest) > 0 {
		length := 0
		if len(rest) >= statsMatch {
			length = int(be.Uint16(rest))
		}
		if length < statsMatch || length > len(rest) {
			return nil, false, fmt.Errorf("%w: flow entry does not fit in %d bytes", errMalformed, len(rest))
		}
		entry, err := parseEntry(rest[:length])
		if err != nil {
			return nil, false, err
		}
		entries = append(entries, entry)
		rest = rest[length:]
	}
	return entries, more, nil
}

func parseEntry(b []byte) (Entry, error) {
	match, instructions, err := parseMatch(b[statsMatch:])
	flow := Flow{
		Table:        Table(b[statsTable]),
		Priority:     be.Uint16(b[statsPriority:]),
		IdleTimeout:  be.Uint16(b[statsIdleTimeout:]),
		HardTimeout:  be.Uint16(b[statsHardTimeout:]),
		Cookie:       Cookie(be.Uint64(b[statsCookie:])),
		Match:        match,
		Instructions: Instructions{string(instructions)},
	}
	return Entry{
		Flow:    flow,
		Seconds: be.Uint32(b[statsSeconds:]),
		Packets: be.Uint64(b[statsPackets:]),
		Bytes:   be.Uint64(b[statsBytes:]),
	}, err
}
