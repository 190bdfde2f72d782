package nft

import (
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// Accept is "accept".
func Accept() Expr { return encode(&expr.Verdict{Kind: expr.VerdictAccept}) }

// Drop is "drop".
func Drop() Expr { return encode(&expr.Verdict{Kind: expr.VerdictDrop}) }

// Jump is "jump CHAIN".
func Jump(chain *Chain) Expr { return encode(&expr.Verdict{Kind: expr.VerdictJump, Chain: chain.Name}) }

// NoTrack is "notrack".
func NoTrack() Expr { return encode(&expr.Notrack{}) }

// Count is "counter name NAME", for one of the table's Counters.
func Count(counter string) Expr {
	return encode(&expr.Objref{Type: int(nftables.ObjTypeCounter), Name: counter})
}

// SetTTL is "ip ttl set VALUE" or "ip6 hoplimit set VALUE".
func SetTTL(f Family, value uint8) Expr {
	const hopLimitOffset, ttlOffset, checksumOffset = 7, 8, 10
	write := &expr.Payload{OperationType: expr.PayloadWrite, SourceRegister: firstRegister, Base: expr.PayloadBaseNetworkHeader}
	if f == IPv6 {
		write.Offset = hopLimitOffset
		write.Len = 1
		return f.packets() + encode(&expr.Immediate{Register: firstRegister, Data: []byte{value}}, write)
	}
	// The kernel corrects the checksum in 16-bit words, so the TTL is written with the protocol that follows it.
	read := &expr.Payload{DestRegister: firstRegister, Base: expr.PayloadBaseNetworkHeader, Offset: ttlOffset, Len: 2}
	change := &expr.Bitwise{
		SourceRegister: firstRegister, DestRegister: firstRegister, Len: 2, Mask: []byte{0, 0xff}, Xor: []byte{value, 0},
	}
	write.Offset = ttlOffset
	write.Len = 2
	write.CsumType = expr.CsumTypeInet
	write.CsumOffset = checksumOffset
	return f.packets() + encode(read, change, write)
}

// SourceNAT is "snat to ADDRESS fully-random".
func SourceNAT(addr netip.Addr) Expr {
	translate := &expr.NAT{Type: expr.NATTypeSourceNAT, Family: uint32(FamilyOf(addr)), RegAddrMin: firstRegister, FullyRandom: true}
	return encode(&expr.Immediate{Register: firstRegister, Data: addr.AsSlice()}, translate)
}

// Masquerade is "masquerade", and with random set "masquerade fully-random".
func Masquerade(random bool) Expr { return encode(&expr.Masq{FullyRandom: random}) }

// MasqueradeToPorts is "masquerade to :FIRST-LAST", and takes random like Masquerade. It must follow a Protocol.
func MasqueradeToPorts(first, last uint16, random bool) Expr {
	flags := uint32(unix.NF_NAT_RANGE_PROTO_SPECIFIED)
	if random {
		flags |= unix.NF_NAT_RANGE_PROTO_RANDOM_FULLY
	}
	ports := encode(
		&expr.Immediate{Register: firstRegister, Data: port(first)},
		&expr.Immediate{Register: secondRegister, Data: port(last)})
	// This is encoded here, since expr.Masq leaves out its flags when it has ports.
	masquerade := nested(unix.NFTA_LIST_ELEM,
		text(unix.NFTA_EXPR_NAME, "masq"),
		nested(unix.NFTA_EXPR_DATA,
			number(unix.NFTA_MASQ_FLAGS, flags),
			number(unix.NFTA_MASQ_REG_PROTO_MIN, firstRegister),
			number(unix.NFTA_MASQ_REG_PROTO_MAX, secondRegister)))
	return ports + Expr(masquerade)
}
