package host

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/api"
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
)

// Watcher hears of changes to links, addresses, routes and policy rules.
type Watcher struct {
	conn    *netlink.Conn
	gateway uint32
	routes  *Routes
}

// NewWatcher starts listening. Of other programs' routes, it reports only those that matter to routes.
func NewWatcher(routes *Routes) (*Watcher, error) {
	const groups = unix.RTMGRP_LINK | unix.RTMGRP_NEIGH |
		unix.RTMGRP_IPV4_IFADDR | unix.RTMGRP_IPV6_IFADDR | unix.RTMGRP_IPV4_ROUTE | unix.RTMGRP_IPV6_ROUTE |
		unix.RTMGRP_IPV4_RULE | 1<<(unix.RTNLGRP_IPV6_RULE-1)
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Groups: groups})
	if err != nil {
		return nil, fmt.Errorf("listen to netlink: %w", err)
	}
	return &Watcher{conn: conn, gateway: gatewayIndex(), routes: routes}, nil
}

// Run passes changes on until ctx ends.
func (w *Watcher) Run(ctx context.Context, changed func(Change)) error {
	defer context.AfterFunc(ctx, func() { _ = w.conn.Close() })()
	for {
		messages, err := w.conn.Receive()
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, unix.ENOBUFS): // some were lost
			w.gateway = gatewayIndex()
			changed(^Change(0))
		case err != nil:
			return fmt.Errorf("listen to netlink: %w", err)
		}
		for _, m := range messages {
			if change := w.classify(m); change != 0 {
				changed(change)
			}
		}
	}
}

func (w *Watcher) classify(m netlink.Message) Change {
	if len(m.Data) < 8 {
		return 0
	}
	// Link, address and neighbour messages all have the link's index here.
	index := binary.NativeEndian.Uint32(m.Data[4:])
	const gateway = ChangedGateway | ChangedRoutes // the kernel drops a link's routes silently
	switch m.Header.Type {
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		switch name := nameOf(m.Data); {
		case pods.IsLink(name):
			return ChangedPodLinks
		case name == api.Gateway || index == w.gateway:
			w.gateway = index
			return ChangedLinks | gateway
		case strings.Contains(name, "_sys"): // a tunnel device
			return ChangedLinks | ChangedGateway
		}
		return ChangedLinks
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		if scope := m.Data[3]; scope == unix.RT_SCOPE_LINK && index != w.gateway {
			return 0
		} else if index == w.gateway {
			return gateway
		}
		return ChangedLinks
	case unix.RTM_NEWNEIGH, unix.RTM_DELNEIGH:
		if index == w.gateway && m.Data[0] == unix.AF_INET6 {
			return ChangedGateway
		}
	case unix.RTM_NEWROUTE, unix.RTM_DELROUTE:
		ours := m.Data[5] == routeProtocol
		if ours && m.Header.Type == unix.RTM_DELROUTE || m.Header.Flags&netlink.Replace != 0 {
			return ChangedRoutes
		}
		inMainTable := m.Data[4] == unix.RT_TABLE_MAIN
		if !ours && inMainTable && w.routes.concern(destinationOf(m.Data)) {
			return ChangedRoutes
		}
	case unix.RTM_NEWRULE, unix.RTM_DELRULE:
		return ChangedRoutes
	}
	return 0
}

// destinationOf returns the destination in a route message, or the invalid prefix for a default route.
func destinationOf(route []byte) netip.Prefix {
	bits := int(route[1])
	attributes, err := netlink.NewAttributeDecoder(route[min(len(route), unix.SizeofRtMsg):])
	for err == nil && attributes.Next() {
		if attributes.Type() == unix.RTA_DST {
			addr, _ := netip.AddrFromSlice(attributes.Bytes())
			return netip.PrefixFrom(addr, bits)
		}
	}
	return netip.Prefix{}
}

func nameOf(link []byte) string {
	attributes, err := netlink.NewAttributeDecoder(link[min(len(link), unix.SizeofIfInfomsg):])
	for err == nil && attributes.Next() {
		if attributes.Type() == unix.IFLA_IFNAME {
			return attributes.String()
		}
	}
	return ""
}
