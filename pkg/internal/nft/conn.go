package nft

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"sync"

	"github.com/mdlayher/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Conn changes nftables, and hears of the changes that others make. It is safe for concurrent use.
type Conn struct {
	sending  sync.Mutex
	requests *netlink.Conn
	events   *netlink.Conn

	mu      sync.Mutex
	keepers map[string]*Keeper
}

// Dial connects. From then on no change goes unheard.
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
	// The kernel drops the news of our own changes. That of a large table would overflow the
	// socket, and so look like damage. BPF reads in network order, and netlink writes in the host's.
	const portOffset = 12
	filter, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: portOffset, Size: 4},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: binary.BigEndian.Uint32(hostOrder(ownPort)), SkipFalse: 1},
		bpf.RetConstant{Val: 0},
		bpf.RetConstant{Val: ^uint32(0)},
	})
	if err != nil {
		return nil, err
	}
	events, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, err
	}
	const backlog = 8 << 20 // kube-proxy changes many thousand rules at once
	err = errors.Join(events.SetBPF(filter), events.SetReadBuffer(backlog), events.JoinGroup(unix.NFNLGRP_NFTABLES))
	if err != nil {
		return nil, errors.Join(err, events.Close())
	}
	return events, nil
}

// Close leaves the tables as they are.
func (c *Conn) Close() {
	_ = c.requests.Close()
	_ = c.events.Close()
}

// Watch tells each Keeper of others' changes to its table, until ctx ends.
func (c *Conn) Watch(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { _ = c.events.Close() })()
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
		if keeper := c.keepers[tableOf(m.Data)]; keeper != nil {
			keeper.notify(tableChanged)
		}
	}
}

// tableOf returns the name of the inet table that an event is about, or "".
func tableOf(event []byte) string {
	const headerLength = 4
	if len(event) < headerLength || event[0] != unix.NFPROTO_INET {
		return ""
	}
	attributes, err := netlink.NewAttributeDecoder(event[headerLength:])
	for err == nil && attributes.Next() {
		if attributes.Type() == tableAttribute {
			return attributes.String()
		}
	}
	return ""
}

// commit applies all of a batch, or none of it.
func (c *Conn) commit(b *batch) error {
	messages := b.framed()
	size := 1 << 16
	for _, m := range messages {
		size += unix.NLMSG_HDRLEN + len(m.Data)
	}
	c.sending.Lock()
	defer c.sending.Unlock()
	if err := errors.Join(c.discardReplies(), c.requests.SetWriteBuffer(size)); err != nil {
		return err
	}
	if _, err := c.requests.SendMessages(messages); err != nil {
		return err
	}
	// The kernel has finished when the send returns. Its first reply is the first error, or else the acknowledgement.
	_, err := c.requests.Receive()
	return err
}

// discardReplies drops the further errors of a batch that failed.
func (c *Conn) discardReplies() error {
	socket, err := c.requests.SyscallConn()
	if err != nil {
		return err
	}
	return socket.Control(func(fd uintptr) {
		for {
			_, _, err := unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_DONTWAIT)
			if err != nil && !errors.Is(err, unix.ENOBUFS) {
				return
			}
		}
	})
}
