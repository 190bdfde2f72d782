package host

import (
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// routeProtocol marks Plait's routes. No routing daemon has registered the number.
const routeProtocol = 112

// Routing is the input from which the host's routes into the gateway are planned.
type Routing struct {
	// Own has the subnets of this node, and Peers those of the others.
	Own   []netip.Prefix
	Peers []netip.Prefix
	// ClusterCIDRs are routed whole, so that a node which joins needs no route of its own.
	ClusterCIDRs []netip.Prefix
	// Limits has the MTU of the subnets and pods that take less than the gateway does. Each gets a route of its own.
	Limits map[netip.Prefix]int
	// Complete is false while there may be more peers.
	// Routes that are not wanted then stay, unless they cover an address of the APIServer.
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

// reachable joins some lists, and leaves out the prefixes of a family that this node has no subnet in.
func (r Routing) reachable(lists ...[]netip.Prefix) []netip.Prefix {
	unreachable := func(prefix netip.Prefix) bool { return !r.source(prefix).IsValid() }
	return slices.DeleteFunc(slices.Concat(lists...), unreachable)
}

// withLimited adds a route for each limit within the given routes, except where a foreign route has taken the place.
func (r Routing) withLimited(routes, taken []netip.Prefix) []netip.Prefix {
	if len(r.Limits) == 0 {
		return routes
	}
	routed, lost := setOf(routes), setOf(taken)
	for prefix := range r.Limits {
		if routed.ContainsPrefix(prefix) && !lost.ContainsPrefix(prefix) {
			routes = append(routes, prefix)
		}
	}
	slices.SortFunc(routes, netip.Prefix.Compare)
	return slices.Compact(routes)
}

// Routes keeps the host's routes into the gateway. Only one Keep may run at a time.
type Routes struct {
	// routed has the subnets and cluster CIDRs of the last Keep.
	routed atomic.Pointer[[]netip.Prefix]
	// owned has the destinations that were ours in the main table at the last Keep.
	owned []netip.Prefix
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

	gateway := uint32(link.Attrs().Index)
	main := &routeTable{Routing: want, gatewayIndex: gateway, number: unix.RT_TABLE_MAIN, owned: r.owned}
	bypass := &routeTable{Routing: want, gatewayIndex: gateway, number: bypassTable}
	if err := readRoutes(main, bypass); err != nil {
		return fmt.Errorf("read the routes: %w", err)
	}

	subnets := want.reachable(want.Own, want.Peers)
	clusterCIDRs := want.reachable(want.ClusterCIDRs)
	routes, taken := planRoutes(subnets, clusterCIDRs, main.foreign)
	for _, prefix := range taken {
		out.Warn("a route that is not Plait's takes %s away from the overlay; see: ip route show %[1]s", prefix)
	}
	out.Warnings = keep.Abridge(out.Warnings)
	if err := main.sync(want.withLimited(routes, taken), out); err != nil {
		return err
	}
	r.owned = main.owned
	return keepBypass(handle, bypass, subnets, taken, out)
}

// affectedBy reports whether another program's route to dst could change which routes are wanted.
func (r *Routes) affectedBy(dst netip.Prefix) bool {
	routed := r.routed.Load()
	return routed != nil && slices.ContainsFunc(*routed, dst.Overlaps)
}

// RoutedElsewhere returns the link by which the host would send from one of its
// addresses to a pod. It returns "" if that is the gateway, as it should be.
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
