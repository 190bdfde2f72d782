package host

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/nlattr"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// Change is a set of kinds of things that may have changed.
type Change uint8

// The kinds of change.
const (
	ChangedPodLinks Change = 1 << iota
	ChangedLinks           // any other link, or an address
	ChangedGateway
	ChangedRoutes
	// ChangedGatewayLink comes with ChangedGateway, when the kernel may have dropped the gateway's routes.
	ChangedGatewayLink
)

const (
	changedEverything = ^Change(0)
	// changedGatewayLink includes the routes, since the kernel drops a link's routes without a message.
	changedGatewayLink = ChangedGatewayLink | ChangedGateway | ChangedRoutes
)

// Watcher is notified of changes to links, addresses, routes and policy rules.
type Watcher struct {
	conn         *netlink.Conn
	gatewayIndex uint32
	routes       *Routes
}

// NewWatcher starts listening. Of other programs' routes, it reports only those that matter to routes.
func NewWatcher(routes *Routes) (*Watcher, error) {
	const ipv6RuleGroup = 1 << (unix.RTNLGRP_IPV6_RULE - 1) // it has no RTMGRP constant
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_NEIGH |
		unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR |
		unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE |
		unix.RTMGRP_IPV4_RULE | ipv6RuleGroup
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Groups: groups})
	if err != nil {
		return nil, fmt.Errorf("listen to netlink: %w", err)
	}
	if err := ignoreOwnRoutes(conn); err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("listen to netlink: %w", err)
	}
	return &Watcher{conn: conn, gatewayIndex: gatewayIndex(), routes: routes}, nil
}

// ignoreOwnRoutes has the kernel drop its message about each route that Plait adds. Thousands would overflow the socket.
func ignoreOwnRoutes(conn *netlink.Conn) error {
	// These are in struct nlmsghdr.
	const typeOffset, flagsOffset = 4, 6
	// BPF reads in network order, and netlink writes in the host's.
	asRead := func(value uint16) uint32 {
		return uint32(binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, value)))
	}
	filter, err := bpf.Assemble([]bpf.Instruction{
		bpf.LoadAbsolute{Off: typeOffset, Size: 2},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: asRead(unix.RTM_NEWROUTE), SkipFalse: 5},
		bpf.LoadAbsolute{Off: flagsOffset, Size: 2},
		bpf.JumpIf{Cond: bpf.JumpBitsSet, Val: asRead(unix.NLM_F_REPLACE), SkipTrue: 3},
		bpf.LoadAbsolute{Off: unix.NLMSG_HDRLEN + routeProtocolOffset, Size: 1},
		bpf.JumpIf{Cond: bpf.JumpEqual, Val: routeProtocol, SkipFalse: 1},
		bpf.RetConstant{Val: 0},              // drop it
		bpf.RetConstant{Val: math.MaxUint32}, // keep it
	})
	if err != nil {
		return err
	}
	return conn.SetBPF(filter)
}

// Run passes changes on until ctx ends. ChangedPodLinks comes with the link's name, unless that is not known.
func (w *Watcher) Run(ctx context.Context, changed func(change Change, podLink string)) error {
	stop := context.AfterFunc(ctx, func() { _ = w.conn.Close() })
	defer stop()
	for {
		messages, err := w.conn.Receive()
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, unix.ENOBUFS): // the kernel has dropped some messages
			w.gatewayIndex = gatewayIndex()
			changed(changedEverything, "")
		case err != nil:
			return fmt.Errorf("listen to netlink: %w", err)
		}
		for _, m := range messages {
			switch change := w.classify(m); change {
			case 0:
			case ChangedPodLinks:
				changed(change, linkNameOf(m.Data))
			default:
				changed(change, "")
			}
		}
	}
}

// The offsets of fields in rtnetlink's headers.
const (
	familyOffset         = 0 // in all of them
	linkIndexOffset      = 4 // in ifinfomsg, ifaddrmsg and ndmsg
	addressScopeOffset   = 3 // in ifaddrmsg
	routeDstLengthOffset = 1 // in rtmsg
	routeTableOffset     = 4 // in rtmsg
	routeProtocolOffset  = 5 // in rtmsg

	// minHeaderLength covers all of those fields.
	minHeaderLength = 8
)

// classify returns what a message may have changed, or 0 if it does not matter.
func (w *Watcher) classify(m netlink.Message) Change {
	if len(m.Data) < minHeaderLength {
		return 0
	}
	switch m.Header.Type {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		return w.classifyLink(m.Data)
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		return w.classifyAddress(m.Data)
	case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH:
		return w.classifyNeighbour(m.Data)
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		return w.classifyRoute(m)
	case unix.RTM_NEWRULE, unix.RTM_DELRULE:
		return ChangedRoutes
	}
	return 0
}

// classifyLink also notes the index of a new gateway.
func (w *Watcher) classifyLink(data []byte) Change {
	name := linkNameOf(data)
	index := linkIndexOf(data)
	switch {
	case pods.IsLink(name):
		return ChangedPodLinks
	case name == api.Gateway || index == w.gatewayIndex:
		w.gatewayIndex = index
		return ChangedLinks | changedGatewayLink
	case strings.Contains(name, "_sys"): // a tunnel device
		return ChangedLinks | ChangedGateway
	}
	return ChangedLinks
}

func (w *Watcher) classifyAddress(data []byte) Change {
	if linkIndexOf(data) == w.gatewayIndex {
		return changedGatewayLink
	}
	if data[addressScopeOffset] == unix.RT_SCOPE_LINK {
		return 0
	}
	return ChangedLinks
}

// classifyNeighbour looks for changes to the gateway's pinned IPv6 next hop.
func (w *Watcher) classifyNeighbour(data []byte) Change {
	if linkIndexOf(data) == w.gatewayIndex && data[familyOffset] == unix.AF_INET6 {
		return ChangedGateway
	}
	return 0
}

func (w *Watcher) classifyRoute(m netlink.Message) Change {
	// The message of a replacement does not say whose route was replaced.
	if m.Header.Flags&netlink.Replace != 0 {
		return ChangedRoutes
	}
	if m.Data[routeProtocolOffset] == routeProtocol {
		if m.Header.Type == unix.RTM_DELROUTE {
			return ChangedRoutes
		}
		return 0
	}
	inMainTable := m.Data[routeTableOffset] == unix.RT_TABLE_MAIN
	if inMainTable && w.routes.affectedBy(destinationOf(m.Data)) {
		return ChangedRoutes
	}
	return 0
}

func linkIndexOf(data []byte) uint32 {
	return binary.NativeEndian.Uint32(data[linkIndexOffset:])
}

// linkNameOf returns the name in a link message, or "".
func linkNameOf(data []byte) string {
	attribute := nlattr.Find(data, unix.SizeofIfInfomsg, unix.IFLA_IFNAME)
	return unix.ByteSliceToString(attribute)
}

// destinationOf returns the destination in a route message, or the invalid prefix for a default route.
func destinationOf(data []byte) netip.Prefix {
	attribute := nlattr.Find(data, unix.SizeofRtMsg, unix.RTA_DST)
	addr, ok := netip.AddrFromSlice(attribute)
	if !ok {
		return netip.Prefix{}
	}
	return netip.PrefixFrom(addr, int(data[routeDstLengthOffset]))
}
