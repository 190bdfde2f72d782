package cni

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/api"
)

// The switch drops a packet that leaves a pod by another interface than the one
// that has its source address. In a pod with several interfaces, each address
// therefore gets a rule, which selects a table with a default route through its interface.
const (
	// sourceRulePriority puts those rules just ahead of the main table.
	sourceRulePriority = 32760
	// sourceTableBase plus a link's index is the number of its table.
	sourceTableBase = 28000
	// laterMetricBase plus a link's index is the metric of a later interface's routes in
	// the main table. It is above the kernel's defaults, and indexes grow, so the oldest interface wins.
	laterMetricBase = 2000
)

// addAddress gives a link one of its addresses, with the routes that go with it.
func (s *sandbox) addAddress(link netlink.Link, a api.Address, gatewayMAC net.HardwareAddr) error {
	index := link.Attrs().Index
	isLaterInterface, err := s.hasRouteTo(a.Gateway)
	if err != nil {
		return err
	}
	metric := 0
	if isLaterInterface {
		metric = laterMetricBase + index
	}

	addr := &netlink.Addr{IPNet: ipNet(a.Prefix)}
	if a.Gateway.Is6() {
		// The switch cannot answer neighbour discovery, so all traffic goes through a pinned gateway.
		addr.Flags = unix.IFA_F_NOPREFIXROUTE | unix.IFA_F_NODAD
		if err := s.pinGateway(index, a.Gateway, gatewayMAC, metric); err != nil {
			return fmt.Errorf("pin gateway %s: %w", a.Gateway, err)
		}
	}
	if err := s.inside.AddrAdd(link, addr); err != nil {
		return fmt.Errorf("add address %s: %w", a.Prefix, err)
	}

	route := defaultRoute(index, a.Gateway)
	route.Priority = metric
	if err := s.inside.RouteAdd(route); err != nil {
		return fmt.Errorf("add the default route through %s: %w", a.Gateway, err)
	}
	if isLaterInterface {
		return s.routeBySource(a)
	}
	return nil
}

// pinGateway adds a permanent neighbour entry for the gateway, and a route to it.
func (s *sandbox) pinGateway(linkIndex int, gateway netip.Addr, mac net.HardwareAddr, metric int) error {
	neighbourErr := s.inside.NeighSet(&netlink.Neigh{
		LinkIndex:    linkIndex,
		State:        netlink.NUD_PERMANENT,
		IP:           gateway.AsSlice(),
		HardwareAddr: mac,
	})
	routeErr := s.inside.RouteAdd(&netlink.Route{LinkIndex: linkIndex, Dst: hostNet(gateway), Priority: metric})
	return errors.Join(neighbourErr, routeErr)
}

func defaultRoute(linkIndex int, gateway netip.Addr) *netlink.Route {
	return &netlink.Route{LinkIndex: linkIndex, Dst: defaultDestination(gateway), Gw: gateway.AsSlice()}
}

// hasRouteTo reports whether the pod has a route that covers the gateway already,
// such as another interface's default route.
func (s *sandbox) hasRouteTo(gateway netip.Addr) (bool, error) {
	routes, err := s.inside.RouteList(nil, familyOf(gateway))
	if err != nil {
		return false, fmt.Errorf("list the routes: %w", err)
	}
	return slices.ContainsFunc(routes, func(route netlink.Route) bool {
		return route.Dst != nil && route.Dst.Contains(gateway.AsSlice())
	}), nil
}

// addressesIn returns the pod's addresses in a subnet, on any link.
func (s *sandbox) addressesIn(subnet netip.Prefix) ([]netlink.Addr, error) {
	addrs, err := s.inside.AddrList(nil, familyOf(subnet.Addr()))
	if err != nil {
		return nil, fmt.Errorf("list the addresses: %w", err)
	}
	outside := func(addr netlink.Addr) bool { return !subnet.Contains(toAddr(addr.IP)) }
	return slices.DeleteFunc(addrs, outside), nil
}

// routeBySource gives a rule and a table to each address in a's subnet. An earlier
// interface needs them too, since Multus may move the default route away from it.
func (s *sandbox) routeBySource(a api.Address) error {
	addrs, err := s.addressesIn(a.Prefix)
	if err != nil {
		return err
	}
	for _, addr := range addrs {
		table := sourceTableBase + addr.LinkIndex
		route := defaultRoute(addr.LinkIndex, a.Gateway)
		route.Table = table
		if err := s.inside.RouteReplace(route); err != nil {
			return fmt.Errorf("add the route for packets from %s: %w", addr.IP, err)
		}
		rule := netlink.NewRule()
		rule.Priority = sourceRulePriority
		rule.Src = hostNet(toAddr(addr.IP))
		rule.Table = table
		if err := s.inside.RuleAdd(rule); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("add the rule for packets from %s: %w", addr.IP, err)
		}
	}
	return nil
}

// pruneSourceRules deletes the rules of links that are gone. Their tables went with them.
func (s *sandbox) pruneSourceRules() error {
	rules, err := s.inside.RuleList(netlink.FAMILY_ALL)
	if err != nil {
		return fmt.Errorf("list the container's routing rules: %w", err)
	}
	for _, rule := range rules {
		if !isSourceRule(rule) {
			continue
		}
		linkIndex := rule.Table - sourceTableBase
		_, err := s.inside.LinkByIndex(linkIndex)
		if isGone(err) {
			err = s.inside.RuleDel(&rule)
		}
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("delete the rule for packets from %s: %w", rule.Src.IP, err)
		}
	}
	return nil
}

// isSourceRule reports whether a rule is one that routeBySource adds.
func isSourceRule(rule netlink.Rule) bool {
	return rule.Priority == sourceRulePriority && rule.Table > sourceTableBase && rule.Src != nil
}

// verifySource checks that packets from an address leave by its own link, if the pod has another in that subnet.
func (s *sandbox) verifySource(link netlink.Link, a api.Address) error {
	addrs, err := s.addressesIn(a.Prefix)
	if err != nil {
		return err
	}
	if len(addrs) <= 1 {
		return nil
	}
	fromAddress := &netlink.RouteGetOptions{SrcAddr: a.Prefix.Addr().AsSlice()}
	routes, err := s.inside.RouteGetWithOptions(a.Gateway.AsSlice(), fromAddress)
	if err != nil {
		return fmt.Errorf("find the route for packets from %s: %w", a.Prefix.Addr(), err)
	}
	if len(routes) == 0 || routes[0].LinkIndex != link.Attrs().Index {
		return fmt.Errorf("packets from %s do not leave by %s", a.Prefix.Addr(), link.Attrs().Name)
	}
	return nil
}
