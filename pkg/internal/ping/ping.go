// Package ping sends ICMP echo requests, which needs CAP_NET_RAW.
package ping

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

const (
	// A ping is tried several times, since the first packets to a peer can be lost while neighbours are resolved.
	pingTries   = 5
	pingTimeout = 400 * time.Millisecond

	// The layout of an ICMP echo message.
	echoTypeOffset = 0
	echoIDOffset   = 4
	echoHeaderLen  = 8
	echoIDCount    = 1 << 16

	// readSlack is room for IP options, and to notice a reply that is longer than the request.
	readSlack = 100
)

// icmpFamily holds what differs between a ping over IPv4 and one over IPv6.
type icmpFamily struct {
	network     string
	ipHeaderLen int
	echoRequest icmp.Type
	echoReply   byte
	// socketLevel and mtuDiscover identify the socket option that controls fragmentation.
	socketLevel int
	mtuDiscover int
}

var (
	icmpV4 = icmpFamily{
		network:     "ip4:icmp",
		ipHeaderLen: ipv4.HeaderLen,
		echoRequest: ipv4.ICMPTypeEcho,
		echoReply:   byte(ipv4.ICMPTypeEchoReply),
		socketLevel: unix.IPPROTO_IP,
		mtuDiscover: unix.IP_MTU_DISCOVER,
	}
	icmpV6 = icmpFamily{
		network:     "ip6:ipv6-icmp",
		ipHeaderLen: ipv6.HeaderLen,
		echoRequest: ipv6.ICMPTypeEchoRequest,
		echoReply:   byte(ipv6.ICMPTypeEchoReply),
		socketLevel: unix.IPPROTO_IPV6,
		mtuDiscover: unix.IPV6_MTU_DISCOVER,
	}
)

// SmallSize is the size in bytes of a packet that fits any path.
const SmallSize = 100

// Answers reports whether an address answers a packet of the given size that may not be fragmented.
// It takes two seconds at most.
func Answers(ctx context.Context, to netip.Addr, size int) (bool, error) {
	family := icmpV4
	if to.Is6() {
		family = icmpV6
	}
	conn, err := net.DialIP(family.network, nil, &net.IPAddr{IP: to.AsSlice()})
	if errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTUNREACH) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	defer conn.Close()
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer stop()
	// A packet that may be fragmented would get through an MTU black hole.
	if err := family.forbidFragmentation(conn); err != nil {
		return false, fmt.Errorf("forbid fragmentation: %w", err)
	}

	id := rand.IntN(echoIDCount)
	payload := make([]byte, size-family.ipHeaderLen-echoHeaderLen)
	message := icmp.Message{Type: family.echoRequest, Body: &icmp.Echo{ID: id, Data: payload}}
	request, err := message.Marshal(nil)
	if err != nil {
		return false, err
	}
	for range pingTries {
		_ = conn.SetDeadline(time.Now().Add(pingTimeout))
		// If the host refuses to send the packet, that counts as no answer.
		_, _ = conn.Write(request)
		if family.awaitReply(conn, id, len(request)) {
			return true, nil
		}
	}
	return false, ctx.Err()
}

// forbidFragmentation makes a socket send each packet whole, whatever path MTU the kernel has cached.
func (f icmpFamily) forbidFragmentation(conn *net.IPConn) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var optionErr error
	err = raw.Control(func(fd uintptr) {
		// IPV6_PMTUDISC_PROBE has the same value.
		optionErr = unix.SetsockoptInt(int(fd), f.socketLevel, f.mtuDiscover, unix.IP_PMTUDISC_PROBE)
	})
	return errors.Join(err, optionErr)
}

// awaitReply reads until the echo reply of the given id and length arrives. It gives up at the deadline, or on an ICMP error.
func (f icmpFamily) awaitReply(conn *net.IPConn, id, length int) bool {
	buffer := make([]byte, f.ipHeaderLen+length+readSlack)
	for {
		n, _, err := conn.ReadFrom(buffer)
		if err != nil {
			return false
		}
		if n != length || buffer[echoTypeOffset] != f.echoReply {
			continue
		}
		if int(binary.BigEndian.Uint16(buffer[echoIDOffset:])) == id {
			return true
		}
	}
}
