package nft

import (
	"encoding/binary"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// headerLength is the size of struct nfgenmsg, with which every message begins.
const headerLength = 4

// header returns a struct nfgenmsg. Only the messages that frame a transaction have a resource id.
func header(family uint8, resourceID uint16) []byte {
	return binary.BigEndian.AppendUint16([]byte{family, unix.NFNETLINK_V0}, resourceID)
}

func messageType(kind uint16) netlink.HeaderType {
	return netlink.HeaderType(unix.NFNL_SUBSYS_NFTABLES<<8 | kind)
}

func attribute(kind uint16, data []byte) []byte {
	encoded, err := netlink.MarshalAttributes([]netlink.Attribute{{Type: kind, Data: data}})
	if err != nil {
		panic(err) // only a value of over 64 kB fails, and changeElements keeps below that
	}
	return encoded
}

func text(kind uint16, value string) []byte {
	return attribute(kind, []byte(value+"\x00"))
}

func number(kind uint16, value uint32) []byte {
	return attribute(kind, binary.BigEndian.AppendUint32(nil, value))
}

func nested(kind uint16, attributes ...[]byte) []byte {
	return attribute(kind|unix.NLA_F_NESTED, slices.Concat(attributes...))
}

// startAttribute adds the head of an attribute, and returns its offset for endAttribute.
// These two and appendText make no garbage, which matters for a table of many elements.
func startAttribute(encoded []byte, kind uint16) (longer []byte, start int) {
	start = len(encoded)
	encoded = binary.NativeEndian.AppendUint16(encoded, 0) // the length
	return binary.NativeEndian.AppendUint16(encoded, kind), start
}

// endAttribute makes the attribute at an offset hold all that follows it.
func endAttribute(encoded []byte, start int) []byte {
	binary.NativeEndian.PutUint16(encoded[start:], uint16(len(encoded)-start))
	return pad(encoded)
}

// pad adds zeros up to a multiple of four bytes, as both attributes and the fields of a key need.
func pad(encoded []byte) []byte {
	for len(encoded)%unix.NLA_ALIGNTO != 0 {
		encoded = append(encoded, 0)
	}
	return encoded
}

func appendText(encoded []byte, kind uint16, value string) []byte {
	encoded, start := startAttribute(encoded, kind)
	encoded = append(encoded, value...)
	encoded = append(encoded, 0)
	return endAttribute(encoded, start)
}

// findAttribute returns the value of one of a message's attributes, or nil.
func findAttribute(message []byte, kind uint16) []byte {
	if len(message) < headerLength {
		return nil
	}
	attributes, err := netlink.NewAttributeDecoder(message[headerLength:])
	if err != nil {
		return nil
	}
	for attributes.Next() {
		if attributes.Type() == kind {
			return attributes.Bytes()
		}
	}
	return nil
}
