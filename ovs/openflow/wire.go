package openflow

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
)

var be = binary.BigEndian

var errMalformed = errors.New("malformed OpenFlow message")

const (
	version      = 4
	headerLen    = 8
	maxMessage   = 0xffff
	vendorONF    = 0x4f4e4600
	vendorNicira = 0x00002320
	anyPort      = 0xffffffff
	anyGroup     = 0xffffffff
	noBuffer     = 0xffffffff
	allTables    = 255
)

type messageType uint8

const (
	typeHello            messageType = 0
	typeError            messageType = 1
	typeEchoRequest      messageType = 2
	typeEchoReply        messageType = 3
	typeVendor           messageType = 4
	typeSetConfig        messageType = 9
	typeFlowMod          messageType = 14
	typeMultipartRequest messageType = 18
	typeMultipartReply   messageType = 19
	typeBarrierRequest   messageType = 20
	typeBarrierReply     messageType = 21
)

// Subtypes of typeVendor and of vendor multipart messages.
const (
	onfMonitor        = 1870
	onfMonitorResumed = 1872
	onfBundleControl  = 2300
	onfBundleAdd      = 2301
	nxFlushZone       = 29
	nxFlushTuple      = 32
)

// Bundle control requests. Each one's reply is the next number.
const (
	bundleOpen    = 0
	bundleCommit  = 4
	bundleDiscard = 6
)

type command uint8

const (
	commandAdd          command = 0
	commandDeleteStrict command = 4
)

// message is a received message. Its body is valid until the next one is read.
type message struct {
	version uint8
	kind    messageType
	xid     uint32
	body    []byte
}

// readMessage needs a reader whose buffer holds maxMessage bytes.
func readMessage(r *bufio.Reader) (message, error) {
	header, err := r.Peek(headerLen)
	if err != nil {
		return message{}, err
	}
	length := int(be.Uint16(header[2:]))
	if length < headerLen {
		return message{}, fmt.Errorf("%w: length %d", errMalformed, length)
	}
	b, err := r.Peek(length)
	if err != nil {
		return message{}, err
	}
	_, err = r.Discard(length)
	return message{b[0], messageType(b[1]), be.Uint32(b[4:]), b[headerLen:]}, err
}

// isVendor reports whether the message is the given extension.
func (m message) isVendor(vendor, subtype uint32) bool {
	return m.kind == typeVendor && len(m.body) >= 8 && be.Uint32(m.body) == vendor && be.Uint32(m.body[4:]) == subtype
}

// appendHeader starts a message; seal fills in its length.
func appendHeader(b []byte, kind messageType, xid uint32) []byte {
	return be.AppendUint32(append(b, version, byte(kind), 0, 0), xid)
}

func seal(b []byte, start int) []byte {
	be.PutUint16(b[start+2:], uint16(len(b)-start))
	return b
}

// pad8 aligns the structure that began at b[start].
func pad8(b []byte, start int) []byte {
	var zeros [7]byte
	return append(b, zeros[:(8-(len(b)-start)%8)%8]...)
}

func appendMessage(b []byte, kind messageType, xid uint32, body []byte) []byte {
	return seal(append(appendHeader(b, kind, xid), body...), len(b))
}

func appendVendorHeader(b []byte, xid, vendor, subtype uint32) []byte {
	return be.AppendUint32(be.AppendUint32(appendHeader(b, typeVendor, xid), vendor), subtype)
}

func appendBundleHeader(b []byte, xid, subtype, bundle uint32, control uint16) []byte {
	const atomicAndOrdered = 3
	b = be.AppendUint32(appendVendorHeader(b, xid, vendorONF, subtype), bundle)
	return be.AppendUint16(be.AppendUint16(b, control), atomicAndOrdered)
}

func appendBundleControl(b []byte, xid, bundle uint32, control uint16) []byte {
	return seal(appendBundleHeader(b, xid, onfBundleControl, bundle, control), len(b))
}

func appendBundleAdd(b []byte, xid, bundle uint32, f Flow, cmd command) []byte {
	return seal(appendFlowMod(appendBundleHeader(b, xid, onfBundleAdd, bundle, 0), xid, f, cmd), len(b))
}

// maxFlow is how many bytes of match and instructions fit into a bundled flow mod.
const maxFlow = maxMessage - 24 - 48 - 11

// appendFlowMod writes an ofp_flow_mod.
func appendFlowMod(b []byte, xid uint32, f Flow, cmd command) []byte {
	start := len(b)
	b = be.AppendUint64(appendHeader(b, typeFlowMod, xid), uint64(f.Cookie))
	b = be.AppendUint64(b, 0) // cookie mask
	b = append(b, byte(f.Table), byte(cmd))
	b = be.AppendUint16(be.AppendUint16(b, f.IdleTimeout), f.HardTimeout)
	b = be.AppendUint16(b, f.Priority)
	b = be.AppendUint32(be.AppendUint32(be.AppendUint32(b, noBuffer), anyPort), anyGroup)
	b = f.Match.append(be.AppendUint32(b, 0)) // flags and padding
	if cmd == commandAdd {
		b = append(b, f.Instructions.wire...)
	}
	return seal(b, start)
}

