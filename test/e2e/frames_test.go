package e2e

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/ovs/openflow"
)

var (
	be        = binary.BigEndian
	broadcast = openflow.MAC{255, 255, 255, 255, 255, 255}
)

const (
	protocolUDP = 17
	protocolGRE = 47
)

func ethernet(to, from openflow.MAC, kind uint16, payload []byte) []byte {
	return slices.Concat(to[:], from[:], be.AppendUint16(nil, kind), payload)
}

func arpRequest(mac openflow.MAC, from, to netip.Addr) []byte {
	request := slices.Concat([]byte{0, 1, 8, 0, 6, 4, 0, 1}, mac[:], from.AsSlice(), make([]byte, 6), to.AsSlice())
	return ethernet(broadcast, mac, openflow.EthTypeARP, request)
}

func ipFrame(toMAC, fromMAC openflow.MAC, from, to netip.Addr, protocol byte, payload []byte) []byte {
	start := be.AppendUint16([]byte{0x45, 0}, uint16(20+len(payload)))
	ip := slices.Concat(start, []byte{0, 0, 0, 0, 64, protocol, 0, 0}, from.AsSlice(), to.AsSlice())
	sum := 0
	for word := range slices.Chunk(ip, 2) {
		sum += int(be.Uint16(word))
	}
	be.PutUint16(ip[10:], ^uint16(sum%0xffff))
	return ethernet(toMAC, fromMAC, openflow.EthTypeIPv4, append(ip, payload...))
}

// udpFrame returns an IPv4 datagram without a UDP checksum.
func udpFrame(toMAC, fromMAC openflow.MAC, from, to netip.AddrPort, text string) []byte {
	udp := be.AppendUint16(be.AppendUint16(be.AppendUint16(nil, from.Port()), to.Port()), uint16(8+len(text)))
	return ipFrame(toMAC, fromMAC, from.Addr(), to.Addr(), protocolUDP, slices.Concat(udp, []byte{0, 0}, []byte(text)))
}

// tunnelled is a frame of the underlay that carries another.
type tunnelled struct {
	kind  string
	from  netip.Addr
	inner []byte
}

// unwrap reads the three encapsulations from their specifications' offsets.
func unwrap(frames [][]byte) (packets []tunnelled) {
	for _, frame := range frames {
		var protocol byte
		var from netip.Addr
		var body []byte
		switch kind := be.Uint16(frame[12:]); {
		case len(frame) < 76:
		case kind == openflow.EthTypeIPv4:
			protocol, from, body = frame[23], netip.AddrFrom4([4]byte(frame[26:])), frame[34:]
		case kind == openflow.EthTypeIPv6:
			protocol, from, body = frame[20], netip.AddrFrom16([16]byte(frame[22:])), frame[54:]
		}
		switch {
		case protocol == protocolGRE:
			packets = append(packets, tunnelled{"gre", from, body[8:]})
		case protocol == protocolUDP && be.Uint16(body[2:]) == 4789:
			packets = append(packets, tunnelled{"vxlan", from, body[16:]})
		case protocol == protocolUDP && be.Uint16(body[2:]) == 6081:
			packets = append(packets, tunnelled{"geneve", from, body[16:]})
		}
	}
	return packets
}
