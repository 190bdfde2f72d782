package flannel

import (
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/cluster"
)

var (
	addr   = netip.MustParseAddr
	prefix = netip.MustParsePrefix
)

func dualStackNode(name, n string) cluster.Node {
	return cluster.Node{
		Name:    name,
		Subnets: []netip.Prefix{prefix("10.244." + n + ".0/24"), prefix("fd00:" + n + "::/64")},
		Flannel: &cluster.Flannel{
			Backend: "vxlan",
			IPv4:    cluster.FlannelEnd{Address: addr("192.0.2." + n), MAC: openflow.MAC{2, 4}, VNI: 1},
			IPv6:    cluster.FlannelEnd{Address: addr("2001:db8::" + n), MAC: openflow.MAC{2, 6}, VNI: 1},
		},
	}
}

func route(subnet, via string, link int) netlink.Route {
	return netlink.Route{Dst: netipx.PrefixIPNet(prefix(subnet)), Gw: net.ParseIP(via), LinkIndex: link}
}

func expect(t *testing.T, err error, cause string) {
	t.Helper()
	if (err == nil) != (cause == "") || err != nil && !strings.Contains(err.Error(), cause) {
		t.Errorf("got %v, want the cause %q", err, cause)
	}
}

func TestPeersMustBeAbleToTalkToTheNode(t *testing.T) {
	type nodes struct{ self, peer cluster.Node }
	for name, c := range map[string]struct {
		change func(*nodes)
		cause  string
	}{
		"defaults":           {func(*nodes) {}, ""},
		"old release":        {func(n *nodes) { n.peer.Flannel.IPv4.VNI = 0 }, ""},
		"no annotations":     {func(n *nodes) { n.self.Flannel = nil }, "such as west, cannot reach it"},
		"nobody has any":     {func(n *nodes) { n.self.Flannel, n.peer.Flannel = nil, nil }, ""},
		"the peer has moved": {func(n *nodes) { n.self.Flannel, n.peer.Tunnel = nil, "vxlan:4789" }, ""},
		"own backend":        {func(n *nodes) { n.self.Flannel.Backend = "udp" }, `east has the backend "udp"`},
		"backend":            {func(n *nodes) { n.peer.Flannel.Backend = "ipip" }, `west has the backend "ipip"`},
		"VNI":                {func(n *nodes) { n.peer.Flannel.IPv6.VNI = 4096 }, "west has the VNI 4096"},
		"MAC":                {func(n *nodes) { n.peer.Flannel.IPv4.MAC = openflow.MAC{} }, "no valid VtepMAC"},
		"family":             {func(n *nodes) { n.peer.Flannel.IPv6 = cluster.FlannelEnd{} }, "not carry the subnet fd00:2::/64"},
		"address's family":   {func(n *nodes) { n.peer.Flannel.IPv4.Address = addr("2001:db8::2") }, "not carry the subnet 10."},
	} {
		t.Run(name, func(t *testing.T) {
			n := nodes{dualStackNode("east", "1"), dualStackNode("west", "2")}
			c.change(&n)
			expect(t, CheckPeers(n.self, []cluster.Node{{Name: "new"}, n.peer, {Name: "newer"}}), c.cause)
		})
	}
}

func TestTheHostShowsWhatAnnotationsDoNot(t *testing.T) {
	const uplink, device = 2, 7
	type node struct {
		hostState
		self cluster.Node
	}
	for name, c := range map[string]struct {
		change func(*node)
		cause  string
	}{
		"defaults":        {func(*node) {}, ""},
		"after a reboot":  {func(n *node) { n.devices, n.routes = nil, nil }, ""},
		"a new node":      {func(n *node) { n.devices, n.self.Flannel = nil, nil }, ""},
		"an idle device":  {func(n *node) { n.routes, n.self.Flannel = nil, nil }, ""},
		"etcd":            {func(n *node) { n.self.Flannel = nil }, "flannel with etcd"},
		"backend":         {func(n *node) { n.self.Flannel.Backend = "host-gw" }, `the backend "host-gw"`},
		"VNI":             {func(n *node) { n.devices[0].VxlanId = 2 }, "the VNI 2"},
		"port":            {func(n *node) { n.devices[0].Port = 4789 }, "UDP port 4789"},
		"GBP":             {func(n *node) { n.devices[0].GBP = true }, "GBP"},
		"translation":     {func(n *node) { n.addresses = n.addresses[:1] }, "public address 2001:db8::1"},
		"direct routing":  {func(n *node) { n.routes[0] = route("fd00:2::/64", "2001:db8::2", uplink) }, "DirectRouting"},
		"another's route": {func(n *node) { n.routes[0] = route("172.16.0.0/24", "192.0.2.2", uplink) }, ""},
		"blackhole": {func(n *node) {
			n.routes[0] = route("10.244.1.0/24", "", 0)
			n.routes[0].Type = unix.RTN_BLACKHOLE
		}, "ip route delete blackhole 10.244.1.0/24"},
	} {
		t.Run(name, func(t *testing.T) {
			n := node{self: dualStackNode("east", "1")}
			n.devices = []*netlink.Vxlan{{LinkAttrs: netlink.LinkAttrs{Name: "flannel.1", Index: device}, VxlanId: 1, Port: 8472}}
			n.addresses = []netip.Addr{addr("192.0.2.1"), addr("2001:db8::1")}
			n.routes = []netlink.Route{route("10.244.2.0/24", "10.244.2.0", device), {Gw: net.ParseIP("192.0.2.254")}}
			c.change(&n)
			expect(t, n.check(n.self, []cluster.Node{{Name: "new"}, dualStackNode("west", "2")}), c.cause)
		})
	}
}

func TestOnlyFlannelsLinksAreTaken(t *testing.T) {
	named := func(name string) netlink.LinkAttrs { return netlink.LinkAttrs{Name: name} }
	for _, c := range []struct {
		link    netlink.Link
		address string
		want    bool
	}{
		{&netlink.Vxlan{LinkAttrs: named("flannel.1")}, "10.244.1.0", true},
		{&netlink.Vxlan{LinkAttrs: named("flannel-v6.1")}, "fd00:1::", true},
		{&netlink.Bridge{LinkAttrs: named("cni0")}, "fd00:1::1", true},
		{&netlink.Bridge{LinkAttrs: named("cni0")}, "10.85.0.1", false},
		{&netlink.Bridge{LinkAttrs: named("br0")}, "10.244.1.1", false},
		{&netlink.Vlan{LinkAttrs: named("flannel.1")}, "10.244.1.0", false},
		{&netlink.Vxlan{LinkAttrs: named("vxlan.1")}, "10.244.1.0", false},
	} {
		if got := IsLink(c.link, []netip.Addr{addr(c.address)}, dualStackNode("east", "1").Subnets); got != c.want {
			t.Errorf("%s %s with %s: got %v", c.link.Type(), c.link.Attrs().Name, c.address, got)
		}
	}
}
