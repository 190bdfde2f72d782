// Package rtable reads and writes the kernel's routes, thousands at a time. Package netlink
// takes several system calls for each, which adds up with a route for every node.
package rtable

import (
	"errors"
	"iter"

	"github.com/mdlayher/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// perBatch is how many requests are sent at once. The socket must have room for an error about each.
const perBatch = 100

// Each calls visit with the routes of all tables.
func Each(visit func(Route)) error {
	request := nl.NewNetlinkRequest(unix.RTM_GETROUTE, unix.NLM_F_DUMP)
	request.AddData(&nl.RtMsg{})
	return request.ExecuteIter(unix.NETLINK_ROUTE, unix.RTM_NEWROUTE, func(message []byte) bool {
		if route, ok := decode(message); ok {
			visit(route)
		}
		return true
	})
}

// Verb is what to do with a route.
type Verb uint8

// The verbs. Add fails with EEXIST if there is a route in that place, and Delete with ESRCH if there is none.
const (
	Add Verb = iota
	Replace
	Delete
)

// Request is one change.
type Request struct {
	Verb Verb
	Route
}

func (r Request) message() (m netlink.Message) {
	const usualSize = 64
	data := make([]byte, 0, usualSize)
	switch r.Verb {
	case Add:
		m.Header = netlink.Header{Type: unix.RTM_NEWROUTE, Flags: netlink.Request | netlink.Create | netlink.Excl}
		m.Data = r.append(data)
	case Replace:
		m.Header = netlink.Header{Type: unix.RTM_NEWROUTE, Flags: netlink.Request | netlink.Create | netlink.Replace}
		m.Data = r.append(data)
	case Delete:
		m.Header = netlink.Header{Type: unix.RTM_DELROUTE, Flags: netlink.Request}
		m.Data = r.appendDeletion(data)
	}
	return m
}

// Apply makes the changes in order, and calls done with each and the kernel's verdict on it. One that fails holds up no other.
func Apply(requests iter.Seq[Request], done func(Request, error)) error {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, nil)
	if err != nil {
		return err
	}
	defer conn.Close()
	batch := make([]Request, 0, perBatch)
	for request := range requests {
		if len(batch) == perBatch {
			if err := send(conn, batch, done); err != nil {
				return err
			}
			batch = batch[:0]
		}
		batch = append(batch, request)
	}
	if len(batch) == 0 {
		return nil
	}
	return send(conn, batch, done)
}

// send has only the last request acknowledged. The kernel answers the others only if they fail.
func send(conn *netlink.Conn, batch []Request, done func(Request, error)) error {
	messages := make([]netlink.Message, len(batch))
	for i, request := range batch {
		messages[i] = request.message()
		messages[i].Header.Sequence = uint32(i + 1)
	}
	last := len(batch) - 1
	messages[last].Header.Flags |= netlink.Acknowledge
	if _, err := conn.SendMessages(messages); err != nil {
		return err
	}

	verdicts := make([]error, len(batch))
	for verdicts[last] == nil {
		_, err := conn.Receive()
		if err == nil {
			break
		}
		refusal, ok := errors.AsType[*netlink.OpError](err)
		if !ok || refusal.Sequence == 0 {
			return err
		}
		verdicts[refusal.Sequence-1] = refusal.Err
	}
	for i, request := range batch {
		done(request, verdicts[i])
	}
	return nil
}
