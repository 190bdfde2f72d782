package overlay

import (
	"net/netip"
	"testing"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/hello"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/plan"
)

var (
	vxlan  = config.Encapsulation{Tunnel: config.VXLAN, Port: 4789}
	geneve = config.Encapsulation{Tunnel: config.Geneve, Port: 6081}
	gre    = config.Encapsulation{Tunnel: config.GRE}

	linkMAC = openflow.MAC{2, 0, 0, 0, 0, 2}
)

// threeTunnels is a node on vxlan that has two more tunnels open.
func threeTunnels(usable ...config.Encapsulation) Self {
	return Self{
		Underlay: host.Underlay{Address: node(1).Underlay, MTU: 1500},
		Tunnel:   vxlan,
		Open:     plan.Tunnels{vxlan, geneve, gre},
		Usable:   cluster.TunnelsOf(usable...),
	}
}

func peerWith(tunnel string, offer cluster.Offer) Peer {
	n := node(2)
	n.Tunnel = tunnel
	n.Offer = &offer
	return Peer{Node: &n, Subnet: n.Subnets[0]}
}

func TestChoosePicksATunnelThatThePeerHasOpen(t *testing.T) {
	type list = []config.Encapsulation
	for _, c := range []struct {
		name, announced  string
		usable, receives list
		want             config.Encapsulation
		wire             flows.Wire
	}{
		{name: "a silent peer gets ours", usable: list{vxlan, geneve}, want: vxlan},
		{name: "so does one with an unknown tunnel", announced: "stt:7471", usable: list{vxlan, geneve}, want: vxlan},
		{name: "its own", announced: "gre:0", usable: list{geneve, gre}, receives: list{geneve, gre}, want: gre, wire: 2},
		{name: "its old one at first", announced: "geneve", usable: list{vxlan}, receives: list{vxlan, geneve}, want: vxlan},
		{name: "none that it has closed", announced: "gre", usable: list{vxlan, geneve}, receives: list{vxlan, gre}, want: vxlan},
		{name: "its own if none is safe", announced: "geneve", usable: list{vxlan}, want: geneve, wire: 1},
		{name: "any in common if its own is closed here", announced: "vxlan:1", receives: list{gre}, want: gre, wire: 2},
		{name: "ours if there is none in common", announced: "vxlan:1", usable: list{geneve}, want: vxlan},
	} {
		peer := peerWith(c.announced, cluster.Offer{Receives: cluster.TunnelsOf(c.receives...)})
		path := Choose(threeTunnels(c.usable...), peer, config.Settings{})
		if path.Tunnel != c.want || path.Wire != c.wire {
			t.Errorf("%s: got %s on wire %d, want %s on %d", c.name, path.Tunnel, path.Wire, c.want, c.wire)
		}
	}
}

func TestChoosePrefersWireGuardAndThenTheLink(t *testing.T) {
	admitting := Agreement{Shared: true, Stage: hello.Admitting}
	sending := Agreement{Shared: true, Stage: hello.Sending}
	exclusive := Agreement{Shared: true, Stage: hello.Exclusive}
	for _, c := range []struct {
		direct, encrypted Agreement
		want              flows.Path
		mtu               int
	}{
		{mtu: 1450},
		{direct: admitting, want: flows.Path{AdmitsDirect: true, MAC: linkMAC}, mtu: 1450},
		{direct: sending, want: flows.Path{Wire: flows.WireDirect, AdmitsDirect: true, MAC: linkMAC}, mtu: 1500},
		{encrypted: admitting, want: flows.Path{AdmitsEncrypted: true}, mtu: 1450},
		{encrypted: sending, want: flows.Path{Wire: flows.WireEncrypted, AdmitsEncrypted: true}, mtu: 1440},
		{
			direct: sending, encrypted: admitting, mtu: 1500,
			want: flows.Path{Wire: flows.WireDirect, AdmitsDirect: true, MAC: linkMAC, AdmitsEncrypted: true},
		},
		{
			direct: sending, encrypted: sending, mtu: 1440,
			want: flows.Path{Wire: flows.WireEncrypted, AdmitsDirect: true, MAC: linkMAC, AdmitsEncrypted: true},
		},
		{
			direct: sending, encrypted: exclusive, mtu: 1440,
			want: flows.Path{Wire: flows.WireEncrypted, AdmitsEncrypted: true, RefusesTunnels: true},
		},
	} {
		peer := peerWith("vxlan", cluster.Offer{MAC: linkMAC})
		peer.Direct = c.direct
		peer.Encrypted = c.encrypted
		c.want.Peer = flows.Peer{Subnet: peer.Subnet, Address: peer.Underlay}
		if path := Choose(threeTunnels(vxlan), peer, config.Settings{}); path.Path != c.want || path.MTU != c.mtu {
			t.Errorf("direct %v and encrypted %v give %+v, want %+v with MTU %d", c.direct, c.encrypted, path, c.want, c.mtu)
		}
	}
}

