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

// Goto is "goto CHAIN".
func Goto(chain *Chain) Expr { return encode(&expr.Verdict{Kind: expr.VerdictGoto, Chain: chain.Name}) }

// Return is "return".
func Return() Expr { return encode(&expr.Verdict{Kind: expr.VerdictReturn}) }

// Reset is "meta l4proto tcp reject with tcp reset". Before routing it needs Linux 5.9, as Reject does.
func Reset() Expr {
	return Protocol(unix.IPPROTO_TCP) + encode(&expr.Reject{Type: unix.NFT_REJECT_TCP_RST})
}

// Reject is "reject", which answers that the port is unreachable.
func Reject() Expr {
	return encode(&expr.Reject{Type: unix.NFT_REJECT_ICMPX_UNREACH, Code: unix.NFT_REJECT_ICMPX_PORT_UNREACH})
}

// NoTrack is "notrack".
func NoTrack() Expr { return encode(&expr.Notrack{}) }

// Count is "counter name NAME", for one of the table's Counters.
func Count(counter string) Expr {
	return encode(&expr.Objref{Type: int(nftables.ObjTypeCounter), Name: counter})
}

// SetTTL is "ip ttl set VALUE" or "ip6 hoplimit set VALUE".
func SetTTL(f Family, value uint8) Expr {
	if f == IPv6 {
		return f.packets() + setHopLimit(value)
	}
	return f.packets() + setIPv4TTL(value)
}

func setHopLimit(value uint8) Expr {
	load := &expr.Immediate{Register: firstRegister, Data: []byte{value}}
	write := &expr.Payload{
		OperationType:  expr.PayloadWrite,
		SourceRegister: firstRegister,
		Base:           expr.PayloadBaseNetworkHeader,
		Offset:         ipv6HopLimitOffset,
		Len:            1,
	}
	return encode(load, write)
}

// setIPv4TTL rewrites the TTL together with the protocol that follows it,
// since the kernel corrects the checksum in 16-bit words.
func setIPv4TTL(value uint8) Expr {
	const wordLength = 2
	read := &expr.Payload{
		DestRegister: firstRegister,
		Base:         expr.PayloadBaseNetworkHeader,
		Offset:       ipv4TTLOffset,
		Len:          wordLength,
	}
	replaceFirstByte := &expr.Bitwise{
		SourceRegister: firstRegister,
		DestRegister:   firstRegister,
		Len:            wordLength,
		Mask:           []byte{0, 0xff},
		Xor:            []byte{value, 0},
	}
	write := &expr.Payload{
		OperationType:  expr.PayloadWrite,
		SourceRegister: firstRegister,
		Base:           expr.PayloadBaseNetworkHeader,
		Offset:         ipv4TTLOffset,
		Len:            wordLength,
		CsumType:       expr.CsumTypeInet,
		CsumOffset:     ipv4ChecksumOffset,
	}
	return encode(read, replaceFirstByte, write)
}

// SourceNAT is "snat to ADDRESS fully-random".
func SourceNAT(addr netip.Addr) Expr {
	load := &expr.Immediate{Register: firstRegister, Data: addr.AsSlice()}
	translate := &expr.NAT{
		Type:        expr.NATTypeSourceNAT,
		Family:      uint32(FamilyOf(addr)),
		RegAddrMin:  firstRegister,
		FullyRandom: true,
	}
	return encode(load, translate)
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
