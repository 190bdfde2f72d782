package hello

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/mdlayher/packet"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/ovs/openflow"
)

const (
	// mostHeard bounds the memory that a flood can take between two calls of Take.
	mostHeard = 1 << 14
	// bufferSize has room for a message from each node of a large cluster.
	bufferSize = 8 << 20
	// longestPacket leaves room for a later release's messages.
	longestPacket = 256
	// gatherTime lets messages that arrive together be taken together. It also bounds the work that a flood makes.
	gatherTime = 20 * time.Millisecond
	// sendTime is how long a message may wait for room in the link's queue.
	sendTime = 100 * time.Millisecond
)

// Exchange sends and receives the messages of one link. It uses packet sockets, so
// that no route, filter or conntrack of the host has a say. It is safe for concurrent use.
type Exchange struct {
	arrived func()
	queued  chan struct{}

	mu sync.Mutex
	// index is that of the link which conns are open on. Those are by Ethernet type.
	index int
	conns map[int]*packet.Conn
	// Both of these have the last message alone, by the peer's address.
	heard  map[netip.Addr]Packet
	outbox map[netip.Addr]addressed
}

type addressed struct {
	Packet
	mac openflow.MAC
}

// NewExchange returns one that is not open. It calls arrived, which must not block, when there is something to Take.
func NewExchange(arrived func()) *Exchange {
	return &Exchange{arrived: arrived, queued: make(chan struct{}, 1)}
}

// Open moves the exchange to the link of that name, unless it is there.
func (e *Exchange) Open(name string) error {
	link, err := net.InterfaceByName(name)
	if err != nil {
		return fmt.Errorf("find link %s: %w", name, err)
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if link.Index == e.index {
		return nil
	}
	e.closeConns()
	e.conns = map[int]*packet.Conn{}
	for ethernetType, protocolOffset := range protocolOffsets {
		conn, err := listen(link, ethernetType, protocolOffset)
		if err != nil {
			e.closeConns()
			return fmt.Errorf("listen on link %s: %w", name, err)
		}
		e.conns[ethernetType] = conn
		go e.receive(conn)
	}
	e.index = link.Index
	return nil
}

// protocolOffsets says, by Ethernet type, where the IP header has the protocol.
var protocolOffsets = map[int]uint32{unix.ETH_P_IP: 9, unix.ETH_P_IPV6: 6}

func listen(link *net.Interface, ethernetType int, protocolOffset uint32) (*packet.Conn, error) {
	filter, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: protocolOffset, Size: 1},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: Protocol, SkipFalse: 1},
		bpf.RetConstant{Val: longestPacket},
		bpf.RetConstant{Val: 0},
	})
	if err != nil {
		return nil, err
	}
	conn, err := packet.Listen(link, packet.Datagram, ethernetType, &packet.Config{Filter: filter})
	if err != nil {
		return nil, err
	}
	if raw, err := conn.SyscallConn(); err == nil {
		// With the usual buffers, a large cluster only takes more attempts.
		_ = raw.Control(func(fd uintptr) {
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, bufferSize)
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, bufferSize)
		})
	}
	return conn, nil
}

// Close lets go of the link.
func (e *Exchange) Close() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closeConns()
}

func (e *Exchange) closeConns() {
	for _, conn := range e.conns {
		_ = conn.Close()
	}
	e.conns = nil
	e.index = 0
}

func (e *Exchange) receive(conn *packet.Conn) {
	buffer := make([]byte, longestPacket)
	for {
		n, sender, err := conn.ReadFrom(buffer)
		// The socket reports that once, and works again when the link is up.
		if errors.Is(err, unix.ENETDOWN) {
			continue
		}
		if err != nil {
			e.lose(conn)
			return
		}
		if p, ok := parsePacket(buffer[:n]); ok {
			copy(p.Sender[:], sender.(*packet.Addr).HardwareAddr)
			e.record(p)
		}
	}
}

// lose has the next Open begin anew, unless the connection was closed on purpose.
func (e *Exchange) lose(conn *packet.Conn) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if slices.Contains(slices.Collect(maps.Values(e.conns)), conn) {
		e.closeConns()
	}
}

func (e *Exchange) record(p Packet) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.heard == nil {
		e.heard = map[netip.Addr]Packet{}
		time.AfterFunc(gatherTime, e.arrived)
	}
	if len(e.heard) < mostHeard {
		p.Asks = p.Asks || e.heard[p.From].Asks
		e.heard[p.From] = p
	}
}

// Take returns what has arrived since the last call, by sender.
func (e *Exchange) Take() map[netip.Addr]Packet {
	e.mu.Lock()
	defer e.mu.Unlock()
	heard := e.heard
	e.heard = nil
	return heard
}

// Send queues a message for Run. It may be lost. A link without Ethernet headers ignores the MAC.
func (e *Exchange) Send(p Packet, to openflow.MAC) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.outbox == nil {
		e.outbox = map[netip.Addr]addressed{}
	}
	e.outbox[p.To] = addressed{Packet: p, mac: to}
	select {
	case e.queued <- struct{}{}:
	default:
	}
}

// Run sends until ctx ends.
func (e *Exchange) Run(ctx context.Context) {
	defer e.Close()
	for {
		select {
		case <-ctx.Done():
			return
		case <-e.queued:
			e.flush()
		}
	}
}

func (e *Exchange) flush() {
	e.mu.Lock()
	outbox, conns := e.outbox, e.conns
	e.outbox = nil
	e.mu.Unlock()
	for _, message := range outbox {
		conn := conns[unix.ETH_P_IPV6]
		if message.To.Is4() {
			conn = conns[unix.ETH_P_IP]
		}
		data, err := message.marshal()
		if conn == nil || err != nil {
			continue
		}
		_ = conn.SetWriteDeadline(time.Now().Add(sendTime))
		// The caller repeats what gets no answer, so an error only decides whether to go on.
		_, err = conn.WriteTo(data, &packet.Addr{HardwareAddr: message.mac[:]})
		if errors.Is(err, os.ErrDeadlineExceeded) {
			return
		}
	}
}
