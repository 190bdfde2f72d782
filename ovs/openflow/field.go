package openflow

import (
	"cmp"
	"fmt"
	"net"
)

// Field is a packet or metadata field. Its value is the field's OXM header
// without a mask: class, field number and size in bytes.
type Field uint32

const (
	classLegacy       = 0x0000 << 16
	classNicira       = 0x0001 << 16
	classBasic        = 0x8000 << 16
	classExperimenter = 0xffff << 16

	hasMask = 1 << 8
)

// The fields that this package can name.
const (
	InPort   Field = classBasic | 0<<9 | 4
	Metadata Field = classBasic | 2<<9 | 8
	EthDst   Field = classBasic | 3<<9 | 6
	EthSrc   Field = classBasic | 4<<9 | 6
	EthType  Field = classBasic | 5<<9 | 2
	IPProto  Field = classBasic | 10<<9 | 1
	IPv4Src  Field = classBasic | 11<<9 | 4
	IPv4Dst  Field = classBasic | 12<<9 | 4
	TCPSrc   Field = classBasic | 13<<9 | 2
	TCPDst   Field = classBasic | 14<<9 | 2
	UDPSrc   Field = classBasic | 15<<9 | 2
	UDPDst   Field = classBasic | 16<<9 | 2
	SCTPSrc  Field = classBasic | 17<<9 | 2
	SCTPDst  Field = classBasic | 18<<9 | 2
	ARPOp    Field = classBasic | 21<<9 | 2
	ARPSpa   Field = classBasic | 22<<9 | 4
	ARPTpa   Field = classBasic | 23<<9 | 4
	ARPSha   Field = classBasic | 24<<9 | 6
	ARPTha   Field = classBasic | 25<<9 | 6
	IPv6Src  Field = classBasic | 26<<9 | 16
	IPv6Dst  Field = classBasic | 27<<9 | 16
	TunID    Field = classBasic | 38<<9 | 8

	Reg0       Field = classNicira | 0<<9 | 4
	Reg1       Field = classNicira | 1<<9 | 4
	Reg2       Field = classNicira | 2<<9 | 4
	Reg3       Field = classNicira | 3<<9 | 4
	Reg4       Field = classNicira | 4<<9 | 4
	Reg5       Field = classNicira | 5<<9 | 4
	Reg6       Field = classNicira | 6<<9 | 4
	Reg7       Field = classNicira | 7<<9 | 4
	Reg8       Field = classNicira | 8<<9 | 4
	Reg9       Field = classNicira | 9<<9 | 4
	Reg10      Field = classNicira | 10<<9 | 4
	Reg11      Field = classNicira | 11<<9 | 4
	Reg12      Field = classNicira | 12<<9 | 4
	Reg13      Field = classNicira | 13<<9 | 4
	Reg14      Field = classNicira | 14<<9 | 4
	Reg15      Field = classNicira | 15<<9 | 4
	IPFrag     Field = classNicira | 26<<9 | 1
	IPTTL      Field = classNicira | 29<<9 | 1
	ConjID     Field = classNicira | 37<<9 | 4
	TunIPv4Src Field = classNicira | 31<<9 | 4
	TunIPv4Dst Field = classNicira | 32<<9 | 4
	PktMark    Field = classNicira | 33<<9 | 4
	CTState    Field = classNicira | 105<<9 | 4
	CTMark     Field = classNicira | 107<<9 | 4
	TunIPv6Src Field = classNicira | 109<<9 | 16
	TunIPv6Dst Field = classNicira | 110<<9 | 16

	// These are the destination of a connection's first packet, as it was sent. A PacketIn has them.
	CTIPv4Dst Field = classNicira | 121<<9 | 4
	CTIPv6Dst Field = classNicira | 123<<9 | 16
	CTPortDst Field = classNicira | 125<<9 | 2

	// TCPFlags is an ONF extension in OpenFlow 1.3.
	TCPFlags Field = classExperimenter | 42<<9 | 2
)

// Values of EthType.
const (
	EthTypeIPv4 = 0x0800
	EthTypeARP  = 0x0806
	EthTypeIPv6 = 0x86dd
)

// Bits of CTState.
const (
	CTNew = 1 << iota
	CTEstablished
	CTRelated
	CTReply
	CTInvalid
	CTTracked
	CTSourceNAT
	CTDestinationNAT
)

// LaterFragment matches the fragments that lack a transport header.
func LaterFragment() Term {
	const isFragment, isLater = 1, 2
	return IPFrag.Is(isFragment | isLater)
}

// AnyFragment matches all fragments.
func AnyFragment() Term {
	const isFragment = 1
	return IPFrag.Masked(isFragment, isFragment)
}

