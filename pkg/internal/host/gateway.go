package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// Gateway is the host's side of the gateway port, with the sysctls that let it forward.
type Gateway struct {
	Subnets []netip.Prefix
	// TunnelDevice is the link that OVS has made for the tunnel, if it makes one.
	TunnelDevice string
	// Root is where the host's /proc/sys/net is found.
	Root string
}

// KeepGateway configures the link that OVS has made. Its MTU is left to OVS, which
// keeps it at the port's mtu_request: a second writer would fight it over each new value.
func KeepGateway(_ context.Context, want Gateway, out *keep.Outcome) error {
	link, err := netlink.LinkByName(api.Gateway)
	if err != nil {
		return fmt.Errorf("waiting for link %s: %w", api.Gateway, err)
	}
	if err := want.keepSysctls(out); err != nil {
		return err
	}
	mac, attrs := flows.GatewayMAC(), link.Attrs()
	if !bytes.Equal(attrs.HardwareAddr, mac[:]) {
		err = errors.Join(err, netlink.LinkSetHardwareAddr(link, mac[:]))
		out.Changed("set the MAC of %s", api.Gateway)
	}
	if attrs.Flags&net.FlagUp == 0 {
		err = errors.Join(err, netlink.LinkSetUp(link))
		out.Changed("set %s up", api.Gateway)
	}
	if tunnel, missing := netlink.LinkByName(want.TunnelDevice); want.TunnelDevice != "" && missing == nil && tunnel.Attrs().Flags&net.FlagUp == 0 {
		err = errors.Join(err, netlink.LinkSetUp(tunnel))
		out.Changed("set %s up", want.TunnelDevice)
	}
	if err == nil {
		var addresses []netip.Prefix
		for _, subnet := range want.Subnets {
			addresses = append(addresses, netip.PrefixFrom(flows.Gateway(subnet), subnet.Bits()))
		}
		err = keepAddresses(link, addresses, out)
	}
	if err == nil {
		err = want.keepNeighbour(link, out)
	}
	if err != nil {
		return fmt.Errorf("configure link %s: %w", api.Gateway, err)
	}
	return nil
}

// keepAddresses adds no route: the node's own subnet goes through the next hop like any other.
func keepAddresses(link netlink.Link, want []netip.Prefix, out *keep.Outcome) error {
	have, err := whole(func() ([]netlink.Addr, error) { return netlink.AddrList(link, netlink.FAMILY_ALL) })
	if err != nil {
		return err
	}
	missing, name := slices.Clone(want), link.Attrs().Name
	for _, a := range have {
		prefix, _ := netipx.FromStdIPNet(a.IPNet)
		if i := slices.Index(missing, prefix); i >= 0 {
			missing = slices.Delete(missing, i, i+1)
		} else if !prefix.Addr().Is6() || !prefix.Addr().IsLinkLocalUnicast() {
			if err := netlink.AddrDel(link, &a); err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
				return fmt.Errorf("remove address %s: %w", prefix, err)
			}
			out.Changed("removed address %s from %s", prefix, name)
		}
	}
	for _, prefix := range missing {
		a := &netlink.Addr{IPNet: netipx.PrefixIPNet(prefix), Flags: unix.IFA_F_NOPREFIXROUTE | unix.IFA_F_NODAD}
		if err := netlink.AddrReplace(link, a); err != nil {
			return fmt.Errorf("add address %s: %w", prefix, err)
		}
		out.Changed("added address %s to %s", prefix, name)
	}
	return nil
}

// keepNeighbour pins the IPv6 next hop, since no flow can answer neighbour discovery.
func (g Gateway) keepNeighbour(link netlink.Link, out *keep.Outcome) error {
	addr := g.Subnets[len(g.Subnets)-1].Addr()
	if addr.Is4() {
		return nil
	}
	mac := flows.NextHopMAC()
	want := netlink.Neigh{LinkIndex: link.Attrs().Index, State: netlink.NUD_PERMANENT, IP: flows.NextHop(addr).AsSlice(), HardwareAddr: mac[:]}
	have, err := whole(func() ([]netlink.Neigh, error) { return netlink.NeighList(want.LinkIndex, netlink.FAMILY_V6) })
	if err != nil || slices.ContainsFunc(have, func(n netlink.Neigh) bool {
		return n.IP.Equal(want.IP) && n.State == want.State && bytes.Equal(n.HardwareAddr, want.HardwareAddr)
	}) {
		return err
	}
	out.Changed("pinned neighbour %s on %s", want.IP, api.Gateway)
	return netlink.NeighSet(&want)
}

func (g Gateway) keepSysctls(out *keep.Outcome) error {
	var settings [][2]string
	for _, subnet := range g.Subnets {
		if subnet.Addr().Is4() {
			settings = append(settings, [2]string{"ipv4/ip_forward", "1"}, [2]string{"ipv4/conf/" + api.Gateway + "/forwarding", "1"})
			continue
		}
		if _, err := os.Stat(g.sysctl("ipv6")); errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("the node has the subnet %s, but IPv6 is turned off in its kernel", subnet)
		}
		if g.read("ipv6/conf/all/forwarding") != "1" {
			// A router ignores advertisements unless told otherwise, and would lose its default route.
			for _, name := range advertisedLinks() {
				if path := "ipv6/conf/" + name + "/accept_ra"; g.read(path) == "1" {
					settings = append(settings, [2]string{path, "2"})
				}
			}
		}
		settings = append(settings, [2]string{"ipv6/conf/all/forwarding", "1"}, [2]string{"ipv6/conf/" + api.Gateway + "/disable_ipv6", "0"})
	}
	for _, s := range settings {
		if g.read(s[0]) == s[1] {
			continue
		}
		name := "net." + strings.ReplaceAll(s[0], "/", ".")
		if err := os.WriteFile(g.sysctl(s[0]), []byte(s[1]), 0); err != nil {
			return fmt.Errorf("set %s to %s: %w", name, s[1], err)
		}
		out.Changed("set %s to %s", name, s[1])
	}
	return nil
}

// advertisedLinks names the links that have a route from a router advertisement.
func advertisedLinks() (names []string) {
	routes, _ := netlink.RouteListFiltered(netlink.FAMILY_V6, &netlink.Route{Protocol: unix.RTPROT_RA}, netlink.RT_FILTER_PROTOCOL)
	for _, route := range routes {
		if link, err := netlink.LinkByIndex(route.LinkIndex); err == nil {
			names = append(names, link.Attrs().Name)
		}
	}
	return names
}

func (g Gateway) sysctl(path string) string { return filepath.Join(g.Root, "proc/sys/net", path) }

func (g Gateway) read(path string) string {
	text, _ := os.ReadFile(g.sysctl(path))
	return strings.TrimSpace(string(text))
}

// gatewayIndex returns 0 if there is no gateway.
func gatewayIndex() uint32 {
	link, err := netlink.LinkByName(api.Gateway)
	if err != nil {
		return 0
	}
	return uint32(link.Attrs().Index)
}
