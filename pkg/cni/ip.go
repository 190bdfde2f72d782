package cni

import (
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
)

func familyOf(addr netip.Addr) int {
	if addr.Is4() {
		return netlink.FAMILY_V4
	}
	return netlink.FAMILY_V6
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

func toAddr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

// hostNet returns the network that holds one address alone.
func hostNet(addr netip.Addr) *net.IPNet {
	return ipNet(netip.PrefixFrom(addr, addr.BitLen()))
}

// defaultDestination returns the default route's destination in an address's family.
func defaultDestination(addr netip.Addr) *net.IPNet {
	return ipNet(netip.PrefixFrom(addr, 0).Masked())
}
