package openflow

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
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

// readMessage needs a reader whose buffer holds twice maxMessage bytes.
func readMessage(r *bufio.Reader) (message, error) {
	header, err := r.Peek(headerLen)
	if err != nil {
		return message{}, err
	}
	length := int(be.Uint16(header[2:]))
	if header[0] == version && messageType(header[1]) == typePacketIn {
		length = packetInLength(r, length)
	}
	if length < headerLen {
		return message{}, fmt.Errorf("%w: length %d", errMalformed, length)
	}
	b, err := r.Peek(length)
	if err != nil {
		return message{}, err
	}
	m := message{version: b[0], kind: messageType(b[1]), xid: be.Uint32(b[4:]), body: b[headerLen:]}
	_, err = r.Discard(length)
	return m, err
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
	start := len(b)
	b = appendHeader(b, kind, xid)
	return seal(append(b, body...), start)
}

func appendVendorHeader(b []byte, xid, vendor, subtype uint32) []byte {
	b = appendHeader(b, typeVendor, xid)
	b = be.AppendUint32(b, vendor)
	return be.AppendUint32(b, subtype)
}

// The types of multipart message.
const (
	multipartFlows       = 1
	multipartMeterStats  = 9
	multipartMeterConfig = 10
	multipartVendor      = 0xffff

	multipartHeaderLen = 8
)

// appendMultipartHeader starts a request for a list; seal fills in its length.
func appendMultipartHeader(b []byte, xid uint32, kind uint16) []byte {
	b = appendHeader(b, typeMultipartRequest, xid)
	b = be.AppendUint16(b, kind)
	b = be.AppendUint16(b, 0)    // flags
	return be.AppendUint32(b, 0) // padding
}

// splitMultipart returns the entries in the body of a reply, and whether more replies follow.
func splitMultipart(body []byte) (entries []byte, more bool, err error) {
	const flagMore = 1
	if len(body) < multipartHeaderLen {
		return nil, false, fmt.Errorf("%w: multipart reply of %d bytes", errMalformed, len(body))
	}
	return body[multipartHeaderLen:], be.Uint16(body[2:])&flagMore != 0, nil
}

// appendBarrier follows requests of which only a failure is answered. Its reply shows their success.
func appendBarrier(b []byte, xid uint32) []byte {
	return appendMessage(b, typeBarrierRequest, xid, nil)
}