// NoFragment matches the packets that are whole.
func NoFragment() Term { return IPFrag.Is(0) }

// notation is the way ovs-ofctl writes a field's value.
type notation uint8

const (
	asHex notation = iota
	asDecimal
	asPort
	asMAC
	asAddress
	asCTState
	asFragment
)

type fieldInfo struct {
	name     string
	notation notation
	// legacy is the header that OVS reports for the field inside an action. Using
	// it keeps our actions byte for byte equal to the ones in a dump.
	legacy Field
}

var fields = map[Field]fieldInfo{
	InPort:     {"in_port", asPort, 0},
	EthDst:     {"eth_dst", asMAC, classLegacy | 1<<9 | 6},
	EthSrc:     {"eth_src", asMAC, classLegacy | 2<<9 | 6},
	EthType:    {"eth_type", asHex, classLegacy | 3<<9 | 2},
	IPProto:    {"ip_proto", asDecimal, 0},
	IPv4Src:    {"ip_src", asAddress, classLegacy | 7<<9 | 4},
	IPv4Dst:    {"ip_dst", asAddress, classLegacy | 8<<9 | 4},
	TCPDst:     {"tcp_dst", asDecimal, 0},
	SCTPDst:    {"sctp_dst", asDecimal, 0},
	IPFrag:     {"nw_frag", asFragment, 0},
	IPTTL:      {"nw_ttl", asDecimal, 0},
	ConjID:     {"conj_id", asDecimal, 0},
	UDPDst:     {"udp_dst", asDecimal, 0},
	ARPOp:      {"arp_op", asDecimal, 0},
	ARPSpa:     {"arp_spa", asAddress, classLegacy | 16<<9 | 4},
	ARPTpa:     {"arp_tpa", asAddress, classLegacy | 17<<9 | 4},
	ARPSha:     {"arp_sha", asMAC, classNicira | 17<<9 | 6},
	ARPTha:     {"arp_tha", asMAC, classNicira | 18<<9 | 6},
	IPv6Src:    {"ipv6_src", asAddress, classNicira | 19<<9 | 16},
	IPv6Dst:    {"ipv6_dst", asAddress, 0},
	TunID:      {"tun_id", asHex, 0},
	Reg0:       {"reg0", asHex, 0},
	Reg1:       {"reg1", asHex, 0},
	Reg2:       {"reg2", asHex, 0},
	Reg3:       {"reg3", asHex, 0},
	Reg4:       {"reg4", asHex, 0},
	Reg5:       {"reg5", asHex, 0},
	Reg6:       {"reg6", asHex, 0},
	Reg7:       {"reg7", asHex, 0},
	Reg8:       {"reg8", asHex, 0},
	Reg9:       {"reg9", asHex, 0},
	Reg10:      {"reg10", asHex, 0},
	Reg11:      {"reg11", asHex, 0},
	Reg12:      {"reg12", asHex, 0},
	Reg13:      {"reg13", asHex, 0},
	Reg14:      {"reg14", asHex, 0},
	Reg15:      {"reg15", asHex, 0},
	Metadata:   {"metadata", asHex, 0},
	TCPSrc:     {"tcp_src", asDecimal, classLegacy | 9<<9 | 2},
	UDPSrc:     {"udp_src", asDecimal, classLegacy | 11<<9 | 2},
	SCTPSrc:    {"sctp_src", asDecimal, 0},
	TunIPv4Src: {"tun_src", asAddress, 0},
	TunIPv4Dst: {"tun_dst", asAddress, 0},
	PktMark:    {"pkt_mark", asHex, 0},
	CTState:    {"ct_state", asCTState, 0},
	CTMark:     {"ct_mark", asHex, 0},
	TunIPv6Src: {"tun_ipv6_src", asAddress, 0},
	TunIPv6Dst: {"tun_ipv6_dst", asAddress, 0},
	TCPFlags:   {"tcp_flags", asHex, 0},
}

func (f Field) size() int { return int(f & 0xff) }

// inAction returns the header by which an action names the field.
func (f Field) inAction() uint32 { return uint32(cmp.Or(fields[f].legacy, f)) }

// String returns the field's name in ovs-ofctl's syntax.
func (f Field) String() string {
	if info, ok := fields[f]; ok {
		return info.name
	}
	for _, info := range fields {
		if info.legacy == f && f != 0 {
			return info.name
		}
	}
	return f.number()
}

// number names the field by its class and its number in that.
func (f Field) number() string { return fmt.Sprintf("field_%04x_%d", uint32(f>>16), f>>9&0x7f) }

// MAC is an Ethernet address.
type MAC [6]byte

func (m MAC) String() string { return net.HardwareAddr(m[:]).String() }
