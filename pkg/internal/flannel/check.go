package flannel

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
)

// CheckNode returns why flannel, as it is set up on this node, cannot be replaced. It changes nothing.
// Of the peers it takes only their subnets and addresses, to recognise flannel's routes.
func CheckNode(self cluster.Node, peers []cluster.Node) error {
	h, err := readHost()
	if err != nil {
		return err
	}
	return h.check(self, peers)
}

// hostState is what the check reads of the host.
type hostState struct {
	devices   []*netlink.Vxlan
	addresses []netip.Addr
	// routes has those of the main table.
	routes []netlink.Route
}

func readHost() (hostState, error) {
	links, err := listLinks()
	if err != nil {
		return hostState{}, err
	}
	addresses, err := addressesOf(nil)
	if err != nil {
		return hostState{}, err
	}
	routes, err := netlink.RouteList(nil, netlink.FAMILY_ALL)
	if err != nil {
		return hostState{}, fmt.Errorf("read the routes: %w", err)
	}
	return hostState{devices: devicesAmong(links), addresses: addresses, routes: routes}, nil
}

func (h hostState) check(self cluster.Node, peers []cluster.Node) error {
	for _, device := range h.devices {
		if err := checkDevice(device); err != nil {
			return err
		}
	}
	if self.Flannel == nil {
		return h.checkUnannounced()
	}
	if err := checkAnnounced(self); err != nil {
		return err
	}
	for _, subnet := range self.Subnets {
		if public := self.Flannel.End(subnet).Address; !slices.Contains(h.addresses, public) {
			return fmt.Errorf("flannel announces the public address %s, which no link of this node has; "+
				"nodes behind address translation are not supported", public)
		}
	}
	return h.checkRoutes(self, peers)
}

func checkDevice(device *netlink.Vxlan) error {
	switch port := int(config.FlannelVXLAN.Port); {
	case device.VxlanId != vni:
		return fmt.Errorf("device %s has the VNI %d, and only %d is supported", device.Name, device.VxlanId, vni)
	case device.Port != port:
		return fmt.Errorf("device %s uses UDP port %d, and only %d is supported", device.Name, device.Port, port)
	case device.GBP:
		return fmt.Errorf("device %s uses GBP, which is not supported", device.Name)
	}
	return nil
}

// checkUnannounced recognises a flannel that has peers although the Node does not show it.
func (h hostState) checkUnannounced() error {
	for _, device := range h.devices {
		leadsToPeer := func(route netlink.Route) bool { return route.LinkIndex == device.Index && route.Gw != nil }
		if slices.ContainsFunc(h.routes, leadsToPeer) {
			return fmt.Errorf("device %s has routes to peers, but this Node lacks flannel's annotations; "+
				"flannel with etcd, or with another --kube-annotation-prefix, is not supported", device.Name)
		}
	}
	return nil
}

// checkRoutes looks for routes that would outlast flannel's devices, and take subnets away from Plait.
func (h hostState) checkRoutes(self cluster.Node, peers []cluster.Node) error {
	publicAddresses := map[netip.Prefix]netip.Addr{}
	for _, peer := range peers {
		if peer.Flannel == nil {
			continue
		}
		for _, subnet := range peer.Subnets {
			publicAddresses[subnet] = peer.Flannel.End(subnet).Address
		}
	}
	for _, route := range h.routes {
		if route.Dst == nil {
			continue
		}
		subnet, _ := netipx.FromStdIPNet(route.Dst)
		via, hasVia := netipx.FromStdIP(route.Gw)
		if hasVia && via == publicAddresses[subnet] {
			return fmt.Errorf("the route to %s leads straight to %s; flannel's DirectRouting is not supported", subnet, via)
		}
		if route.Type == unix.RTN_BLACKHOLE && slices.Contains(self.Subnets, subnet) {
			return fmt.Errorf("this node's subnet has a blackhole route, as flanneld --ip-blackhole-route makes one; "+
				"remove it with: ip route delete blackhole %s", subnet)
		}
	}
	return nil
}
