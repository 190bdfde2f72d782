package nft

import (
	"encoding/binary"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Expr is a match or a statement, in the kernel's encoding. The comment of each function that
// makes one gives its text in the syntax of nft. The empty Expr matches every packet.
type Expr string

// All joins matches and statements.
func All(parts ...Expr) Expr {
	var joined Expr
	for _, part := range parts {
		joined += part
	}
	return joined
}

// The registers that hold a value between two expressions. Each has room for an IPv6 address.
const (
	firstRegister  = unix.NFT_REG_1
	secondRegister = unix.NFT_REG_2
)

func encode(expressions ...expr.Any) Expr {
	var encoded Expr
	for _, e := range expressions {
		data, err := expr.Marshal(unix.NFPROTO_INET, e)
		if err != nil {
			panic(err) // only a value of over 64 kB fails, and ours are addresses and names
		}
		encoded += Expr(nested(unix.NFTA_LIST_ELEM, data))
	}
	return encoded
}

// Op is a comparison.
type Op = expr.CmpOp

// The comparisons.
const (
	Is    = expr.CmpOpEq
	IsNot = expr.CmpOpNeq
)

// compare, mask and meta all work on the first register.
func compare(op Op, value []byte) expr.Any {
	return &expr.Cmp{Op: op, Register: firstRegister, Data: value}
}

func mask(bits []byte) expr.Any {
	return &expr.Bitwise{
		SourceRegister: firstRegister,
		DestRegister:   firstRegister,
		Len:            uint32(len(bits)),
		Mask:           bits,
		Xor:            make([]byte, len(bits)),
	}
}

func meta(key expr.MetaKey) expr.Any { return &expr.Meta{Key: key, Register: firstRegister} }

func hostOrder(value uint32) []byte { return binary.NativeEndian.AppendUint32(nil, value) }

func port(value uint16) []byte { return binary.BigEndian.AppendUint16(nil, value) }

// linkName encodes a name, or the start of names if it ends in "*".
func linkName(name string) []byte {
	if start, isWildcard := strings.CutSuffix(name, "*"); isWildcard {
		return []byte(start)
	}
	padded := make([]byte, unix.IFNAMSIZ)
	copy(padded, name)
	return padded
}

// InLink is "iifname NAME".
func InLink(op Op, name string) Expr {
	return encode(meta(expr.MetaKeyIIFNAME), compare(op, linkName(name)))
}

// OutLink is "oifname NAME".
func OutLink(op Op, name string) Expr {
	return encode(meta(expr.MetaKeyOIFNAME), compare(op, linkName(name)))
}

// Protocol is "meta l4proto NUMBER".
func Protocol(number uint8) Expr {
	return encode(meta(expr.MetaKeyL4PROTO), compare(Is, []byte{number}))
}

func transportHeader(offset, length uint32) expr.Any {
	return &expr.Payload{DestRegister: firstRegister, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: length}
}

// DestinationPorts is "th dport FIRST-LAST". It must follow a Protocol.
func DestinationPorts(first, last uint16) Expr {
	const (
		portOffset = 2
		portLength = 2
	)
	load := transportHeader(portOffset, portLength)
	if first == last {
		return encode(load, compare(Is, port(first)))
	}
	return encode(load, compare(expr.CmpOpGte, port(first)), compare(expr.CmpOpLte, port(last)))
}

// ICMPType is "icmp type NUMBER", or the same of ICMPv6. It must follow a Protocol.
func ICMPType(number uint8) Expr {
	const (
		typeOffset = 0
		typeLength = 1
	)
	return encode(transportHeader(typeOffset, typeLength), compare(Is, []byte{number}))
}

// LocalSource is "fib saddr type local".
func LocalSource() Expr {
	lookup := &expr.Fib{Register: firstRegister, FlagSADDR: true, ResultADDRTYPE: true}
	return encode(lookup, compare(Is, hostOrder(unix.RTN_LOCAL)))
}

// LocalDestination is "fib daddr type local".
func LocalDestination() Expr {
	lookup := &expr.Fib{Register: firstRegister, FlagDADDR: true, ResultADDRTYPE: true}
	return encode(lookup, compare(Is, hostOrder(unix.RTN_LOCAL)))
}

// SourceMAC is "ether saddr MAC".
func SourceMAC(mac [6]byte) Expr {
	const sourceOffset, length = 6, 6
	ethernet := binary.NativeEndian.AppendUint16(nil, unix.ARPHRD_ETHER)
	load := &expr.Payload{DestRegister: firstRegister, Base: expr.PayloadBaseLLHeader, Offset: sourceOffset, Len: length}
	return encode(meta(expr.MetaKeyIIFTYPE), compare(Is, ethernet), load, compare(Is, mac[:]))
}

// conntrackBit matches the packets that have a bit set in one of conntrack's fields.
func conntrackBit(key expr.CtKey, bit uint32) Expr {
	load := &expr.Ct{Key: key, Register: firstRegister}
	return encode(load, mask(hostOrder(bit)), compare(IsNot, hostOrder(0)))
}

// Invalid is "ct state invalid".
func Invalid() Expr { return conntrackBit(expr.CtKeySTATE, expr.CtStateBitINVALID) }

// Established is "ct state established".
func Established() Expr { return conntrackBit(expr.CtKeySTATE, expr.CtStateBitESTABLISHED) }

// Related is "ct state related".
func Related() Expr { return conntrackBit(expr.CtKeySTATE, expr.CtStateBitRELATED) }

// SourceTranslated is "ct status snat".
func SourceTranslated() Expr {
	const sourceNAT = 1 << 4 // IPS_SRC_NAT
	return conntrackBit(expr.CtKeySTATUS, sourceNAT)
}

// DestinationTranslated is "ct status dnat".
func DestinationTranslated() Expr {
	const destinationNAT = 1 << 5 // IPS_DST_NAT
	return conntrackBit(expr.CtKeySTATUS, destinationNAT)
}

// Reply is "ct direction reply".
func Reply() Expr {
	const reply = 1 // IP_CT_DIR_REPLY
	return encode(&expr.Ct{Key: expr.CtKeyDIRECTION, Register: firstRegister}, compare(Is, []byte{reply}))
}
