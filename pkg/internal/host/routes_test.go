package host

import (
	"net/netip"
	"slices"
	"strings"
	"testing"
)

func prefixList(text string) (list []netip.Prefix) {
	for word := range strings.FieldsSeq(text) {
		list = append(list, netip.MustParsePrefix(word))
	}
	return list
}

func TestLimitGetsARouteOnlyWherePlaitRoutesAlready(t *testing.T) {
	const routes = "10.0.0.0/22 10.0.8.0/24"
	for _, c := range []struct{ name, limits, taken, want string }{
		{"no limits", "", "", routes},
		{"a subnet and a pod", "10.0.1.0/24 10.0.0.7/32", "", "10.0.0.0/22 10.0.0.7/32 10.0.1.0/24 10.0.8.0/24"},
		{"a subnet that has its own route", "10.0.8.0/24", "", routes},
		{"what is not routed", "10.0.9.0/24 10.0.8.0/23 fd00::/64", "", routes},
		{"what a foreign route has taken", "10.0.1.0/24 10.0.1.7/32", "10.0.1.0/24", routes},
		{"a subnet of which a part is taken", "10.0.1.0/24", "10.0.1.0/25", "10.0.0.0/22 10.0.1.0/24 10.0.8.0/24"},
	} {
		routing := Routing{Limits: map[netip.Prefix]int{}}
		for _, prefix := range prefixList(c.limits) {
			routing.Limits[prefix] = 1400
		}
		if got := routing.withLimited(prefixList(routes), prefixList(c.taken)); !slices.Equal(got, prefixList(c.want)) {
			t.Errorf("%s: got %v, want %s", c.name, got, c.want)
		}
	}
}
