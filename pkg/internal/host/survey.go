package host

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// Survey is a snapshot of the node's links and addresses. It leaves out the pods' links.
type Survey struct {
	links     []netlink.Link
	addresses []netlink.Addr
}

// TakeSurvey reads the node's links and addresses.
func TakeSurvey() (Survey, error) {
	links, err := retryDump(netlink.LinkList)
	if err != nil {
		return Survey{}, fmt.Errorf("read the node's links and addresses: %w", err)
	}
	addresses, err := listAddresses(nil)
	if err != nil {
		return Survey{}, fmt.Errorf("read the node's links and addresses: %w", err)
	}
	links = slices.DeleteFunc(links, func(link netlink.Link) bool {
		return pods.IsLink(link.Attrs().Name)
	})
	return Survey{links: links, addresses: addresses}, nil
}

// Without returns the survey as it would be if some links were gone. gone is given each link with its addresses.
func (s Survey) Without(gone func(netlink.Link, []netip.Addr) bool) Survey {
	held := map[int][]netip.Addr{}
	for _, address := range s.addresses {
		addr, _ := netipx.FromStdIP(address.IP)
		held[address.LinkIndex] = append(held[address.LinkIndex], addr)
	}
	s.links = slices.DeleteFunc(slices.Clone(s.links), func(link netlink.Link) bool {
		return gone(link, held[link.Attrs().Index])
	})
	s.addresses = slices.DeleteFunc(slices.Clone(s.addresses), func(address netlink.Addr) bool {
		return s.linkByIndex(address.LinkIndex) == nil
	})
	return s
}

// HasLink reports whether a link exists.
func (s Survey) HasLink(name string) bool {
	return slices.ContainsFunc(s.links, func(link netlink.Link) bool {
		return link.Attrs().Name == name
	})
}

// HasAddress reports whether any link has an address.
func (s Survey) HasAddress(addr netip.Addr) bool {
	return slices.ContainsFunc(s.addresses, func(have netlink.Addr) bool {
		return have.IP.Equal(addr.AsSlice())
	})
}

// ipvsLink is where kube-proxy in IPVS mode puts the address of every Service.
const ipvsLink = "kube-ipvs0"

// Held returns the addresses on which the host's own programs can listen, in order.
func (s Survey) Held() []netip.Addr {
	var held []netip.Addr
	for addr, link := range s.hostAddresses {
		if link.Name != ipvsLink && addr.IsGlobalUnicast() {
			held = append(held, addr)
		}
	}
	slices.SortFunc(held, netip.Addr.Compare)
	return slices.Compact(held)
}

// hostAddresses yields each address with the link that has it, leaving out Plait's own links.
func (s Survey) hostAddresses(yield func(netip.Addr, *netlink.LinkAttrs) bool) {
	for _, address := range s.addresses {
		link := s.linkByIndex(address.LinkIndex)
		if link == nil || strings.HasPrefix(link.Name, api.DevicePrefix) {
			continue
		}
		addr, _ := netipx.FromStdIP(address.IP)
		if !yield(addr, link) {
			return
		}
	}
}

// linkByIndex returns nil if there is no such link.
func (s Survey) linkByIndex(index int) *netlink.LinkAttrs {
	for _, link := range s.links {
		if link.Attrs().Index == index {
			return link.Attrs()
		}
	}
	return nil
}

// Obstacle returns an error if a device of someone else's has one of the gateway's
// addresses, or the tunnel's UDP port.
func (s Survey) Obstacle(gateways []netip.Addr, port int) error {
	for addr, link := range s.hostAddresses {
		if slices.Contains(gateways, addr) {
			return fmt.Errorf("device %s already has the gateway address %s; "+
				"if an earlier network left it, remove it with: ip link delete %[1]s", link.Name, addr)
		}
	}
	if port == 0 {
		return nil // GRE has no port
	}
	for _, link := range s.links {
		name := link.Attrs().Name
		madeByOVS := strings.HasPrefix(name, "vxlan_sys_") || strings.HasPrefix(name, "genev_sys_")
		if tunnelPortOf(link) == port && !madeByOVS {
			return fmt.Errorf("device %s already uses the tunnel's UDP port %d; "+
				"remove it, or set another tunnel port on all nodes", name, port)
		}
	}
	return nil
}

// tunnelPortOf returns the UDP port of a VXLAN or Geneve device, and 0 for any other.
func tunnelPortOf(link netlink.Link) int {
	switch link := link.(type) {
	case *netlink.Vxlan:
		return link.Port
	case *netlink.Geneve:
		return int(link.Dport)
	}
	return 0
}
