package nft

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"sync"
	"sync/atomic"

	"github.com/mdlayher/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// eventBufferSize is in bytes. kube-proxy changes many thousand rules at once.
const eventBufferSize = 8 << 20

// Conn changes nftables, and is notified of the changes that others make. It is safe for concurrent use.
type Conn struct {
	events *netlink.Conn
	canLog atomic.Bool

	requestsMu sync.Mutex
	requests   *netlink.Conn
	// mustListen is true if the next large transaction may not go unheard.
	mustListen bool

	mu sync.Mutex
	// keepers is by the table's name.
	keepers map[string]*Keeper
}

// Dial connects. Watch reports every change from then on.
func Dial() (*Conn, error) {
	requests, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, fmt.Errorf("connect to nftables: %w", err)
	}
	events, err := listen(requests.PID())
	if err != nil {
		return nil, errors.Join(fmt.Errorf("listen to nftables: %w", err), requests.Close())
	}
	return &Conn{requests: requests, events: events, keepers: map[string]*Keeper{}}, nil
}

// listen returns a socket for all changes but those that come from the given netlink port.
func listen(ownPort uint32) (*netlink.Conn, error) {
	filter, err := ignorePortFilter(ownPort)
	if err != nil {
		return nil, err
	}
	events, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, err
	}
	filterErr := events.SetBPF(filter)
	bufferErr := events.SetReadBuffer(eventBufferSize)
	joinErr := events.JoinGroup(unix.NFNLGRP_NFTABLES)
	if err := errors.Join(filterErr, bufferErr, joinErr); err != nil {
		return nil, errors.Join(err, events.Close())
	}
	return events, nil
}

// ignorePortFilter returns a socket filter that makes the kernel drop the events of our own
// changes. Those of a large table would overflow the socket, and so look like damage.
func ignorePortFilter(ownPort uint32) ([]bpf.RawInstruction, error) {
	const (
		// The port is the field nlmsg_pid of struct nlmsghdr.
		portOffset = 12
		portSize   = 4
		// A filter returns how many bytes of the message to keep.
		dropMessage = 0
		keepMessage = math.MaxUint32
	)
	// BPF reads in network order, and netlink writes in the host's.
	portAsRead := binary.BigEndian.Uint32(hostOrder(ownPort))
	return bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: portOffset, Size: portSize},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: portAsRead, SkipFalse: 1},
		bpf.RetConstant{Val: dropMessage},
		bpf.RetConstant{Val: keepMessage},
	})
}

// Close leaves the tables as they are.
func (c *Conn) Close() {
	_ = c.requests.Close()
	_ = c.events.Close()
}

// Watch tells each Keeper of others' changes to its table, until ctx ends.
func (c *Conn) Watch(ctx context.Context) error {
	stop := context.AfterFunc(ctx, func() { _ = c.events.Close() })
	defer stop()
	for {
		messages, err := c.events.Receive()
		lost := errors.Is(err, unix.ENOBUFS)
		if ctx.Err() != nil {
			return nil
		}
		if err != nil && !lost {
			return fmt.Errorf("listen to nftables: %w", err)
		}
		c.dispatch(messages, lost)
	}
}

func (c *Conn) dispatch(messages []netlink.Message, lost bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if lost {
		for _, keeper := range c.keepers {
			keeper.notify(eventsLost)
		}
	}
	for _, m := range messages {
		if keeper := c.keeperOf(m.Data); keeper != nil {
			keeper.touched.Store(new(partOf(m)))
			keeper.notify(tableChanged)
		}
	}
}

// keeperOf returns that of the table which an event is about, or nil.
func (c *Conn) keeperOf(event []byte) *Keeper {
	// The first byte is the table's family.
	if len(event) == 0 || event[0] != unix.NFPROTO_INET && event[0] != unix.NFPROTO_NETDEV {
		return nil
	}
	keeper := c.keepers[unix.ByteSliceToString(findAttribute(event, tableAttribute))]
	if keeper == nil || byte(keeper.family) != event[0] {
		return nil
	}
	return keeper
}

// partOf returns the name of the chain or set that an event is about, or "".
func partOf(event netlink.Message) string {
	var attribute uint16
	switch event.Header.Type {
	case messageType(unix.NFT_MSG_NEWRULE), messageType(unix.NFT_MSG_DELRULE):
		attribute = unix.NFTA_RULE_CHAIN
	case messageType(unix.NFT_MSG_NEWSETELEM), messageType(unix.NFT_MSG_DELSETELEM):
		attribute = unix.NFTA_SET_ELEM_LIST_SET
	default:
		return ""
	}
	return unix.ByteSliceToString(findAttribute(event.Data, attribute))
}
