package openflow

import (
	"fmt"
	"strings"
)

// Learned describes the flow that Learn adds for a packet.
type Learned struct {
	Table    Table
	Priority uint16
	Cookie   Cookie
	// HardTimeout is in seconds. It begins anew each time that the flow is learned.
	HardTimeout uint16
	// The flow matches the exact terms of Where, and the packet's own values of the fields in Same.
	Where []Term
	Same  []Field
	// Set is what it writes. The term must be exact.
	Set Term
}

// The bits in the header of each part of a learn action. The lowest ones count the bits of its field.
const (
	learnImmediate = 1 << 13
	learnLoad      = 1 << 11
	learnBitsMask  = 1<<11 - 1
)

const learnDeleteLearned = 2

// Learn adds a flow, or renews it. Such flows go when the last flow that learns their cookie does.
func Learn(flow Learned) Action {
	b := be.AppendUint16(beginNicira(nxLearn), 0) // no idle timeout
	b = be.AppendUint16(b, flow.HardTimeout)
	b = be.AppendUint16(b, flow.Priority)
	b = be.AppendUint64(b, uint64(flow.Cookie))
	b = be.AppendUint16(b, learnDeleteLearned)
	b = append(b, byte(flow.Table), 0)
	b = be.AppendUint32(b, 0) // no timeouts after a FIN
	for _, t := range flow.Where {
		b = appendLearnedValue(b, 0, t)
	}
	for _, f := range flow.Same {
		b = be.AppendUint16(b, uint16(f.size()*8))
		b = appendWholeField(b, f)
		b = appendWholeField(b, f)
	}
	return Action{finish(appendLearnedValue(b, learnLoad, flow.Set))}
}

func appendLearnedValue(b []byte, use uint16, t Term) []byte {
	size := t.field.size()
	b = be.AppendUint16(b, learnImmediate|use|uint16(size*8))
	if size%2 != 0 {
		b = append(b, 0) // a value takes whole 16-bit words
	}
	b = append(b, t.value[:size]...)
	return appendWholeField(b, t.field)
}

func appendWholeField(b []byte, f Field) []byte {
	return be.AppendUint16(be.AppendUint32(b, f.inAction()), 0)
}

// learn returns "" for an action that it cannot put into words exactly.
func (n Names) learn(b []byte) string {
	const partsAt = 22
	if len(b) < partsAt {
		return ""
	}
	idleTimeout := be.Uint16(b)
	flags := be.Uint16(b[14:])
	finTimeouts := be.Uint32(b[18:])
	if idleTimeout != 0 || flags != learnDeleteLearned || finTimeouts != 0 {
		return ""
	}
	parts := []string{fmt.Sprintf("table=%s,hard_timeout=%d,priority=%d,delete_learned,cookie=%#x",
		n.Table(Table(b[16])), be.Uint16(b[2:]), be.Uint16(b[4:]), be.Uint64(b[6:]))}
	// A header of zero begins the padding.
	for rest := b[partsAt:]; len(rest) >= 2 && be.Uint16(rest) != 0; {
		text, length := n.learnPart(rest)
		if text == "" {
			return ""
		}
		parts = append(parts, text)
		rest = rest[length:]
	}
	return "learn(" + strings.Join(parts, ",") + ")"
}

// learnPart puts the first part of b into words, and returns its length. The text is "" if it cannot.
func (n Names) learnPart(b []byte) (text string, length int) {
	const headerLen, fieldLen = 2, 6
	header := be.Uint16(b)
	bits := int(header & learnBitsMask)
	sourceLen := fieldLen
	if header&learnImmediate != 0 {
		sourceLen = (bits + 15) / 16 * 2
	}
	length = headerLen + sourceLen + fieldLen
	if bits == 0 || header&^(learnImmediate|learnLoad|learnBitsMask) != 0 || len(b) < length {
		return "", 0
	}
	field := func(b []byte) string { return n.bitRange(Field(be.Uint32(b)), int(be.Uint16(b[4:])), bits) }
	source := hexadecimal(b[headerLen : headerLen+sourceLen])
	if header&learnImmediate == 0 {
		source = field(b[headerLen:])
	}
	destination := field(b[headerLen+sourceLen:])
	switch {
	case header&learnLoad != 0:
		return "load:" + source + "->" + destination, length
	case source == destination:
		return source, length
	}
	return destination + "=" + source, length
}
