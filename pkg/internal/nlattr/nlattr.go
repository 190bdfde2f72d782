// Package nlattr reads and writes netlink attributes, each of which is a length, a kind and a value.
// Unlike package netlink it makes no garbage, which matters with thousands of routes or set elements.
//
// A value that is read shares its memory with the message. A buffer that is written to must have a multiple of four bytes.
package nlattr

import (
	"encoding/binary"
	"iter"

	"golang.org/x/sys/unix"
)

// Start adds the head of an attribute, and returns its offset for End.
func Start(b []byte, kind uint16) (longer []byte, start int) {
	start = len(b)
	b = binary.NativeEndian.AppendUint16(b, 0) // the length
	return binary.NativeEndian.AppendUint16(b, kind), start
}

// End makes the attribute at an offset hold all that follows it, which must be under 64 kB.
func End(b []byte, start int) []byte {
	binary.NativeEndian.PutUint16(b[start:], uint16(len(b)-start))
	return Pad(b)
}

// Pad adds zeros up to a multiple of four bytes.
func Pad(b []byte) []byte {
	for len(b)%unix.NLA_ALIGNTO != 0 {
		b = append(b, 0)
	}
	return b
}

// Append adds a whole attribute.
func Append(b []byte, kind uint16, value []byte) []byte {
	b, start := Start(b, kind)
	return End(append(b, value...), start)
}

// All yields each kind, without its flags, and value. It stops at an attribute that is cut short.
func All(b []byte) iter.Seq2[uint16, []byte] {
	const flags = unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER
	return func(yield func(uint16, []byte) bool) {
		for len(b) >= unix.NLA_HDRLEN {
			length := int(binary.NativeEndian.Uint16(b))
			kind := binary.NativeEndian.Uint16(b[2:]) &^ flags
			if length < unix.NLA_HDRLEN || length > len(b) || !yield(kind, b[unix.NLA_HDRLEN:length]) {
				return
			}
			padded := (length + unix.NLA_ALIGNTO - 1) &^ (unix.NLA_ALIGNTO - 1)
			b = b[min(padded, len(b)):]
		}
	}
}

// Find returns the value of one of the attributes that follow a message's header, or nil.
func Find(message []byte, headerLength int, kind uint16) []byte {
	for k, value := range All(message[min(headerLength, len(message)):]) {
		if k == kind {
			return value
		}
	}
	return nil
}
