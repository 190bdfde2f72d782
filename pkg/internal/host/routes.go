package host

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// routeProtocol marks Plait's routes. No routing daemon has registered the number.
const routeProtocol = 112

// Routes keeps the host's routes into the gateway. It is not safe for concurrent use.
type Routes struct {
	// owned has the destinations that were ours at the last Keep.
	owned map[netip.Prefix]bool
}

// Keep routes the node's own subnets and the destinations through the next hop,
// merged into as few routes as cover the same addresses. It removes other routes
// of Plait's only if the destinations are complete.
func (r *Routes) Keep(own, destinations []netip.Prefix, complete bool, out *keep.Outcome) error {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer handle.Close()
	link, err := handle.LinkByName(api.Gateway)
	if err != nil {
		return fmt.Errorf("waiting for link %s: %w", api.Gateway, err)
	}
	t := routeTable{handle: handle, link: link.Attrs().Index, own: own}
	var builder netipx.IPSetBuilder
	for _, prefix := range slices.Concat(own, destinations) {
		if t.source(prefix).IsValid() {
			builder.AddPrefix(prefix)
		}
	}
	set, err := builder.IPSet()
	if err != nil {
		return err
	}
	want := set.Prefixes()
	if err := t.read(set, out); err != nil {
		return fmt.Errorf("read the routes: %w", err)
	}
	owned := make(map[netip.Prefix]bool, len(want))
	// New routes go in before the ones they replace come out.
	for _, prefix := range want {
		right, ours := t.ours[prefix]
		delete(t.ours, prefix)
		if !right {
			add := handle.RouteAdd
			if ours || r.owned[prefix] {
				add = handle.RouteReplace
			}
			if err := add(t.route(prefix)); errors.Is(err, unix.EEXIST) {
				continue // read has warned of it
			} else if err != nil {
				return fmt.Errorf("add the route to %s: %w", prefix, err)
			}
			out.Changed("added the route to %s", prefix)
		}
		owned[prefix] = true
	}
	r.owned = owned
	for prefix := range t.ours {
		if !complete {
			break
		}
		err := handle.RouteDel(&netlink.Route{Dst: netipx.PrefixIPNet(prefix), Protocol: routeProtocol, Scope: unix.RT_SCOPE_NOWHERE})
		if err != nil && !errors.Is(err, unix.ESRCH) {
			return fmt.Errorf("remove the route to %s: %w", prefix, err)
		}
		out.Changed("removed the route to %s", prefix)
	}
	out.Warnings = keep.Abridge(out.Warnings)
	return nil
}

type routeTable struct {
	handle *netlink.Handle
	link   int
	own    []netip.Prefix
	// ours says of each of our routes whether it is as it should be.
	ours map[netip.Prefix]bool
}

// source returns the gateway's address in a destination's family, if it has one.
func (t *routeTable) source(dst netip.Prefix) netip.Addr {
	for _, subnet := range t.own {
		if subnet.Addr().Is4() == dst.Addr().Is4() {
			return flows.Gateway(subnet)
		}
	}
	return netip.Addr{}
}

func (t *routeTable) route(dst netip.Prefix) *netlink.Route {
	return &netlink.Route{
		Dst: netipx.PrefixIPNet(dst), LinkIndex: t.link, Protocol: routeProtocol, Flags: unix.RTNH_F_ONLINK,
		Gw: flows.NextHop(dst.Addr()).AsSlice(), Src: t.source(dst).AsSlice(),
	}
}

// read finds our routes, and warns of others that take addresses away from them.
func (t *routeTable) read(wanted *netipx.IPSet, out *keep.Outcome) error {
	_, err := whole(func() ([]struct{}, error) {
		t.ours, out.Warnings = map[netip.Prefix]bool{}, nil
		return nil, t.handle.RouteListFilteredIter(netlink.FAMILY_ALL, &netlink.Route{}, 0, func(have netlink.Route) bool {
			if have.Dst == nil {
				return true
			}
			switch dst, ok := netipx.FromStdIPNet(have.Dst); {
			case !ok:
			case have.Protocol == routeProtocol:
				want := t.route(dst)
				t.ours[dst] = have.LinkIndex == t.link && have.Gw.Equal(want.Gw) && have.Src.Equal(want.Src) && have.MTU == 0
			case have.LinkIndex != t.link && wanted.ContainsPrefix(dst):
				out.Warn("a route that is not Plait's takes %s away from the overlay; see: ip route show %[1]s", dst)
			}
			return true
		})
	})
	return err
}
