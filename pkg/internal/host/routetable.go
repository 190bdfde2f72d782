package host

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/rtable"
)

// routeTable is one of the kernel's routing tables, for one Keep.
type routeTable struct {
	Routing
	gatewayIndex uint32
	number       uint32

	// installed has the destinations of Plait's routes in the table, with true for a route that is correct.
	installed map[netip.Prefix]bool
	// foreign has the destinations of all other routes.
	foreign []netip.Prefix
	// owned has the destinations that were Plait's at the last sync, in order.
	// A foreign route at one of these has replaced Plait's, and is replaced in turn.
	owned []netip.Prefix
}

// wantedRoute returns the route to a destination as it should be.
func (t *routeTable) wantedRoute(dst netip.Prefix) rtable.Route {
	return rtable.Route{
		Table:       t.number,
		Destination: dst,
		Protocol:    routeProtocol,
		Link:        t.gatewayIndex,
		Gateway:     flows.NextHop(dst.Addr()),
		Source:      t.source(dst),
		MTU:         uint32(t.Limits[dst]),
		// IPv6 forwards by a route's MTU only if that is locked.
		LockedMTU: t.Limits[dst] != 0 && dst.Addr().Is6(),
	}
}

// readRoutes fills in installed and foreign of each table, from one dump.
func readRoutes(tables ...*routeTable) error {
	record := func(route rtable.Route) {
		for _, t := range tables {
			switch {
			case route.Table != t.number:
			case route.Protocol != routeProtocol:
				t.foreign = append(t.foreign, route.Destination)
			default:
				t.installed[route.Destination] = route == t.wantedRoute(route.Destination)
			}
		}
	}
	_, err := retryDump(func() (struct{}, error) {
		for _, t := range tables {
			t.installed = make(map[netip.Prefix]bool, len(t.owned))
			t.foreign = nil
		}
		return struct{}{}, rtable.Each(record)
	})
	return err
}

// sync adds the wanted routes, and only then removes those that they replace. It takes them in order, and keeps the slice.
func (t *routeTable) sync(want []netip.Prefix, out *keep.Outcome) error {
	lost, err := t.install(want, out)
	if err != nil {
		return err
	}
	t.owned = slices.DeleteFunc(want, func(prefix netip.Prefix) bool { return lost[prefix] })
	return t.removeOthers(out)
}

func (t *routeTable) owns(prefix netip.Prefix) bool {
	_, found := slices.BinarySearchFunc(t.owned, prefix, netip.Prefix.Compare)
	return found
}

// install adds or corrects routes. It returns the destinations where a foreign route was first.
func (t *routeTable) install(want []netip.Prefix, out *keep.Outcome) (lost map[netip.Prefix]bool, err error) {
	requests := func(yield func(rtable.Request) bool) {
		for _, prefix := range want {
			correct, exists := t.installed[prefix]
			if correct {
				continue
			}
			request := rtable.Request{Verb: rtable.Add, Route: t.wantedRoute(prefix)}
			if exists || t.owns(prefix) {
				request.Verb = rtable.Replace
			}
			if !yield(request) {
				return
			}
		}
	}
	lost = map[netip.Prefix]bool{}
	var failure error
	err = rtable.Apply(requests, func(r rtable.Request, err error) {
		switch {
		case err == nil:
			out.Changed("added the route to %s", t.describe(r.Destination))
		// The plan allows for the foreign routes that were read. A newer one is an error, which leads to a new plan.
		case errors.Is(err, unix.EEXIST) && slices.Contains(t.foreign, r.Destination):
			lost[r.Destination] = true
		case failure == nil:
			failure = fmt.Errorf("add the route to %s: %w", t.describe(r.Destination), err)
		}
	})
	return lost, cmp.Or(err, failure)
}

// removeOthers deletes Plait's routes that are not owned any more, if they are still there.
func (t *routeTable) removeOthers(out *keep.Outcome) error {
	var requests []rtable.Request
	for prefix := range t.installed {
		if !t.owns(prefix) && t.mayRemove(prefix) {
			requests = append(requests, rtable.Request{Verb: rtable.Delete, Route: t.wantedRoute(prefix)})
		}
	}
	var failure error
	err := rtable.Apply(slices.Values(requests), func(r rtable.Request, err error) {
		switch {
		case err == nil || errors.Is(err, unix.ESRCH):
			out.Changed("removed the route to %s", t.describe(r.Destination))
		case failure == nil:
			failure = fmt.Errorf("remove the route to %s: %w", t.describe(r.Destination), err)
		}
	})
	return cmp.Or(err, failure)
}

func (t *routeTable) describe(prefix netip.Prefix) string {
	if t.number == unix.RT_TABLE_MAIN {
		return prefix.String()
	}
	return fmt.Sprintf("%s in table %d", prefix, t.number)
}
