package host

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// routeProtocol marks Plait's routes. No routing daemon has registered the number.
const routeProtocol = 112

// Routing is what the host's routes into the gateway follow from.
type Routing struct {
	Own, Peers []netip.Prefix
	// ClusterCIDRs are routed whole, so that a node which joins needs no route of its own.
	ClusterCIDRs []netip.Prefix
	// Complete is false while there may be more peers. Routes that are not wanted then stay, unless they hold the APIServer.
	Complete  bool
	APIServer []netip.Addr
}

// mayRemove reports whether a route that is not wanted may go.
func (r Routing) mayRemove(dst netip.Prefix) bool {
	return r.Complete || slices.ContainsFunc(r.APIServer, dst.Contains)
}

// source returns the gateway's address in a destination's family, if it has one.
func (r Routing) source(dst netip.Prefix) netip.Addr {
	for _, subnet := range r.Own {
		if subnet.Addr().Is4() == dst.Addr().Is4() {
			return flows.Gateway(subnet)
		}
	}
	return netip.Addr{}
}

// reachable leaves out the prefixes of a family that this node has no subnet in.
func (r Routing) reachable(lists ...[]netip.Prefix) []netip.Prefix {
	return slices.DeleteFunc(slices.Concat(lists...), func(prefix netip.Prefix) bool { return !r.source(prefix).IsValid() })
}

// Routes keeps the host's routes into the gateway. Only one Keep may run at a time.
type Routes struct {
	// routed has the subnets and cluster CIDRs of the last Keep.
	routed atomic.Pointer[[]netip.Prefix]
	// owned has the destinations that were ours in the main table at the last Keep.
	owned map[netip.Prefix]bool
}

// Keep routes the subnets and the cluster CIDRs through the next hop.
func (r *Routes) Keep(want Routing, out *keep.Outcome) error {
	routed := slices.Concat(want.Own, want.Peers, want.ClusterCIDRs)
	r.routed.Store(&routed)
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer handle.Close()
	link, err := handle.LinkByName(api.Gateway)
	if err != nil {
		return fmt.Errorf("waiting for link %s: %w", api.Gateway, err)
	}
	main := &routeTable{Routing: want, handle: handle, link: link.Attrs().Index, number: unix.RT_TABLE_MAIN, owned: r.owned}
	bypass := &routeTable{Routing: want, handle: handle, link: link.Attrs().Index, number: bypassTable}
	if err := readRoutes(handle, main, bypass); err != nil {
		return fmt.Errorf("read the routes: %w", err)
	}

	subnets := want.reachable(want.Own, want.Peers)
	routes, taken := planRoutes(subnets, want.reachable(want.ClusterCIDRs), main.foreign)
	for _, prefix := range taken {
		out.Warn("a route that is not Plait's takes %s away from the overlay; see: ip route show %[1]s", prefix)
	}
	out.Warnings = keep.Abridge(out.Warnings)
	if err := main.sync(routes, out); err != nil {
		return err
	}
	r.owned = main.owned
	return keepBypass(bypass, subnets, taken, out)
}

// concern reports whether another program's route to dst could change which routes are wanted.
func (r *Routes) concern(dst netip.Prefix) bool {
	routed := r.routed.Load()
	return routed != nil && slices.ContainsFunc(*routed, dst.Overlaps)
}

// routeTable is one of the kernel's routing tables, for one Keep.
type routeTable struct {
	Routing
	handle       *netlink.Handle
	link, number int
	// ours says of each of our routes whether it is as it should be.
	ours    map[netip.Prefix]bool
	foreign []netip.Prefix
	// owned has the destinations at which a foreign route has replaced ours, if it is there.
	owned map[netip.Prefix]bool
}

func (t *routeTable) route(dst netip.Prefix) *netlink.Route {
	return &netlink.Route{
		Table: t.number, Dst: netipx.PrefixIPNet(dst), LinkIndex: t.link, Protocol: routeProtocol, Flags: unix.RTNH_F_ONLINK,
		Gw: flows.NextHop(dst.Addr()).AsSlice(), Src: t.source(dst).AsSlice(),
	}
}

func readRoutes(handle *netlink.Handle, tables ...*routeTable) error {
	_, err := whole(func() ([]struct{}, error) {
		for _, t := range tables {
			t.ours = map[netip.Prefix]bool{}
			t.foreign = nil
		}
		allTables := &netlink.Route{Table: unix.RT_TABLE_UNSPEC}
		return nil, handle.RouteListFilteredIter(netlink.FAMILY_ALL, allTables, netlink.RT_FILTER_TABLE, func(have netlink.Route) bool {
			for _, t := range tables {
				if have.Table == t.number && have.Dst != nil {
					t.record(have)
				}
			}
			return true
		})
	})
	return err
}

func (t *routeTable) record(have netlink.Route) {
	dst, ok := netipx.FromStdIPNet(have.Dst)
	if !ok {
		return
	}
	if have.Protocol != routeProtocol {
		t.foreign = append(t.foreign, dst)
		return
	}
	want := t.route(dst)
	t.ours[dst] = have.LinkIndex == t.link && have.Gw.Equal(want.Gw) && have.Src.Equal(want.Src) && have.MTU == 0
}

// sync adds the wanted routes, and only then removes those that they replace.
func (t *routeTable) sync(want []netip.Prefix, out *keep.Outcome) error {
	owned := make(map[netip.Prefix]bool, len(want))
	for _, prefix := range want {
		installed, err := t.install(prefix, out)
		if err != nil {
			return fmt.Errorf("add the route to %s: %w", t.describe(prefix), err)
		}
		owned[prefix] = installed
	}
	t.owned = owned
	for prefix := range t.ours {
		if owned[prefix] || !t.mayRemove(prefix) {
			continue
		}
		route := &netlink.Route{Table: t.number, Dst: netipx.PrefixIPNet(prefix), Protocol: routeProtocol, Scope: unix.RT_SCOPE_NOWHERE}
		if err := t.handle.RouteDel(route); err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("remove the route to %s: %w", t.describe(prefix), err)
		}
		out.Changed("removed the route to %s", t.describe(prefix))
	}
	return nil
}

// install reports false if a foreign route was there first.
func (t *routeTable) install(prefix netip.Prefix, out *keep.Outcome) (bool, error) {
	right, ours := t.ours[prefix]
	if right {
		return true, nil
	}
	add := t.handle.RouteAdd
	if ours || t.owned[prefix] {
		add = t.handle.RouteReplace
	}
	err := add(t.route(prefix))
	// The plan has made up for the foreign routes that were read. One that is newer needs a new plan.
	if errors.Is(err, unix.EEXIST) && slices.Contains(t.foreign, prefix) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	out.Changed("added the route to %s", t.describe(prefix))
	return true, nil
}

func (t *routeTable) describe(prefix netip.Prefix) string {
	if t.number == unix.RT_TABLE_MAIN {
		return prefix.String()
	}
	return fmt.Sprintf("%s in table %d", prefix, t.number)
}

// RoutedElsewhere returns the link by which the host would send from one of its addresses to a pod, unless that is the gateway.
func RoutedElsewhere(from, pod netip.Addr) (string, error) {
	routes, err := netlink.RouteGetWithOptions(pod.AsSlice(), &netlink.RouteGetOptions{SrcAddr: from.AsSlice()})
	if err != nil || len(routes) == 0 {
		return "", err
	}
	link, err := netlink.LinkByIndex(routes[0].LinkIndex)
	if err != nil || link.Attrs().Name == api.Gateway {
		return "", err
	}
	return link.Attrs().Name, nil
}
