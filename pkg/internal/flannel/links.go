package flannel

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/keep"
)

const (
	// bridgeName is that of the pods' bridge. Other networks use it too.
	bridgeName = "cni0"
	// strandedAlias marks the link of a pod that has lost that bridge. It outlasts the agent, and ends with the pod.
	strandedAlias = "cut off from flannel's cni0: recreate this pod"
)

// deviceName matches flannel's VXLAN devices, which are named by their VNI.
var deviceName = regexp.MustCompile(`^flannel(-v6)?\.[0-9]+$`)

// IsLink reports whether Clean removes a link that has the given addresses, on a node with the given subnets.
func IsLink(link netlink.Link, addresses []netip.Addr, subnets []netip.Prefix) bool {
	holdsGateway := func(subnet netip.Prefix) bool { return slices.Contains(addresses, flows.Gateway(subnet)) }
	return isDevice(link) || isBridge(link) && slices.ContainsFunc(subnets, holdsGateway)
}

func isDevice(link netlink.Link) bool {
	_, isVXLAN := link.(*netlink.Vxlan)
	return isVXLAN && deviceName.MatchString(link.Attrs().Name)
}

func isBridge(link netlink.Link) bool {
	_, ok := link.(*netlink.Bridge)
	return ok && link.Attrs().Name == bridgeName
}

func devicesAmong(links []netlink.Link) []*netlink.Vxlan {
	var devices []*netlink.Vxlan
	for _, link := range links {
		if isDevice(link) {
			devices = append(devices, link.(*netlink.Vxlan))
		}
	}
	return devices
}

func listLinks() ([]netlink.Link, error) {
	links, err := netlink.LinkList()
	if err != nil {
		return nil, fmt.Errorf("read the links: %w", err)
	}
	return links, nil
}

// addressesOf returns those of all links if link is nil.
func addressesOf(link netlink.Link) ([]netip.Addr, error) {
	found, err := netlink.AddrList(link, netlink.FAMILY_ALL)
	if err != nil {
		return nil, fmt.Errorf("read the addresses: %w", err)
	}
	addresses := make([]netip.Addr, len(found))
	for i, address := range found {
		addresses[i], _ = netipx.FromStdIP(address.IP)
	}
	return addresses, nil
}

// removeLinks takes flannel's routes and neighbours with them.
func removeLinks(subnets []netip.Prefix, out *keep.Outcome) error {
	links, err := listLinks()
	if err != nil {
		return err
	}
	for _, link := range links {
		var addresses []netip.Addr
		if isBridge(link) {
			addresses, err = addressesOf(link)
		}
		if err != nil {
			return err
		}
		if !IsLink(link, addresses, subnets) {
			continue
		}
		if err := markPods(link, links); err != nil {
			return err
		}
		if err := netlink.LinkDel(link); err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("delete link %s: %w", link.Attrs().Name, err)
		}
		out.Changed("deleted flannel's link %s", link.Attrs().Name)
	}
	return nil
}

// markPods marks the veths among a bridge's ports.
func markPods(bridge netlink.Link, links []netlink.Link) error {
	for _, link := range links {
		_, isVeth := link.(*netlink.Veth)
		if !isVeth || link.Attrs().MasterIndex != bridge.Attrs().Index {
			continue
		}
		if err := netlink.LinkSetAlias(link, strandedAlias); err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("set the alias of link %s: %w", link.Attrs().Name, err)
		}
	}
	return nil
}

// StrandedPods counts the pods that were on flannel's bridge when Clean removed it, and still exist.
func StrandedPods() (int, error) {
	links, err := listLinks()
	count := 0
	for _, link := range links {
		if link.Attrs().Alias == strandedAlias {
			count++
		}
	}
	return count, err
}
