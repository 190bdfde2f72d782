package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// Gateway is the host's side of the gateway port, with the sysctls that let it forward.
type Gateway struct {
	Subnets []netip.Prefix
	// TunnelDevices has the links that OVS has made for the tunnels, if it makes any.
	TunnelDevices []string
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
	if err := want.configure(link, out); err != nil {
		return fmt.Errorf("configure link %s: %w", api.Gateway, err)
	}
	return nil
}

func (g Gateway) configure(link netlink.Link, out *keep.Outcome) error {
	macErr := keepGatewayMAC(link, out)
	upErr := keepUp(link, out)
	tunnelErr := g.keepTunnelsUp(out)
	if err := errors.Join(macErr, upErr, tunnelErr); err != nil {
		return err
	}
	if err := keepAddresses(link, g.addresses(), out); err != nil {
		return err
	}
	return g.keepNeighbour(link, out)
}

func (g Gateway) addresses() []netip.Prefix {
	var addresses []netip.Prefix
	for _, subnet := range g.Subnets {
		addresses = append(addresses, netip.PrefixFrom(flows.Gateway(subnet), subnet.Bits()))
	}
	return addresses
}

func keepGatewayMAC(link netlink.Link, out *keep.Outcome) error {
	mac := flows.GatewayMAC()
	if bytes.Equal(link.Attrs().HardwareAddr, mac[:]) {
		return nil
	}
	out.Changed("set the MAC of %s", api.Gateway)
	return netlink.LinkSetHardwareAddr(link, mac[:])
}

func keepUp(link netlink.Link, out *keep.Outcome) error {
	if isUp(link.Attrs()) {
		return nil
	}
	out.Changed("set %s up", link.Attrs().Name)
	return netlink.LinkSetUp(link)
}

func (g Gateway) keepTunnelsUp(out *keep.Outcome) error {
	for _, name := range g.TunnelDevices {
		tunnel, err := netlink.LinkByName(name)
		if err != nil {
			continue // OVS has yet to make it
		}
		if err := keepUp(tunnel, out); err != nil {
			return err
		}
	}
	return nil
}

// keepNeighbour pins the IPv6 next hop, since no flow can answer neighbour discovery.
func (g Gateway) keepNeighbour(link netlink.Link, out *keep.Outcome) error {
	// IPv6 comes last.
	subnet := g.Subnets[len(g.Subnets)-1]
	if subnet.Addr().Is4() {
		return nil
	}
	mac := flows.NextHopMAC()
	want := netlink.Neigh{
		LinkIndex:    link.Attrs().Index,
		State:        netlink.NUD_PERMANENT,
		IP:           flows.NextHop(subnet.Addr()).AsSlice(),
		HardwareAddr: mac[:],
	}
	neighbours, err := retryDump(func() ([]netlink.Neigh, error) {
		return netlink.NeighList(want.LinkIndex, netlink.FAMILY_V6)
	})
	if err != nil {
		return err
	}
	for _, have := range neighbours {
		if sameNeighbour(have, want) {
			return nil
		}
	}
	out.Changed("pinned neighbour %s on %s", want.IP, api.Gateway)
	return netlink.NeighSet(&want)
}

func sameNeighbour(a, b netlink.Neigh) bool {
	return a.IP.Equal(b.IP) && a.State == b.State && bytes.Equal(a.HardwareAddr, b.HardwareAddr)
}

// gatewayIndex returns 0 if there is no gateway.
func gatewayIndex() uint32 {
	link, err := netlink.LinkByName(api.Gateway)
	if err != nil {
		return 0
	}
	return uint32(link.Attrs().Index)
}
