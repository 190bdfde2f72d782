package nft

import (
	"net"
	"net/netip"

	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// The offsets of fields in the IP headers. In both, the destination follows the source.
const (
	ipv4TTLOffset      = 8
	ipv4ChecksumOffset = 10
	ipv4SourceOffset   = 12
	ipv6HopLimitOffset = 7
	ipv6SourceOffset   = 8
)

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
		return net.IPv4len
	}
	return net.IPv6len
}

// packets matches the packets of the family. It must come before each read of the IP header,
// since the table sees both families.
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
	offset := uint32(ipv6SourceOffset)
	if f == IPv4 {
		offset = ipv4SourceOffset
	}
	if e == Destination {
		offset += f.addressLength()
	}
	return offset
}

func (e End) load(f Family, register uint32) expr.Any {
	return &expr.Payload{
		DestRegister: register,
		Base:         expr.PayloadBaseNetworkHeader,
		Offset:       e.offset(f),
		Len:          f.addressLength(),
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
		SourceRegister: firstRegister,
		SetName:        chains.name,
		DestRegister:   unix.NFT_REG_VERDICT,
		IsDestRegSet:   true,
	}
	return chains.family.packets() + encode(e.load(chains.family, firstRegister), lookup)
}

// PairIn is "ip saddr . ip daddr @SET", for a set of SelfPairs.
func PairIn(set Set) Expr {
	// The two addresses must lie side by side. Seen as 32-bit registers, the first register starts at NFT_REG32_00.
	const registerSize = 4
	f := set.family
	afterSource := unix.NFT_REG32_00 + f.addressLength()/registerSize
	lookup := &expr.Lookup{SourceRegister: firstRegister, SetName: set.name}
	return f.packets() + encode(Source.load(f, firstRegister), Destination.load(f, afterSource), lookup)
}
