// Package hello carries the small messages by which two agents agree to use a wire. They travel on that
// wire itself, under the addresses of the nodes' subnets, so one that arrives proves that pods' packets would.
package hello

import (
	"encoding/binary"
	"net/netip"

	"github.com/plait-net/plait/ovs/openflow"
)

// Protocol is the IP protocol of the messages. It is one of two that are set aside for private use.
const Protocol = 253

// Address returns the one under which a subnet's agent sends and receives. No pod has it.
func Address(subnet netip.Prefix) netip.Addr { return subnet.Addr() }

// Stage is how far a node has moved onto a wire, towards one peer.
type Stage uint8

// The stages.
const (
	// Admitting takes the peer's packets from the wire, and sends none by it.
	Admitting Stage = iota
	// Sending sends by the wire, and still takes the peer's packets by other ways.
	Sending
	// Exclusive takes them by no other way.
	Exclusive
)

// Message is one agent's state towards another.
type Message struct {
	// Wants is true if the sender's settings ask for the wire.
	Wants bool
	Stage Stage
	// Epoch is new whenever the sender starts, or Wants changes. Echo is the last that it has heard from the receiver.
	Epoch, Echo uint32
	// Asks is true if the sender wants an answer.
	Asks bool
}

// Packet is a message between two Addresses of one family.
type Packet struct {
	From, To netip.Addr
	// Sender is the MAC that it has arrived from, on a link that has MACs.
	Sender openflow.MAC
	Message
}

// A message is a version, a byte of flags, the stage, a zero, the epoch and the echo. Later releases may append to that.
const (
	version     = 1
	flagWants   = 1 << 0
	flagAsks    = 1 << 1
	epochOffset = 4
	echoOffset  = 8
	messageSize = 12
)

func (m Message) marshal() []byte {
	var flags byte
	if m.Wants {
		flags |= flagWants
	}
	if m.Asks {
		flags |= flagAsks
	}
	b := []byte{version, flags, byte(m.Stage), 0}
	b = binary.BigEndian.AppendUint32(b, m.Epoch)
	return binary.BigEndian.AppendUint32(b, m.Echo)
}

func parseMessage(b []byte) (Message, bool) {
	if len(b) < messageSize || b[0] != version || Stage(b[2]) > Exclusive {
		return Message{}, false
	}
	return Message{
		Wants: b[1]&flagWants != 0,
		Asks:  b[1]&flagAsks != 0,
		Stage: Stage(b[2]),
		Epoch: binary.BigEndian.Uint32(b[epochOffset:]),
		Echo:  binary.BigEndian.Uint32(b[echoOffset:]),
	}, true
}
