// Package conntrack describes the tables of connection trackers, and reads and deletes the entries of the kernel's.
package conntrack

import "net/netip"

// HostZone is the zone of the host's own stack.
const HostZone = 0

// Entry is the part of a connection's entry that Plait looks at.
type Entry struct {
	Protocol uint8
	// Original is the first packet as it was sent, and Reply is what an answer to it looks like when that is sent.
	Original, Reply Tuple
	Zone            uint16
	// Answered is false while only the client has sent anything.
	Answered bool
	// Closed is true if the connection has ended, and its entry only waits for late packets.
	Closed bool
	Mark   uint32
}

// Tuple is one direction of a connection. The ports are 0 for a protocol without any.
type Tuple struct {
	Source, Destination netip.AddrPort
}

// Server returns the address and port that the connection really leads to.
func (e Entry) Server() netip.AddrPort { return e.Reply.Source }

// DestinationTranslated reports whether that is another than the client has called.
func (e Entry) DestinationTranslated() bool { return e.Server() != e.Original.Destination }
