package nft

import (
	"encoding/binary"
	"net/netip"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/internal/nlattr"
)

// Map is a set or map of one family, in a table that an Editor keeps. Unlike a Set, it does not hold its elements.
type Map struct {
	name   string
	family Family
	kind   mapKind
}

type mapKind uint8

const (
	kindTargets mapKind = iota
	kindTargetChains
	kindTargetEndpoints
	kindClients
	// kindSources is for the limits of a LogChain.
	kindSources
)

// Target is the address, port and protocol that a packet is sent to.
type Target struct {
	Address  netip.AddrPort
	Protocol uint8
}

// Targets returns a set of targets.
func Targets(name string, family Family) Map { return newMap(name, family, kindTargets) }

// TargetChains returns a map from targets to the chains to jump to. Whenever one is added, the kernel checks them all.
func TargetChains(name string, family Family) Map { return newMap(name, family, kindTargetChains) }

// TargetEndpoints returns a map from a target and an index to an address and port.
func TargetEndpoints(name string, family Family) Map {
	return newMap(name, family, kindTargetEndpoints)
}

// Clients returns a set of up to 65,535 source addresses, which rules add and time removes.
func Clients(name string, family Family) Map { return newMap(name, family, kindClients) }

func newMap(name string, family Family, kind mapKind) Map {
	return Map{name: family.setName(name), family: family, kind: kind}
}

// definition returns the attributes that say what the map holds.
func (m Map) definition() [][]byte {
	address := nftables.TypeIP6Addr
	if m.family == IPv4 {
		address = nftables.TypeIPAddr
	}
	target := []nftables.SetDatatype{address, nftables.TypeInetProto, nftables.TypeInetService}
	key := nftables.MustConcatSetType(target...)
	var attributes [][]byte
	switch m.kind {
	case kindTargetChains:
		attributes = append(attributes,
			number(unix.NFTA_SET_FLAGS, unix.NFT_SET_MAP),
			number(unix.NFTA_SET_DATA_TYPE, unix.NFT_DATA_VERDICT))
	case kindTargetEndpoints:
		// The index poses as a mark, since nft knows the length of a plain integer only from user data.
		key = nftables.MustConcatSetType(append(target, nftables.TypeMark)...)
		endpoint := nftables.MustConcatSetType(address, nftables.TypeInetService)
		attributes = append(attributes,
			number(unix.NFTA_SET_FLAGS, unix.NFT_SET_MAP),
			number(unix.NFTA_SET_DATA_TYPE, endpoint.GetNFTMagic()),
			number(unix.NFTA_SET_DATA_LEN, endpoint.Bytes))
	case kindClients:
		// The kernel would walk each set every second, to free what has expired.
		const sweepMilliseconds = 60_000
		key = address
		attributes = append(attributes,
			number(unix.NFTA_SET_FLAGS, unix.NFT_SET_TIMEOUT|unix.NFT_SET_EVAL),
			number(unix.NFTA_SET_GC_INTERVAL, sweepMilliseconds))
	case kindSources:
		key = address
		attributes = append(attributes,
			number(unix.NFTA_SET_FLAGS, unix.NFT_SET_TIMEOUT|unix.NFT_SET_EVAL),
			nested(unix.NFTA_SET_DESC, number(unix.NFTA_SET_DESC_SIZE, mostSources)))
	}
	return append(attributes, number(unix.NFTA_SET_KEY_TYPE, key.GetNFTMagic()), number(unix.NFTA_SET_KEY_LEN, key.Bytes))
}

// Element is an entry of a Map. Equal values are the same entry.
type Element struct {
	Map    Map
	Target Target
	// Chain is for TargetChains.
	Chain string
	// Index and Endpoint are for TargetEndpoints.
	Index    uint32
	Endpoint netip.AddrPort
}

func (e Element) appendKey(encoded []byte) []byte {
	encoded, key := nlattr.Start(encoded, unix.NFTA_SET_ELEM_KEY|unix.NLA_F_NESTED)
	encoded, value := nlattr.Start(encoded, unix.NFTA_DATA_VALUE)
	encoded = appendAddress(encoded, e.Target.Address.Addr())
	encoded = nlattr.Pad(append(encoded, e.Target.Protocol))
	encoded = appendPort(encoded, e.Target.Address.Port())
	if e.Map.kind == kindTargetEndpoints {
		encoded = binary.NativeEndian.AppendUint32(encoded, e.Index)
	}
	encoded = nlattr.End(encoded, value)
	return nlattr.End(encoded, key)
}

// appendData adds what the key leads to, if anything.
func (e Element) appendData(encoded []byte) []byte {
	switch e.Map.kind {
	case kindTargetChains:
		code := int32(unix.NFT_JUMP) // a negative constant cannot be converted to uint32 directly
		verdict := nested(unix.NFTA_DATA_VERDICT,
			number(unix.NFTA_VERDICT_CODE, uint32(code)),
			text(unix.NFTA_VERDICT_CHAIN, e.Chain))
		return append(encoded, nested(unix.NFTA_SET_ELEM_DATA, verdict)...)
	case kindTargetEndpoints:
		encoded, data := nlattr.Start(encoded, unix.NFTA_SET_ELEM_DATA|unix.NLA_F_NESTED)
		encoded, value := nlattr.Start(encoded, unix.NFTA_DATA_VALUE)
		encoded = appendAddress(encoded, e.Endpoint.Addr())
		encoded = appendPort(encoded, e.Endpoint.Port())
		encoded = nlattr.End(encoded, value)
		return nlattr.End(encoded, data)
	}
	return encoded
}

func appendAddress(encoded []byte, addr netip.Addr) []byte {
	if addr.Is4() {
		short := addr.As4()
		return append(encoded, short[:]...)
	}
	long := addr.As16()
	return append(encoded, long[:]...)
}

func appendPort(encoded []byte, port uint16) []byte {
	return nlattr.Pad(binary.BigEndian.AppendUint16(encoded, port))
}
