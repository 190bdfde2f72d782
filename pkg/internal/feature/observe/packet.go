package observe

import (
	"encoding/binary"
	"fmt"
	"net/netip"
	"strconv"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/api"
)

// headers is what a packet's headers say, as far as they are whole. Its payload is never read.
type headers struct {
	call api.Call
	isIP bool
	// ttl is the hop limit in IPv6.
	ttl int
	// housekeeping is true for what every interface sends by itself, and needs no answer to.
	housekeeping bool
}

var protocolNames = map[int]string{
	unix.IPPROTO_TCP:    "TCP",
	unix.IPPROTO_UDP:    "UDP",
	unix.IPPROTO_SCTP:   "SCTP",
	unix.IPPROTO_ICMP:   "ICMP",
	unix.IPPROTO_ICMPV6: "ICMPv6",
}

func protocolName(number int) string {
	if name, known := protocolNames[number]; known {
		return name
	}
	return strconv.Itoa(number)
}

func parseFrame(frame []byte) headers {
	const typeAt, headerLen = 12, 14
	if len(frame) < headerLen {
		return headers{}
	}
	switch etherType := binary.BigEndian.Uint16(frame[typeAt:]); etherType {
	case unix.ETH_P_IP:
		return parseIPv4(frame[headerLen:])
	case unix.ETH_P_IPV6:
		return parseIPv6(frame[headerLen:])
	case unix.ETH_P_ARP:
		return parseARP(frame[headerLen:])
	default:
		return headers{call: api.Call{Protocol: fmt.Sprintf("0x%04x", etherType)}}
	}
}

func parseIP(packet []byte) headers {
	if len(packet) > 0 && packet[0]>>4 == ipv6.Version {
		return parseIPv6(packet)
	}
	return parseIPv4(packet)
}

func parseARP(packet []byte) headers {
	const senderAt, targetAt, length = 14, 24, 28
	h := headers{call: api.Call{Protocol: "ARP"}}
	if len(packet) < length {
		return h
	}
	sender := netip.AddrFrom4([4]byte(packet[senderAt:]))
	target := netip.AddrFrom4([4]byte(packet[targetAt:]))
	h.call.Source.Address = sender
	h.call.Destination.Address = target
	h.housekeeping = sender == target || sender.IsUnspecified() // an announcement or a probe
	return h
}

func parseIPv4(packet []byte) headers {
	header, err := ipv4.ParseHeader(packet)
	if err != nil || header.Len < ipv4.HeaderLen {
		return headers{}
	}
	h := headers{isIP: true, ttl: header.TTL, housekeeping: header.Protocol == unix.IPPROTO_IGMP}
	h.call.Source.Address, _ = netip.AddrFromSlice(header.Src.To4())
	h.call.Destination.Address, _ = netip.AddrFromSlice(header.Dst.To4())
	payload := packet[header.Len:]
	if header.FragOff != 0 {
		payload = nil
	}
	h.readTransport(header.Protocol, payload)
	return h
}

func parseIPv6(packet []byte) headers {
	header, err := ipv6.ParseHeader(packet)
	if err != nil {
		return headers{}
	}
	h := headers{isIP: true, ttl: header.HopLimit}
	h.call.Source.Address, _ = netip.AddrFromSlice(header.Src)
	h.call.Destination.Address, _ = netip.AddrFromSlice(header.Dst)
	protocol, payload := skipExtensions(header.NextHeader, packet[ipv6.HeaderLen:])
	h.readTransport(protocol, payload)
	if protocol == unix.IPPROTO_ICMPV6 && len(payload) > 0 && h.call.Destination.Address.IsMulticast() {
		h.housekeeping = ipv6.ICMPType(payload[0]) != ipv6.ICMPTypeEchoRequest
	}
	return h
}

// skipExtensions returns the protocol behind IPv6's extension headers. The payload is nil for a later fragment.
func skipExtensions(protocol int, rest []byte) (_ int, payload []byte) {
	const unit, offsetMask = 8, 0xfff8
	for len(rest) >= unit {
		length := unit
		switch protocol {
		case unix.IPPROTO_HOPOPTS, unix.IPPROTO_ROUTING, unix.IPPROTO_DSTOPTS:
			length += unit * int(rest[1])
		case unix.IPPROTO_FRAGMENT:
			if binary.BigEndian.Uint16(rest[2:])&offsetMask != 0 {
				return int(rest[0]), nil
			}
		default:
			return protocol, rest
		}
		protocol = int(rest[0])
		rest = rest[min(length, len(rest)):]
	}
	return protocol, rest
}

func (h *headers) readTransport(protocol int, payload []byte) {
	const portsLen = 4
	h.call.Protocol = protocolName(protocol)
	if _, hasPorts := portProtocols[h.call.Protocol]; hasPorts && len(payload) >= portsLen {
		h.call.Source.Port = binary.BigEndian.Uint16(payload)
		h.call.Destination.Port = binary.BigEndian.Uint16(payload[2:])
	}
}
