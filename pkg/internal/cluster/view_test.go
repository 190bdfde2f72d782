package cluster

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
)

var rules = Rules{WidestIPv4: 16, WidestIPv6: 48}

func node(name string, created int64, address string, subnets ...string) Node {
	n := Node{Name: name, Created: created, Underlay: netip.MustParseAddr(address)}
	n.Addresses = []netip.Addr{n.Underlay}
	for _, subnet := range subnets {
		n.Subnets = append(n.Subnets, netip.MustParsePrefix(subnet))
	}
	return n
}

type table map[netip.Prefix]netip.Addr

// apply fails the test unless each route is withdrawn before it is given again.
func (routes table) apply(t *testing.T, v *View) Update {
	t.Helper()
	u, _ := v.Settle(rules)
	for _, r := range u.Routes {
		if _, has := routes[r.Subnet]; has == r.Via.IsValid() {
			t.Fatalf("%v does not fit the routes %v", r, routes)
		}
		if r.Via.IsValid() {
			routes[r.Subnet] = r.Via
		} else {
			delete(routes, r.Subnet)
		}
	}
	return u
}

func TestViewDependsOnTheNodesAloneAndNotOnTheirHistory(t *testing.T) {
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		room := 4 + random.IntN(200) // the more of it, the fewer conflicts
		aged, routes, live := NewView("n0", func() {}), table{}, map[string]Node{}
		aged.Replace(nil)
		for range 60 {
			for range 1 + random.IntN(3) {
				name := fmt.Sprint("n", random.IntN(10))
				if random.IntN(3) == 0 {
					delete(live, name)
					aged.Delete(name)
					continue
				}
				address := fmt.Sprintf("10.%d.%d.1", random.IntN(8), random.IntN(room))
				subnets := []string{
					fmt.Sprintf("10.0.%d.0/%d", random.IntN(room)&^1, 23+random.IntN(2)),
					fmt.Sprintf("fd00:%x::/64", random.IntN(room)),
				}
				live[name] = node(name, random.Int64N(3), address, subnets[:random.IntN(3)]...)
				aged.Put(live[name])
			}
			routes.apply(t, aged)
			fresh, want := NewView("n0", func() {}), table{}
			fresh.Replace(slices.Collect(maps.Values(live)))
			want.apply(t, fresh)
			if !maps.Equal(routes, want) {
				t.Fatalf("seed %d: the routes are %v, but a fresh view of %v has %v", seed, routes, live, want)
			}
			routed, _ := aged.Routed()
			for i, a := range routed {
				if !routes[a].IsValid() || len(routed) != len(routes) || slices.ContainsFunc(routed[:i], a.Overlaps) {
					t.Fatalf("seed %d: %v are routed, which overlap or differ from %v", seed, routed, routes)
				}
			}
		}
	}
}

func TestOlderNodeKeepsASubnetAndTiesGoByName(t *testing.T) {
	v, routes := NewView("self", func() {}), table{}
	v.Replace([]Node{
		node("a", 2, "192.0.2.1", "10.1.0.0/24"),
		node("c", 1, "192.0.2.3", "10.1.0.0/24"),
		node("b", 1, "192.0.2.2", "10.1.0.0/24"),
	})
	for _, winner := range []struct{ name, address string }{{"b", "192.0.2.2"}, {"c", "192.0.2.3"}, {"a", "192.0.2.1"}} {
		routes.apply(t, v)
		if via := routes[netip.MustParsePrefix("10.1.0.0/24")]; via.String() != winner.address {
			t.Errorf("the subnet leads to %s in place of %s", via, winner.name)
		}
		v.Delete(winner.name)
	}
}

func TestNothingIsSettledBeforeTheFirstListAndAHeartbeatWakesNobody(t *testing.T) {
	wakes := 0
	v, peer := NewView("self", func() { wakes++ }), node("a", 1, "192.0.2.1", "10.1.0.0/24")
	v.Put(peer)
	if u, loaded := v.Settle(rules); loaded || len(u.Routes) > 0 {
		t.Errorf("a partial view gives %v", u)
	}
	v.Replace([]Node{peer})
	table{}.apply(t, v)
	wakes = 0
	v.Put(peer)
	v.Replace([]Node{peer})
	if u, _ := v.Settle(rules); wakes > 0 || len(u.Routes) > 0 {
		t.Errorf("events that change nothing gave %d wakes and %v", wakes, u.Routes)
	}
}

func TestJoinAmongManyTouchesOnlyItsOwnRouteAndAProblemIsToldOnce(t *testing.T) {
	v, routes := NewView("self", func() {}), table{}
	v.Replace([]Node{node("a", 1, "192.0.2.1", "10.1.0.0/24"), node("b", 2, "192.0.2.2", "10.1.0.0/24")})
	if u := routes.apply(t, v); len(u.Refused) != 1 || !strings.Contains(u.Refused[0].Problem.Error(), `older node "a"`) {
		t.Errorf("the refused nodes are %v", u.Refused)
	}
	v.Put(node("c", 3, "192.0.2.3", "10.3.0.0/24"))
	if u := routes.apply(t, v); len(u.Routes) != 1 {
		t.Errorf("one join gives %v", u.Routes)
	}
	v.Delete("c")
	if u := routes.apply(t, v); len(u.Refused) > 0 {
		t.Errorf("%v is told again", u.Refused)
	}
}
