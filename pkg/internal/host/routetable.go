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
	"github.com/plait-net/plait/pkg/internal/keep"
)

// routeTable is one of the kernel's routing tables, for one Keep.
type routeTable struct {
	Routing
	handle       *netlink.Handle
	gatewayIndex int
	number       int

	// installed has the destinations of Plait's routes in the table, with true for a route that is correct.
	installed map[netip.Prefix]bool
	// foreign has the destinations of all other routes.
	foreign []netip.Prefix
	// owned has the destinations that were Plait's at the last sync.
	// A foreign route at one of these has replaced Plait's, and is replaced in turn.
	owned map[netip.Prefix]bool
}

// wantedRoute returns the route to a destination as it should be.
func (t *routeTable) wantedRoute(dst netip.Prefix) *netlink.Route {
	return &netlink.Route{
		Table:     t.number,
		Dst:       netipx.PrefixIPNet(dst),
		LinkIndex: t.gatewayIndex,
		Protocol:  routeProtocol,
		Flags:     unix.RTNH_F_ONLINK,
		Gw:        flows.NextHop(dst.Addr()).AsSlice(),
		Src:       t.source(dst).AsSlice(),
		MTU:       t.Limits[dst],
		// IPv6 forwards by a route's MTU only if that is locked.
		MTULock: t.Limits[dst] != 0 && dst.Addr().Is6(),
	}
}

// readRoutes fills in installed and foreign of each table, from one dump.
func readRoutes(handle *netlink.Handle, tables ...*routeTable) error {
	record := func(route netlink.Route) bool {
		for _, t := range tables {
			if route.Table == t.number && route.Dst != nil {
				t.record(route)
			}
		}
		return true
	}
	_, err := retryDump(func() (struct{}, error) {
		for _, t := range tables {
			t.installed = map[netip.Prefix]bool{}
			t.foreign = nil
		}
		allTables := &netlink.Route{Table: unix.RT_TABLE_UNSPEC}
		err := handle.RouteListFilteredIter(netlink.FAMILY_ALL, allTables, netlink.RT_FILTER_TABLE, record)
		return struct{}{}, err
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
	want := t.wantedRoute(dst)
	sameNextHop := have.LinkIndex == want.LinkIndex && have.Gw.Equal(want.Gw)
	sameOptions := have.Src.Equal(want.Src) && have.MTU == want.MTU && have.MTULock == want.MTULock
	t.installed[dst] = sameNextHop && sameOptions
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

	for prefix := range t.installed {
		if owned[prefix] || !t.mayRemove(prefix) {
			continue
		}
		if err := t.remove(prefix); err != nil {
			return fmt.Errorf("remove the route to %s: %w", t.describe(prefix), err)
		}
		out.Changed("removed the route to %s", t.describe(prefix))
	}
	return nil
}

// install adds or corrects a route. It reports false if a foreign route was there first.
func (t *routeTable) install(prefix netip.Prefix, out *keep.Outcome) (bool, error) {
	correct, exists := t.installed[prefix]
	if correct {
		return true, nil
	}
	var err error
	if exists || t.owned[prefix] {
		err = t.handle.RouteReplace(t.wantedRoute(prefix))
	} else {
		err = t.handle.RouteAdd(t.wantedRoute(prefix))
	}
	// The plan allows for the foreign routes that were read. A newer one is an error, which leads to a new plan.
	if errors.Is(err, unix.EEXIST) && slices.Contains(t.foreign, prefix) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	out.Changed("added the route to %s", t.describe(prefix))
	return true, nil
}

// remove deletes Plait's route to a prefix, if it is still there.
func (t *routeTable) remove(prefix netip.Prefix) error {
	err := t.handle.RouteDel(&netlink.Route{
		Table:    t.number,
		Dst:      netipx.PrefixIPNet(prefix),
		Protocol: routeProtocol,
		Scope:    unix.RT_SCOPE_NOWHERE, // matches any scope
	})
	if errors.Is(err, unix.ESRCH) {
		return nil
	}
	return err
}

func (t *routeTable) describe(prefix netip.Prefix) string {
	if t.number == unix.RT_TABLE_MAIN {
		return prefix.String()
	}
	return fmt.Sprintf("%s in table %d", prefix, t.number)
}
