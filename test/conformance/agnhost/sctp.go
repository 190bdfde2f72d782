package main

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"net"
	"net/netip"
	"time"
)

// The stand-in speaks SCTP on raw sockets, so that it needs none in the kernel. It goes only as far as the first
// half of the handshake: the client sends INIT, and the server answers INIT ACK.
const (
	rawSCTP      = "ip:132"
	chunkInit    = 1
	chunkInitAck = 2
)

// sctpPacket is the common header and one INIT or INIT ACK chunk without parameters.
type sctpPacket struct {
	SourcePort      uint16
	DestinationPort uint16
	VerificationTag uint32
	// Checksum is little-endian, unlike the other fields.
	Checksum [4]byte

	ChunkType       uint8
	ChunkFlags      uint8
	ChunkLength     uint16
	InitiateTag     uint32
	Window          uint32
	OutboundStreams uint16
	InboundStreams  uint16
	InitialTSN      uint32
}

func newSCTPPacket(chunkType uint8, sourcePort, destinationPort uint16) sctpPacket {
	return sctpPacket{
		SourcePort:      sourcePort,
		DestinationPort: destinationPort,
		ChunkType:       chunkType,
		ChunkLength:     20,
		InitiateTag:     1 + rand.Uint32N(math.MaxUint32), // never 0
		Window:          maxPacket,
		OutboundStreams: 1,
		InboundStreams:  1,
	}
}

func (p sctpPacket) bytes() []byte {
	// Append fails only for a type whose size is not fixed.
	unsummed, _ := binary.Append(nil, binary.BigEndian, p)
	binary.LittleEndian.PutUint32(p.Checksum[:], crc32.Checksum(unsummed, crc32.MakeTable(crc32.Castagnoli)))
	summed, _ := binary.Append(nil, binary.BigEndian, p)
	return summed
}

// readSCTP waits for a chunk of one type to one port. A raw socket gets the packets of all ports.
func readSCTP(socket *net.IPConn, chunkType uint8, port uint16) (sctpPacket, net.Addr, error) {
	buffer := make([]byte, maxPacket)
	for {
		n, sender, err := socket.ReadFrom(buffer)
		if err != nil {
			return sctpPacket{}, nil, err
		}
		var packet sctpPacket
		_, err = binary.Decode(buffer[:n], binary.BigEndian, &packet)
		if err == nil && packet.ChunkType == chunkType && packet.DestinationPort == port {
			return packet, sender, nil
		}
	}
}

func callSCTP(server netip.AddrPort, deadline time.Time) error {
	socket, err := net.DialIP(rawSCTP, nil, &net.IPAddr{IP: server.Addr().AsSlice()})
	if err != nil {
		return err
	}
	defer socket.Close()
	if err := socket.SetDeadline(deadline); err != nil {
		return err
	}
	const firstDynamicPort, dynamicPorts = 49152, 16384
	port := firstDynamicPort + rand.N[uint16](dynamicPorts)
	request := newSCTPPacket(chunkInit, port, server.Port())
	if _, err := socket.Write(request.bytes()); err != nil {
		return err
	}
	answer, _, err := readSCTP(socket, chunkInitAck, port)
	if err != nil {
		return err
	}
	if answer.SourcePort != server.Port() || answer.VerificationTag != request.InitiateTag {
		return errors.New("the INIT ACK answers another call")
	}
	return nil
}

// serveSCTP opens a socket for each address, so that an answer comes from the address that was called.
func serveSCTP(port uint16) error {
	addresses, err := net.InterfaceAddrs()
	if err != nil {
		return err
	}
	failed := make(chan error)
	for _, address := range addresses {
		prefix, ok := address.(*net.IPNet)
		if !ok || prefix.IP.IsLinkLocalUnicast() {
			continue
		}
		socket, err := net.ListenIP(rawSCTP, &net.IPAddr{IP: prefix.IP})
		if err != nil {
			return err
		}
		go func() { failed <- answerSCTP(socket, port) }()
	}
	return <-failed
}

func answerSCTP(socket *net.IPConn, port uint16) error {
	for {
		request, client, err := readSCTP(socket, chunkInit, port)
		if err != nil {
			return err
		}
		answer := newSCTPPacket(chunkInitAck, port, request.SourcePort)
		answer.VerificationTag = request.InitiateTag
		if _, err := socket.WriteTo(answer.bytes(), client); err != nil {
			return err
		}
	}
}
