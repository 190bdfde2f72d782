// Package host keeps what Plait needs of a node outside the switch: the gateway's
// addresses, routes, firewall rules, sysctls and files. Each Keep function reads
// what is there, and changes only what differs.
package host

import (
	"errors"
	"net"
	"net/netip"

	"github.com/mdlayher/genetlink"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// dumpRetries is how often retryDump repeats a dump.
const dumpRetries = 50

// retryDump repeats a netlink dump that a concurrent change has cut short.
func retryDump[T any](dump func() (T, error)) (T, error) {
	result, err := dump()
	for range dumpRetries {
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
		result, err = dump()
	}
	return result, err
}

// HasKernelDatapath reports whether the openvswitch module is there. Asking loads it.
func HasKernelDatapath() bool {
	conn, err := genetlink.Dial(nil)
	if err != nil {
		return false
	}
	defer conn.Close()
	_, err = conn.GetFamily("ovs_datapath")
	return err == nil
}

func family(addr netip.Addr) int {
	if addr.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// HasLink reports whether a link exists now.
func HasLink(name string) bool {
	_, err := netlink.LinkByName(name)
	return !errors.As(err, new(netlink.LinkNotFoundError))
}

func hostPrefix(addr netip.Addr) netip.Prefix {
	return netip.PrefixFrom(addr, addr.BitLen())
}

func isUp(link *netlink.LinkAttrs) bool {
	return link.Flags&net.FlagUp != 0
}

func isLoopback(link *netlink.LinkAttrs) bool {
	return link.Flags&net.FlagLoopback != 0
}
