package host

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/plait-net/plait/ovs/openflow"
)

const ethernetMTU = 1500

// Underlay is the node's end of its tunnels.
type Underlay struct {
	Address netip.Addr
	Link    string
	MTU     int
	// Network has the addresses on that link.
	Network netip.Prefix
	// MAC is zero unless the link is an Ethernet one.
	MAC openflow.MAC
}

// Underlay finds the address that a selector, an interface name or a CIDR, picks.
// Of several it prefers the node's own, and then one of that family. An empty
// selector picks the node's own.
func (s Survey) Underlay(selector string, own netip.Addr) (Underlay, error) {
	var best Underlay
	bestScore := -1
	for addr, link := range s.hostAddresses {
		if !addr.IsGlobalUnicast() || !selects(selector, own, addr, link) {
			continue
		}
		score := underlayScore(own, addr, link)
		if score > bestScore {
			best = Underlay{Address: addr, Link: link.Name, MTU: link.MTU, Network: s.networkOf(addr, link), MAC: macOf(link)}
			bestScore = score
		}
		// A routing daemon announces an address on the loopback link, so its packets go over the other links.
		if score == bestScore && isLoopback(link) {
			best.MTU = s.smallestMTU()
		}
	}
	if best.Address.IsValid() {
		return best, nil
	}
	if selector == "" {
		return Underlay{}, fmt.Errorf("no interface has the node's address %s; "+
			"correct that address, or pick an interface with the underlay setting", own)
	}
	return Underlay{}, fmt.Errorf("no address of this node fits the underlay setting %q", selector)
}

func (s Survey) networkOf(addr netip.Addr, link *netlink.LinkAttrs) netip.Prefix {
	for _, have := range s.addresses {
		if prefix, _ := netipx.FromStdIPNet(have.IPNet); have.LinkIndex == link.Index && prefix.Addr() == addr {
			return prefix.Masked()
		}
	}
	return hostPrefix(addr)
}

func macOf(link *netlink.LinkAttrs) openflow.MAC {
	if link.EncapType != "ether" || len(link.HardwareAddr) != len(openflow.MAC{}) {
		return openflow.MAC{}
	}
	return openflow.MAC(link.HardwareAddr)
}

// selects reports whether a selector of Underlay matches an address on a link.
func selects(selector string, own, addr netip.Addr, link *netlink.LinkAttrs) bool {
	if selector == "" {
		return addr == own
	}
	if cidr, err := netip.ParsePrefix(selector); err == nil {
		return cidr.Contains(addr)
	}
	return link.Name == selector
}

// underlayScore is higher for a better choice.
func underlayScore(own, addr netip.Addr, link *netlink.LinkAttrs) int {
	// Each preference outweighs all later ones together.
	const (
		forOwnAddress = 4
		forOwnFamily  = 2
		forLinkUp     = 1
	)
	score := 0
	if addr == own {
		score += forOwnAddress
	}
	if addr.Is4() == own.Is4() {
		score += forOwnFamily
	}
	if isUp(link) {
		score += forLinkUp
	}
	return score
}

// smallestMTU returns the smallest MTU of the links that are up and have an address, except for loopback.
func (s Survey) smallestMTU() int {
	smallest := 0
	for _, link := range s.hostAddresses {
		if isLoopback(link) || !isUp(link) {
			continue
		}
		if smallest == 0 || link.MTU < smallest {
			smallest = link.MTU
		}
	}
	if smallest == 0 {
		return ethernetMTU
	}
	return smallest
}

// DefaultRouteSource returns the address from which the default route sends, in IPv4 if there is one.
func DefaultRouteSource() netip.Addr {
	// These are reserved for documentation, so only a default route leads to them. No packet is sent.
	for _, destination := range []string{"203.0.113.1", "3fff::1"} {
		routes, err := netlink.RouteGet(net.ParseIP(destination))
		if err != nil || len(routes) == 0 {
			continue
		}
		if source, ok := netipx.FromStdIP(routes[0].Src); ok && source.IsGlobalUnicast() {
			return source
		}
	}
	return netip.Addr{}
}
