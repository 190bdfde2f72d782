package nft

import (
	"net/netip"
	"time"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// The fields of a key or of a map's result lie side by side in 32-bit registers, from the start of the first register on.
// fieldAfterAddress returns the register of one that follows an address, counting from 0.
func (f Family) fieldAfterAddress(field uint32) uint32 {
	const registerSize = 4
	return unix.NFT_REG32_00 + f.addressLength()/registerSize + field
}

// The fields that follow the address in a key.
const (
	protocolField = iota
	portField
	indexField
)

// loadTarget is "ip daddr . meta l4proto . th dport".
func (f Family) loadTarget() Expr {
	const (
		portOffset = 2
		portLength = 2
	)
	protocol := &expr.Meta{Key: expr.MetaKeyL4PROTO, Register: f.fieldAfterAddress(protocolField)}
	port := &expr.Payload{
		DestRegister: f.fieldAfterAddress(portField),
		Base:         expr.PayloadBaseTransportHeader,
		Offset:       portOffset,
		Len:          portLength,
	}
	return f.packets() + encode(Destination.load(f, firstRegister), protocol, port)
}

// loadOriginal reads a field of a connection's first packet. The library gives some keys no direction.
func loadOriginal(key, register uint32) Expr {
	const original = 0 // IP_CT_DIR_ORIGINAL
	return Expr(nested(unix.NFTA_LIST_ELEM,
		text(unix.NFTA_EXPR_NAME, "ct"),
		nested(unix.NFTA_EXPR_DATA,
			number(unix.NFTA_CT_KEY, key),
			number(unix.NFTA_CT_DREG, register),
			attribute(unix.NFTA_CT_DIRECTION, []byte{original}))))
}

// TargetIn is "ip daddr . meta l4proto . th dport @SET", for a set of Targets.
func TargetIn(set Map) Expr {
	return set.family.loadTarget() + encode(&expr.Lookup{SourceRegister: firstRegister, SetName: set.name})
}

// OriginalTargetIn is "ct original ip daddr . meta l4proto . ct original proto-dst @SET", for a set of Targets.
func OriginalTargetIn(set Map) Expr {
	f := set.family
	addressKey := uint32(unix.NFT_CT_DST_IP6)
	if f == IPv4 {
		addressKey = unix.NFT_CT_DST_IP
	}
	return All(
		f.packets(),
		loadOriginal(addressKey, firstRegister),
		encode(&expr.Meta{Key: expr.MetaKeyL4PROTO, Register: f.fieldAfterAddress(protocolField)}),
		loadOriginal(unix.NFT_CT_PROTO_DST, f.fieldAfterAddress(portField)),
		encode(&expr.Lookup{SourceRegister: firstRegister, SetName: set.name}))
}

// JumpByTarget is "ip daddr . meta l4proto . th dport vmap @MAP", for a map of TargetChains.
func JumpByTarget(chains Map) Expr {
	lookup := &expr.Lookup{
		SourceRegister: firstRegister,
		SetName:        chains.name,
		DestRegister:   unix.NFT_REG_VERDICT,
		IsDestRegSet:   true,
	}
	return chains.family.loadTarget() + encode(lookup)
}

// RandomDestinationNAT is "dnat to ip daddr . meta l4proto . th dport . numgen random mod INDEXES map @MAP",
// for a map of TargetEndpoints. If the map lacks the index that is drawn, the packet goes on to the next rule.
func RandomDestinationNAT(endpoints Map, indexes uint32) Expr {
	f := endpoints.family
	draw := &expr.Numgen{Register: f.fieldAfterAddress(indexField), Type: unix.NFT_NG_RANDOM, Modulus: indexes}
	lookup := &expr.Lookup{
		SourceRegister: firstRegister,
		SetName:        endpoints.name,
		DestRegister:   firstRegister,
		IsDestRegSet:   true,
	}
	return f.loadTarget() + encode(draw, lookup, destinationNAT(f, f.fieldAfterAddress(0)))
}

// DestinationNAT is "dnat to ADDRESS:PORT".
func DestinationNAT(to netip.AddrPort) Expr {
	return encode(
		&expr.Immediate{Register: firstRegister, Data: to.Addr().AsSlice()},
		&expr.Immediate{Register: secondRegister, Data: port(to.Port())},
		destinationNAT(FamilyOf(to.Addr()), secondRegister))
}

// destinationNAT takes the address from the first register.
func destinationNAT(f Family, portRegister uint32) expr.Any {
	return &expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(f), RegAddrMin: firstRegister, RegProtoMin: portRegister}
}

// OneIn is "numgen random mod COUNT 0".
func OneIn(count uint32) Expr {
	return encode(&expr.Numgen{Register: firstRegister, Type: unix.NFT_NG_RANDOM, Modulus: count}, compare(Is, hostOrder(0)))
}

// SourceIn is "ip saddr @SET", for a set of Clients.
func SourceIn(clients Map) Expr {
	lookup := &expr.Lookup{SourceRegister: firstRegister, SetName: clients.name}
	return clients.family.packets() + encode(Source.load(clients.family, firstRegister), lookup)
}

// RememberSource is "update @SET { ip saddr timeout TIME }", for a set of Clients.
// If the set is full, the packet goes on to the next rule.
func RememberSource(clients Map, timeout time.Duration) Expr {
	update := &expr.Dynset{
		SrcRegKey: firstRegister,
		SetName:   clients.name,
		Operation: unix.NFT_DYNSET_OP_UPDATE,
		Timeout:   timeout,
	}
	return clients.family.packets() + encode(Source.load(clients.family, firstRegister), update)
}
