package openflow

import (
	"context"
	"fmt"
)

// Monitor has changed called whenever something other than this connection may
// have changed a flow. changed must neither block nor use the connection.
// OVS before 3.0 refuses with an Error.
func (c *Conn) Monitor(ctx context.Context, changed func()) error {
	return c.MonitorExcept(ctx, nil, changed)
}

// MonitorExcept is Monitor, but passes over the flows for whose cookie ignored, unless it is nil, returns true.
func (c *Conn) MonitorExcept(ctx context.Context, ignored func(Cookie) bool, changed func()) error {
	c.mu.Lock()
	c.changed = changed
	c.ignored = ignored
	c.mu.Unlock()
	if err := c.request(ctx, monitorRequest, anyReply); err != nil {
		return fmt.Errorf("monitor flows: %w", err)
	}
	return nil
}

// monitorRequest asks to hear of every flow that is added, deleted or modified.
func monitorRequest(xid uint32) []byte {
	const onAdd, onDelete, onModify = 2, 4, 8
	b := appendMultipartHeader(nil, xid, multipartVendor)
	b = be.AppendUint32(b, vendorONF)
	b = be.AppendUint32(b, onfMonitor)
	b = be.AppendUint32(b, xid) // the monitor's id
	b = be.AppendUint16(b, onAdd|onDelete|onModify)
	b = be.AppendUint16(b, 0) // the length of its match
	b = be.AppendUint32(b, anyPort)
	b = append(b, allTables, 0, 0, 0)
	b = Match{}.append(b)
	return seal(b, 0)
}

// foreignUpdate reports whether a monitor update may tell of a change that
// another connection made. OVS abbreviates the ones made on this connection.
func foreignUpdate(body []byte, ignored func(Cookie) bool) bool {
	const updatesAt = multipartHeaderLen + 8 // after the vendor and the subtype
	const abbreviated, abbreviatedLen = 3, 8
	const cookieAt, fullLen = 16, 24
	if len(body) < updatesAt {
		return true
	}
	for b := body[updatesAt:]; len(b) > 0; {
		if len(b) < abbreviatedLen {
			return true
		}
		length := int(be.Uint16(b))
		if length < abbreviatedLen || length > len(b) {
			return true
		}
		isOwn := be.Uint16(b[2:]) == abbreviated
		isIgnored := ignored != nil && length >= fullLen && ignored(Cookie(be.Uint64(b[cookieAt:])))
		if !isOwn && !isIgnored {
			return true
		}
		b = b[length:]
	}
	return false
}
