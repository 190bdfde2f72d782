package openflow

import (
	"bufio"
	"context"
	"fmt"
)

const typePacketIn messageType = 10

// ToController sends a copy of the packet to the connections that have called ReceivePackets, unless a meter drops
// that copy. OVS looks the meter up when the flow is added, takes the flow without it, and leaves the flow when it goes.
func ToController(meter MeterID) Action {
	b := pad8(beginNicira(nxController), 0)
	b = be.AppendUint16(b, propMeter)
	b = be.AppendUint16(b, propMeterLen)
	return Action{finish(be.AppendUint32(b, uint32(meter)))}
}

// The property of a controller action that names its meter.
const propMeter, propMeterLen = 5, 8

// controllerMeter reads the body of a controller action. It returns false for one that ToController would not write.
func controllerMeter(body []byte) (MeterID, bool) {
	const padding = 6
	property := body[padding:]
	if len(property) != propMeterLen || be.Uint16(property) != propMeter {
		return 0, false
	}
	return MeterID(be.Uint32(property[4:])), true
}

// ControllerMeter returns the meter of the instructions' ToController action, if they have one.
func (in Instructions) ControllerMeter() (MeterID, bool) {
	for kind, action := range in.actions {
		if subtype, body, ok := niciraParts(kind, action); ok && subtype == nxController {
			return controllerMeter(body)
		}
	}
	return 0, false
}

// PacketIn is a packet that a flow has sent to the controller.
type PacketIn struct {
	// Cookie is that flow's.
	Cookie Cookie
	// Metadata has the port that the packet came by, and those registers and conntrack fields that are not zero.
	Metadata Match
	// Frame is valid only until the function that is given it returns.
	Frame []byte
}

// ReceivePackets has receive called with each packet that a flow sends to the controller. receive must not use the
// connection, and holds up its replies. OpenFlow has one message for both, so this does MatchFirstFragments too.
func (c *Conn) ReceivePackets(ctx context.Context, receive func(PacketIn)) error {
	c.mu.Lock()
	c.receive = receive
	c.mu.Unlock()
	// OVS sends no packets over a management socket until this length is above zero.
	const missLength = 128
	if err := c.configure(ctx, missLength); err != nil {
		return fmt.Errorf("ask for packets: %w", err)
	}
	return nil
}

// The layout of the body of an ofp_packet_in. Padding follows its match, and the frame follows that.
const frameLenAt, packetCookieAt, packetMatchAt, packetPadding = 4, 8, 16, 2

// packetInLength returns the true length of the next message, given what its header says. OVS sends
// the whole frame even if the message is then too long for its header, and lets that number wrap around.
func packetInLength(r *bufio.Reader, stated int) int {
	const matchLenAt = packetMatchAt + 2
	start, err := r.Peek(headerLen + matchLenAt + 2)
	if err != nil {
		return stated
	}
	body := start[headerLen:]
	paddedMatch := (int(be.Uint16(body[matchLenAt:])) + 7) &^ 7
	whole := headerLen + packetMatchAt + paddedMatch + packetPadding + int(be.Uint16(body[frameLenAt:]))
	if whole == stated+maxMessage+1 && whole <= r.Size() {
		return whole
	}
	return stated
}

// parsePacketIn reads the body of an ofp_packet_in.
func parsePacketIn(body []byte) (PacketIn, error) {
	if len(body) < packetMatchAt {
		return PacketIn{}, fmt.Errorf("%w: packet-in of %d bytes", errMalformed, len(body))
	}
	metadata, rest, err := parseMatch(body[packetMatchAt:])
	if err != nil {
		return PacketIn{}, err
	}
	if len(rest) < packetPadding {
		return PacketIn{}, fmt.Errorf("%w: packet-in ends after its match", errMalformed)
	}
	return PacketIn{Cookie: Cookie(be.Uint64(body[packetCookieAt:])), Metadata: metadata, Frame: rest[packetPadding:]}, nil
}
