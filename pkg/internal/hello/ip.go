package hello

import (
	"encoding/binary"
	"net/netip"
	"slices"

	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
)

// gopacket would write these headers, but its tables add 7 MB to the agent.

// hopLimit lets no router pass a message on.
const hopLimit = 1

// marshal returns an IP packet.
func (p Packet) marshal() ([]byte, error) {
	payload := p.Message.marshal()
	if p.To.Is6() {
		header := []byte{ipv6.Version << 4, 0, 0, 0, 0, messageSize, Protocol, hopLimit}
		return slices.Concat(header, p.From.AsSlice(), p.To.AsSlice(), payload), nil
	}
	header, err := (&ipv4.Header{
		Len:      ipv4.HeaderLen,
		TotalLen: ipv4.HeaderLen + messageSize,
		TTL:      hopLimit,
		Protocol: Protocol,
		Src:      p.From.AsSlice(),
		Dst:      p.To.AsSlice(),
	}).Marshal()
	if err != nil {
		return nil, err
	}
	const checksumOffset = 10
	binary.BigEndian.PutUint16(header[checksumOffset:], checksum(header))
	return append(header, payload...), nil
}

// checksum is the complement of the sum of a header's 16-bit words, with each carry added in.
func checksum(header []byte) uint16 {
	var sum uint32
	for word := range slices.Chunk(header, 2) {
		sum += uint32(binary.BigEndian.Uint16(word))
		sum = sum&0xffff + sum>>16
	}
	return ^uint16(sum)
}

func parsePacket(b []byte) (p Packet, ok bool) {
	var from, to, payload []byte
	switch {
	case len(b) == 0:
		return Packet{}, false
	case b[0]>>4 == ipv4.Version:
		header, err := ipv4.ParseHeader(b)
		if err != nil || header.Len < ipv4.HeaderLen || header.Protocol != Protocol {
			return Packet{}, false
		}
		from = header.Src.To4()
		to = header.Dst.To4()
		payload = b[header.Len:]
	case b[0]>>4 == ipv6.Version:
		header, err := ipv6.ParseHeader(b)
		if err != nil || header.NextHeader != Protocol {
			return Packet{}, false
		}
		from = header.Src
		to = header.Dst
		payload = b[ipv6.HeaderLen:]
	}
	p.From, _ = netip.AddrFromSlice(from)
	p.To, _ = netip.AddrFromSlice(to)
	p.Message, ok = parseMessage(payload)
	return p, ok
}
