package rtable

import (
	"encoding/binary"
	"iter"
	"net/netip"

	"golang.org/x/sys/unix"
)

// These functions make no garbage, unlike package netlink's. Each attribute is a length, a kind and a value.

const numberSize = 4

// appendAttribute takes a value whose length is a multiple of four, and so needs no padding.
func appendAttribute(b []byte, kind uint16, value []byte) []byte {
	b = binary.NativeEndian.AppendUint16(b, uint16(unix.SizeofRtAttr+len(value)))
	b = binary.NativeEndian.AppendUint16(b, kind)
	return append(b, value...)
}

func appendNumber(b []byte, kind uint16, number uint32) []byte {
	var value [numberSize]byte
	binary.NativeEndian.PutUint32(value[:], number)
	return appendAttribute(b, kind, value[:])
}

func appendAddress(b []byte, kind uint16, addr netip.Addr) []byte {
	return appendAttribute(b, kind, addr.AsSlice())
}

// attributes yields each kind and value. It stops at an attribute that is cut short.
func attributes(b []byte) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for len(b) >= unix.SizeofRtAttr {
			length := int(binary.NativeEndian.Uint16(b))
			kind := binary.NativeEndian.Uint16(b[2:]) &^ unix.NLA_F_NESTED
			if length < unix.SizeofRtAttr || length > len(b) || !yield(kind, b[unix.SizeofRtAttr:length]) {
				return
			}
			padded := (length + unix.RTA_ALIGNTO - 1) &^ (unix.RTA_ALIGNTO - 1)
			b = b[min(padded, len(b)):]
		}
	}
}

// numberOf returns 0 for a value of another size.
func numberOf(value []byte) uint32 {
	if len(value) != numberSize {
		return 0
	}
	return binary.NativeEndian.Uint32(value)
}
