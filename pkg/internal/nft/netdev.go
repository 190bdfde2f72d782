package nft

import (
	"encoding/binary"
	"net/netip"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// A table of the netdev family sees the frames of one device before the host's IP stack does, and can pass
// them on to another device. Matches on addresses need the functions of this file there.

// NetdevKeeper is Keeper for a table of that family.
func (c *Conn) NetdevKeeper(table string, changed func()) *Keeper {
	return c.keeper(netdev(table), changed)
}

// VerifyNetdev is Verify for such a table.
func VerifyNetdev(table string) error { return verify(netdev(table)) }

func netdev(name string) *nftables.Table {
	return &nftables.Table{Name: name, Family: nftables.TableFamilyNetdev}
}

// Ingress returns the hook for the frames that a device receives. It comes after other programs' filters.
func Ingress(device string) Hook {
	const priority = 1000
	return Hook{Type: nftables.ChainTypeFilter, Number: *nftables.ChainHookIngress, Priority: priority, Device: device}
}

// frames is "meta protocol ip" or "meta protocol ip6".
func (f Family) frames() Expr {
	protocol := uint16(unix.ETH_P_IPV6)
	if f == IPv4 {
		protocol = unix.ETH_P_IP
	}
	return encode(meta(expr.MetaKeyPROTOCOL), compare(Is, binary.BigEndian.AppendUint16(nil, protocol)))
}

// FramePrefix is Prefix for frames.
func (e End) FramePrefix(prefix netip.Prefix) Expr {
	f := FamilyOf(prefix.Addr())
	network := netipx.PrefixIPNet(prefix.Masked())
	return f.frames() + encode(e.load(f, firstRegister), mask(network.Mask), compare(Is, network.IP))
}

// FrameSet is Set for frames.
func (e End) FrameSet(set Set) Expr {
	lookup := &expr.Lookup{SourceRegister: firstRegister, SetName: set.name}
	return set.family.frames() + encode(e.load(set.family, firstRegister), lookup)
}

// ToOwnMAC is "meta pkttype host".
func ToOwnMAC() Expr { return encode(meta(expr.MetaKeyPKTTYPE), compare(Is, []byte{unix.PACKET_HOST})) }

// The attributes of the fwd expression, which the library lacks.
const (
	forwardDevice  = 1 // NFTA_FWD_SREG_DEV
	forwardAddress = 2 // NFTA_FWD_SREG_ADDR
	forwardFamily  = 3 // NFTA_FWD_NFPROTO
)

// Forward is "fwd to DEVICE", which sends the frame as it is.
func Forward(deviceIndex int) Expr { return forward(deviceIndex) }

// ForwardVia is "fwd ip to ADDRESS device DEVICE". It lowers the TTL, and gives the packet whatever header the device needs.
func ForwardVia(nextHop netip.Addr, deviceIndex int) Expr {
	f := FamilyOf(nextHop)
	load := encode(&expr.Immediate{Register: secondRegister, Data: nextHop.AsSlice()})
	return f.frames() + load + forward(deviceIndex, number(forwardAddress, secondRegister), number(forwardFamily, uint32(f)))
}

func forward(deviceIndex int, more ...[]byte) Expr {
	load := encode(&expr.Immediate{Register: firstRegister, Data: hostOrder(uint32(deviceIndex))})
	attributes := append([][]byte{number(forwardDevice, firstRegister)}, more...)
	return load + Expr(nested(unix.NFTA_LIST_ELEM, text(unix.NFTA_EXPR_NAME, "fwd"), nested(unix.NFTA_EXPR_DATA, attributes...)))
}
