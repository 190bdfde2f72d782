package nft

import (
	"encoding/binary"
	"net/netip"
	"strings"

	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// Expr is a match or a statement, in the kernel's encoding. Each function below gives
// its text in the syntax of nft. The empty Expr matches every packet.
type Expr string

// All joins matches and statements.
func All(parts ...Expr) (joined Expr) {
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

func encode(expressions ...expr.Any) (encoded Expr) {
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

func compare(op Op, value []byte) expr.Any {
	return &expr.Cmp{Op: op, Register: firstRegister, Data: value}
}

func mask(bits []byte) expr.Any {
	return &expr.Bitwise{
		SourceRegister: firstRegister, DestRegister: firstRegister,
		Len: uint32(len(bits)), Mask: bits, Xor: make([]byte, len(bits)),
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
	const offset, length = 2, 2
	if first == last {
		return encode(transportHeader(offset, length), compare(Is, port(first)))
	}
	return encode(transportHeader(offset, length), compare(expr.CmpOpGte, port(first)), compare(expr.CmpOpLte, port(last)))
}

// ICMPType is "icmp type NUMBER", or the same of ICMPv6. It must follow a Protocol.
func ICMPType(number uint8) Expr {
	return encode(transportHeader(0, 1), compare(Is, []byte{number}))
}

// LocalSource is "fib saddr type local".
func LocalSource() Expr {
	lookup := &expr.Fib{Register: firstRegister, FlagSADDR: true, ResultADDRTYPE: true}
	return encode(lookup, compare(Is, hostOrder(unix.RTN_LOCAL)))
}

func conntrackBit(key expr.CtKey, bit uint32) Expr {
	return encode(&expr.Ct{Key: key, Register: firstRegister}, mask(hostOrder(bit)), compare(IsNot, hostOrder(0)))
}

// Invalid is "ct state invalid".
func Invalid() Expr { return conntrackBit(expr.CtKeySTATE, expr.CtStateBitINVALID) }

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

// Family is an address family.
type Family uint8

// The families.
const (
	IPv4 Family = unix.NFPROTO_IPV4
	IPv6 Family = unix.NFPROTO_IPV6
)

// FamilyOf returns an address's family.
func FamilyOf(addr netip.Addr) Family {
	if addr.Is4() {
		return IPv4
	}
	return IPv6
}

// String returns the family's name in nft.
func (f Family) String() string {
	if f == IPv4 {
		return "ip"
	}
	return "ip6"
}

// addressLength is in bytes.
func (f Family) addressLength() uint32 {
	if f == IPv4 {
		return 4
	}
	return 16
}

// packets must come before each look at the IP header, since the table sees both families.
func (f Family) packets() Expr {
	return encode(meta(expr.MetaKeyNFPROTO), compare(Is, []byte{byte(f)}))
}

// End is one of a packet's two addresses.
type End uint32

// The ends, in the order of the IP header.
const (
	Source End = iota
	Destination
)

func (e End) offset(f Family) uint32 {
	sourceOffset := uint32(8)
	if f == IPv4 {
		sourceOffset = 12
	}
	return sourceOffset + uint32(e)*f.addressLength()
}

func (e End) load(f Family, register uint32) expr.Any {
	return &expr.Payload{
		DestRegister: register, Base: expr.PayloadBaseNetworkHeader, Offset: e.offset(f), Len: f.addressLength(),
	}
}

// Address is "ip saddr ADDRESS", or the same of the destination.
func (e End) Address(addr netip.Addr) Expr {
	f := FamilyOf(addr)
	return f.packets() + encode(e.load(f, firstRegister), compare(Is, addr.AsSlice()))
}

// Prefix is "ip saddr PREFIX", or the same of the destination.
func (e End) Prefix(op Op, prefix netip.Prefix) Expr {
	f := FamilyOf(prefix.Addr())
	network := netipx.PrefixIPNet(prefix.Masked())
	return f.packets() + encode(e.load(f, firstRegister), mask(network.Mask), compare(op, network.IP))
}

// Set is "ip saddr @SET", or the same of the destination, for a set of Ranges.
func (e End) Set(op Op, set Set) Expr {
	lookup := &expr.Lookup{SourceRegister: firstRegister, SetName: set.name, Invert: op == IsNot}
	return set.family.packets() + encode(e.load(set.family, firstRegister), lookup)
}

// Dispatch is "ip saddr vmap @MAP", or the same of the destination, for a ChainMap.
func (e End) Dispatch(chains Set) Expr {
	lookup := &expr.Lookup{
		SourceRegister: firstRegister, SetName: chains.name, DestRegister: unix.NFT_REG_VERDICT, IsDestRegSet: true,
	}
	return chains.family.packets() + encode(e.load(chains.family, firstRegister), lookup)
}

// PairIn is "ip saddr . ip daddr @SET", for a set of SelfPairs.
func PairIn(set Set) Expr {
	// The two addresses must lie side by side. Seen as 32-bit registers, the first register starts at NFT_REG32_00.
	f := set.family
	next := unix.NFT_REG32_00 + f.addressLength()/4
	lookup := &expr.Lookup{SourceRegister: firstRegister, SetName: set.name}
	return f.packets() + encode(Source.load(f, firstRegister), Destination.load(f, next), lookup)
}
