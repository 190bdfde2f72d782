// Package host keeps what Plait needs of a node outside the switch: the gateway's
// addresses, routes, firewall rules, sysctls and files. Each Keep function reads
// what is there, and changes only what differs.
package host

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// Underlay is the node's end of its tunnels.
type Underlay struct {
	Address netip.Addr
	Link    string
	MTU     int
}

// Survey is a snapshot of the node's links and addresses.
type Survey struct {
	links     []netlink.Link
	addresses []netlink.Addr
}

// whole repeats a dump that a concurrent change cut short.
func whole[T any](dump func() ([]T, error)) ([]T, error) {
	const attempts = 50
	result, err := dump()
	for i := 0; i < attempts && errors.Is(err, netlink.ErrDumpInterrupted); i++ {
		result, err = dump()
	}
	return result, err
}

// TakeSurvey reads the node's links and addresses.
func TakeSurvey() (s Survey, err error) {
	if s.links, err = whole(netlink.LinkList); err == nil {
		s.links = slices.DeleteFunc(s.links, func(l netlink.Link) bool { return pods.IsLink(l.Attrs().Name) })
		s.addresses, err = whole(func() ([]netlink.Addr, error) { return netlink.AddrList(nil, netlink.FAMILY_ALL) })
	}
	if err != nil {
		return Survey{}, fmt.Errorf("read the node's links and addresses: %w", err)
	}
	return s, nil
}

// HasLink reports whether a link exists.
func (s Survey) HasLink(name string) bool {
	return slices.ContainsFunc(s.links, func(l netlink.Link) bool { return l.Attrs().Name == name })
}

// HasAddress reports whether any link has an address.
func (s Survey) HasAddress(addr netip.Addr) bool {
	return slices.ContainsFunc(s.addresses, func(a netlink.Addr) bool { return a.IP.Equal(addr.AsSlice()) })
}

// held yields each address with the link that has it, leaving out Plait's own links.
func (s Survey) held(yield func(netip.Addr, *netlink.LinkAttrs) bool) {
	for _, a := range s.addresses {
		addr, _ := netipx.FromStdIP(a.IP)
		i := slices.IndexFunc(s.links, func(l netlink.Link) bool { return l.Attrs().Index == a.LinkIndex })
		if i >= 0 && !strings.HasPrefix(s.links[i].Attrs().Name, api.DevicePrefix) && !yield(addr, s.links[i].Attrs()) {
			return
		}
	}
}

// Underlay finds the address that a selector, an interface name or a CIDR, picks.
// Of several it prefers the node's own, and then one of that family. An empty
// selector picks the node's own.
func (s Survey) Underlay(selector string, own netip.Addr) (Underlay, error) {
	cidr, _ := netip.ParsePrefix(selector)
	var best Underlay
	bestScore := 0
	for addr, link := range s.held {
		picked := selector == "" && addr == own || link.Name == selector || cidr.Contains(addr)
		if !picked || !addr.IsGlobalUnicast() {
			continue
		}
		score := 1
		for _, preferred := range []bool{addr == own, addr.Is4() == own.Is4(), link.Flags&net.FlagUp != 0} {
			if score *= 2; preferred {
				score++
			}
		}
		if score > bestScore {
			best, bestScore = Underlay{addr, link.Name, link.MTU}, score
		}
		if score == bestScore && link.Flags&net.FlagLoopback != 0 { // announced by a routing daemon, over the other links
			best.MTU = s.smallestMTU()
		}
	}
	switch {
	case bestScore > 0:
		return best, nil
	case selector == "":
		return best, fmt.Errorf("no interface has the node's address %s; correct that address, or pick an interface with the underlay setting", own)
	}
	return best, fmt.Errorf("no address of this node fits the underlay setting %q", selector)
}

func (s Survey) smallestMTU() int {
	smallest := 0
	for _, link := range s.held {
		if link.Flags&net.FlagLoopback == 0 && link.Flags&net.FlagUp != 0 && (smallest == 0 || link.MTU < smallest) {
			smallest = link.MTU
		}
	}
	if smallest == 0 {
		return 1500
	}
	return smallest
}

// DefaultRouteSource returns the address from which the default route sends, in IPv4 if there is one.
func DefaultRouteSource() netip.Addr {
	// These are reserved for documentation, so only a default route leads to them. No packet is sent.
	for _, far := range []string{"203.0.113.1", "3fff::1"} {
		routes, err := netlink.RouteGet(net.ParseIP(far))
		if err != nil || len(routes) == 0 {
			continue
		}
		if source, ok := netipx.FromStdIP(routes[0].Src); ok && source.IsGlobalUnicast() {
			return source
		}
	}
	return netip.Addr{}
}

// Obstacle returns an error if a device of someone else's has one of the gateway's
// addresses, or the tunnel's UDP port.
func (s Survey) Obstacle(gateways []netip.Addr, port int) error {
	for addr, link := range s.held {
		if slices.Contains(gateways, addr) {
			return fmt.Errorf("device %s already has the gateway address %s; if an earlier network left it, remove it with: ip link delete %[1]s", link.Name, addr)
		}
	}
	for _, link := range s.links {
		used := 0
		switch l := link.(type) {
		case *netlink.Vxlan:
			used = l.Port
		case *netlink.Geneve:
			used = int(l.Dport)
		}
		name := link.Attrs().Name
		madeByOVS := strings.HasPrefix(name, "vxlan_sys_") || strings.HasPrefix(name, "genev_sys_")
		if used != 0 && used == port && !madeByOVS {
			return fmt.Errorf("device %s already uses the tunnel's UDP port %d; remove it, or set another tunnel port on all nodes", name, port)
		}
	}
	return nil
}

// HasKernelDatapath reports whether the openvswitch module is there. Asking loads it.
func HasKernelDatapath() bool {
	_, err := netlink.GenlFamilyGet("ovs_datapath")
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
