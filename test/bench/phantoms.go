package main

import (
	"encoding/binary"
	"net"
	"slices"

	"github.com/mdlayher/packet"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/test/lab"
)

// The phantoms all sit behind the underlay's bridge, and share its MAC.
const (
	phantomsLink = "br0"
	phantomsMAC  = "02:00:00:00:00:01"
)

func offering(members []lab.Member) []lab.Member {
	for i := range members {
		members[i].MAC = phantomsMAC
	}
	return members
}

// answerForPhantoms plays their agents on the link, since a peer that does not answer there stays on its tunnel.
// Each agrees at once, so no figure has a real peer's time to commit. The userspace datapath loses part
// of a burst of messages, so there the last peers wait for the agent's repeats.
func (b *bench) answerForPhantoms(l *lab.Lab) {
	var conn *packet.Conn
	lab.Must(b, l.Underlay.Do(func() error {
		link, err := net.InterfaceByName(phantomsLink)
		if err != nil {
			return err
		}
		conn, err = packet.Listen(link, packet.Datagram, unix.ETH_P_IP, nil)
		return err
	}))
	b.Cleanup(func() { _ = conn.Close() })
	raw, err := conn.SyscallConn()
	lab.Must(b, err)
	lab.Must(b, raw.Control(func(fd uintptr) {
		const roomForAll = 32 << 20
		err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, roomForAll)
	}))
	lab.Must(b, err)
	go func() {
		buffer := make([]byte, helloSize)
		for {
			size, agent, err := conn.ReadFrom(buffer)
			if err != nil {
				return
			}
			if answer := answerHello(buffer[:size]); answer != nil {
				_, _ = conn.WriteTo(answer, agent) // the agent asks again if this is lost
			}
		}
	}()
}

// An IPv4 packet with a message of pkg/internal/hello.
const (
	protocolOffset    = 9
	sourceOffset      = 12
	destinationOffset = 16
	messageOffset     = 20
	flagsOffset       = messageOffset + 1
	epochOffset       = messageOffset + 4
	echoOffset        = messageOffset + 8
	helloSize         = messageOffset + 12

	helloProtocol = 253
	helloVersion  = 1
	flagWants     = 1 << 0
	flagAsks      = 1 << 1
	stageSending  = 1
	phantomsEpoch = 1
)

// answerHello returns nil for a packet that asks for no answer.
func answerHello(ask []byte) []byte {
	if len(ask) < helloSize || ask[protocolOffset] != helloProtocol || ask[flagsOffset]&flagAsks == 0 {
		return nil
	}
	// Swapping the addresses leaves the header's checksum as it is.
	answer := slices.Concat(ask[:sourceOffset], ask[destinationOffset:messageOffset], ask[sourceOffset:destinationOffset])
	answer = append(answer, helloVersion, flagWants, stageSending, 0)
	answer = binary.BigEndian.AppendUint32(answer, phantomsEpoch)
	return append(answer, ask[epochOffset:echoOffset]...)
}
