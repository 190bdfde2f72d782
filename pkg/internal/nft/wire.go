package nft

import (
	"encoding/binary"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/internal/nlattr"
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

func appendText(encoded []byte, kind uint16, value string) []byte {
	encoded, start := nlattr.Start(encoded, kind)
	encoded = append(encoded, value...)
	encoded = append(encoded, 0)
	return nlattr.End(encoded, start)
}

// findAttribute returns the value of one of a message's attributes, or nil.
func findAttribute(message []byte, kind uint16) []byte {
	return nlattr.Find(message, headerLength, kind)
}
