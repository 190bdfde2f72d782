// Package capture reads the packets of one link on a node, and carries them to a pcap file on any machine.
package capture

import (
	"fmt"
	"time"
)

// MaxSnapLength is the most bytes that are kept of a packet. It is also tcpdump's limit.
const MaxSnapLength = 262144

// Options limit a capture. The zero value of each means no limit.
type Options struct {
	// Port selects the TCP, UDP and SCTP packets that have it at either end.
	Port uint16 `json:"port,omitempty"`
	// SnapLength is how many bytes are kept of each packet.
	SnapLength uint32 `json:"snapLength,omitempty"`
	// Count and Duration end the capture, whichever is reached first.
	Count    uint64        `json:"count,omitempty"`
	Duration time.Duration `json:"duration,omitempty"`
}

// Check returns an error if an option is out of range.
func (o Options) Check() error {
	if o.SnapLength > MaxSnapLength {
		return fmt.Errorf("the snap length is %d, and can be at most %d", o.SnapLength, MaxSnapLength)
	}
	if o.Duration < 0 {
		return fmt.Errorf("the duration %s is negative", o.Duration)
	}
	return nil
}

// Start says that a capture has begun: it has every packet from now on.
type Start struct {
	Node       string
	Link       string
	SnapLength uint32
}

// Ending says why a node has ended a capture.
type Ending string

// The endings.
const (
	LimitReached Ending = "limit reached"
	LinkDeleted  Ending = "link deleted"
)

// A node sends a Start and then messages, encoded with gob. A pcap has no room for what was lost, or for why it ends.
type message struct {
	Packet *packet
	// Lost counts the packets that the kernel has had no room for since the previous message.
	Lost   uint64
	Ending Ending
}

type packet struct {
	Time time.Time
	// Length is that on the link. Data may be shorter.
	Length int
	Data   []byte
}