func TestChooseTakesTheNarrowestMTU(t *testing.T) {
	const ipv4, ipv6 = "10.244.2.0/24", "fd00:2::/64"
	for _, c := range []struct {
		tunnel, underlay, subnet  string
		announced, smallest, want int
	}{
		{tunnel: "gre", underlay: "192.0.2.2", subnet: ipv4, want: 1458},
		{tunnel: "geneve", underlay: "2001:db8::2", subnet: ipv4, want: 1430},
		{tunnel: "vxlan", underlay: "192.0.2.2", subnet: ipv4, announced: 8950, want: 1450},
		{tunnel: "vxlan", underlay: "192.0.2.2", subnet: ipv4, announced: 1400, want: 1400},
		{tunnel: "vxlan", underlay: "192.0.2.2", subnet: ipv4, announced: 1400, smallest: 1300, want: 1300},
		{tunnel: "vxlan", underlay: "192.0.2.2", subnet: ipv4, announced: -1, smallest: -1, want: 1450},
		{tunnel: "vxlan", underlay: "192.0.2.2", subnet: ipv4, announced: 1, want: config.MinIPv4MTU},
		{tunnel: "vxlan", underlay: "192.0.2.2", subnet: ipv6, announced: 1000, want: 1280},
	} {
		peer := peerWith(c.tunnel, cluster.Offer{SmallestMTU: c.smallest})
		peer.Underlay = netip.MustParseAddr(c.underlay)
		peer.Subnet = netip.MustParsePrefix(c.subnet)
		peer.MTU = c.announced
		if path := Choose(threeTunnels(vxlan, geneve, gre), peer, config.Settings{}); path.MTU != c.want {
			t.Errorf("%+v gives %d", c, path.MTU)
		}
	}
}

func TestChooseSpeaksFlannelOnlyDuringAMigrationAndToANodeThatRunsIt(t *testing.T) {
	addr := netip.MustParseAddr
	far := cluster.Flannel{
		IPv4: cluster.FlannelEnd{Address: addr("198.51.100.2"), MAC: openflow.MAC{2, 4}},
		IPv6: cluster.FlannelEnd{Address: addr("2001:db8::2"), MAC: openflow.MAC{2, 6}},
	}
	near := cluster.Flannel{
		IPv4: cluster.FlannelEnd{Address: addr("198.51.100.1")},
		IPv6: cluster.FlannelEnd{Address: addr("2001:db8::1")},
	}
	ipv4, ipv6 := node(2).Subnets[0], netip.MustParsePrefix("fd00:2::/64")
	plain := flows.Path{Peer: flows.Peer{Subnet: ipv4, Address: node(2).Underlay}}
	flannel := func(subnet netip.Prefix, from, to netip.Addr) flows.Path {
		peer := flows.Peer{Subnet: subnet, Address: to}
		return flows.Path{Peer: peer, Wire: flows.WireFlannel, Source: from, MAC: far.End(subnet).MAC}
	}
	migrating := config.Settings{MigrateFrom: config.Flannel}
	for _, c := range []struct {
		name, announced string
		settings        config.Settings
		near            cluster.Flannel
		want            flows.Path
		mtu             int
	}{
		{"no migration", "", config.Settings{}, near, plain, 1450},
		{"a peer that has moved", "vxlan", migrating, near, plain, 1450},
		{"IPv4", "", migrating, near, flannel(ipv4, near.IPv4.Address, far.IPv4.Address), 1450},
		{"IPv6", "", migrating, near, flannel(ipv6, near.IPv6.Address, far.IPv6.Address), 1430},
		{"flannel never ran here", "", migrating, cluster.Flannel{}, flannel(ipv4, node(1).Underlay, far.IPv4.Address), 1450},
		{"no IPv6 end here", "", migrating, cluster.Flannel{}, flannel(ipv6, node(1).Underlay, node(2).Underlay), 1450},
	} {
		self := threeTunnels(vxlan)
		self.Flannel = c.near
		peer := peerWith(c.announced, cluster.Offer{})
		peer.Flannel = &far
		peer.Subnet = c.want.Subnet
		if path := Choose(self, peer, c.settings); path.Path != c.want || path.MTU != c.mtu {
			t.Errorf("%s: got %+v, want %+v with MTU %d", c.name, path, c.want, c.mtu)
		}
	}
}