// AppendBinary appends the message that adds the flow, which "ovs-ofctl ofp-parse" can put into words.
func (f Flow) AppendBinary(b []byte) ([]byte, error) { return appendFlowMod(b, 0, f, commandAdd), nil }

// dumpRequest is an ofp_flow_stats_request for the flows whose cookie has the given bits.
func dumpRequest(xid uint32, cookie, mask Cookie) []byte {
	b := append(appendHeader(nil, typeMultipartRequest, xid), 0, 1, 0, 0, 0, 0, 0, 0, allTables, 0, 0, 0)
	b = be.AppendUint32(be.AppendUint32(be.AppendUint32(b, anyPort), anyGroup), 0)
	b = be.AppendUint64(be.AppendUint64(b, uint64(cookie)), uint64(mask))
	return seal(Match{}.append(b), 0)
}

// parseDump appends the ofp_flow_stats of one multipart reply, and reports whether more follow.
func parseDump(entries []Entry, body []byte) (_ []Entry, more bool, err error) {
	const fixedLen = 48
	if len(body) < 8 {
		return nil, false, fmt.Errorf("%w: multipart reply of %d bytes", errMalformed, len(body))
	}
	for b := body[8:]; len(b) > 0; {
		if len(b) < fixedLen || int(be.Uint16(b)) < fixedLen || int(be.Uint16(b)) > len(b) {
			return nil, false, fmt.Errorf("%w: flow entry does not fit in %d bytes", errMalformed, len(b))
		}
		match, instructions, err := parseMatch(b[fixedLen:be.Uint16(b)])
		if err != nil {
			return nil, false, err
		}
		entries = append(entries, Entry{
			Flow: Flow{
				Table: Table(b[2]), Priority: be.Uint16(b[12:]), IdleTimeout: be.Uint16(b[14:]), HardTimeout: be.Uint16(b[16:]),
				Cookie: Cookie(be.Uint64(b[24:])), Match: match, Instructions: Instructions{string(instructions)},
			},
			Seconds: be.Uint32(b[4:]), Packets: be.Uint64(b[32:]), Bytes: be.Uint64(b[40:]),
		})
		b = b[be.Uint16(b):]
	}
	return entries, be.Uint16(body[2:])&1 != 0, nil
}

// monitorRequest asks to hear of every flow that is added, deleted or modified.
func monitorRequest(xid uint32) []byte {
	const addDeleteModify = 2 | 4 | 8
	b := append(appendHeader(nil, typeMultipartRequest, xid), 0xff, 0xff, 0, 0, 0, 0, 0, 0)
	b = be.AppendUint32(be.AppendUint32(be.AppendUint32(b, vendorONF), onfMonitor), xid)
	b = be.AppendUint16(be.AppendUint16(b, addDeleteModify), 0)
	b = append(be.AppendUint32(b, anyPort), allTables, 0, 0, 0)
	return seal(Match{}.append(b), 0)
}

// foreignUpdate reports whether a monitor update may tell of a change that
// another connection made. OVS abbreviates the ones made on this connection.
func foreignUpdate(body []byte) bool {
	const abbreviated, abbreviatedLen = 3, 8
	if len(body) < 16 {
		return true
	}
	for b := body[16:]; len(b) > 0; b = b[abbreviatedLen:] {
		if len(b) < abbreviatedLen || be.Uint16(b[2:]) != abbreviated {
			return true
		}
	}
	return false
}

// appendFlush asks OVS to forget the connections of a zone that addr opened
// (end 0) or accepted (end 1).
func appendFlush(b []byte, xid uint32, zone Zone, protocol uint8, addr netip.Addr, end uint16) []byte {
	const propOriginal, propZone = 0, 2
	start := len(b)
	b = be.AppendUint64(appendVendorHeader(b, xid, vendorNicira, nxFlushTuple), uint64(protocol)<<56)
	b = be.AppendUint32(be.AppendUint16(be.AppendUint16(b, propOriginal), 32), 0)
	mapped := addr.As16()
	b = pad8(append(be.AppendUint16(be.AppendUint16(b, end), 20), mapped[:]...), start)
	b = be.AppendUint16(be.AppendUint16(be.AppendUint16(b, propZone), 6), uint16(zone))
	return seal(pad8(b, start), start)
}

func flushZoneRequest(xid uint32, zone Zone) []byte {
	return seal(be.AppendUint64(appendVendorHeader(nil, xid, vendorNicira, nxFlushZone), uint64(zone)), 0)
}
