package e2e

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// dropPodAddresses avoids priority 0, at which the kernel skips a bridge's chains once br_netfilter is loaded.
const dropPodAddresses = `nft 'table bridge cloud { chain f { type filter hook forward priority filter;
	ip saddr 10.244.0.0/16 counter drop; ip6 saddr fd00:244::/32 drop; }; }'`

func heard(tap *lab.Tap) string { return string(bytes.Join(tap.Frames(), nil)) }

// cache ── north ══ router ══ east, with web ──── link ──── west ── db
func TestTrafficTakesNoTunnelOnTheSameLinkAndOneBeyondIt(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Families: lab.DualStack, Flags: []string{"--direct-routing"}})
	east, west, north := l.AddNode("east"), l.AddNode("west"), l.AddNode("north")
	north.Member.Address = netip.MustParseAddr("203.0.113.13")
	north.Run("ip address add 203.0.113.13/24 dev %s", north.Uplink)
	l.Underlay.Run("ip address add 203.0.113.1/24 dev br0; sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.all.send_redirects=0 " +
		"net.ipv4.conf.br0.send_redirects=0")
	l.Register(east.Member, west.Member, north.Member)
	for _, n := range l.Nodes {
		n.Run("sysctl -qw net.ipv4.conf.all.rp_filter=1")
		n.StartAgent()
		n.WaitWarning("nodes files has mac")
		n.WaitReady()
	}

	t.Log("while the link drops pods' addresses, as a cloud's does, the tunnel stays")
	l.Underlay.Run(dropPodAddresses)
	l.ListOffers()
	east.WaitPath("west", "vxlan:4789", "waiting for its agent to answer on the link")
	lab.Eventually(t, "the agents have tried", func() error { return lacks(l.Underlay.Run("nft list ruleset"), "packets 0 ") })
	web, db, cache := east.Pod("web"), west.Pod("db"), north.Pod("cache")
	web.MustReach(db.Addresses...)
	l.Underlay.Run("nft delete table bridge cloud")
	east.RestartAgent(syscall.SIGTERM)
	east.WaitPath("west", api.PathDirect, "")
	west.WaitPath("east", api.PathDirect, "")
	east.WaitPath("north", "vxlan:4789", "")
	east.Settle()
	west.Settle()

	east.Serve()
	wire := l.Underlay.Tap(west.Port("eth0"))
	db.MustReach(slices.Concat(web.Addresses, east.Gateways())...)
	for i, addr := range db.Addresses {
		fromPod, fromNode := web.Call(lab.Echo(addr)).Client, east.Call(lab.Echo(addr)).Client
		if fromPod != web.Addresses[i] || fromNode != east.Gateways()[i] {
			t.Errorf("db sees web as %s, and east as %s", fromPod, fromNode)
		}
		lab.Must(t, web.Ping(addr, 1450))
	}
	if packets := unwrap(wire.Frames()); len(packets) > 0 {
		t.Errorf("the link carried %d tunnel packets, the first from %s", len(packets), packets[0].from)
	}
	web.MustReach(cache.Addresses...)

	t.Log("another machine on the link cannot send as a peer's pod")
	forger, inside := l.Underlay.Tap("br0"), db.Tap("eth0")
	from, to := netip.AddrPortFrom(web.Addresses[0], 1000), netip.AddrPortFrom(db.Addresses[0], 9)
	forger.Send(udpFrame(west.MAC(west.Uplink), openflow.MAC{2, 0, 0, 0, 0, 1}, from, to, "forged"))
	west.WaitDropped("unknown_peer", 1)
	lab.Must(t, lacks(heard(inside), "forged"))

	t.Log("a link that changes the senders' MACs is not used")
	const rewrite = "table bridge fabric { chain f { type filter hook forward priority filter; " +
		"ip saddr 10.244.0.0/16 counter ether saddr set 02:00:00:00:00:99; }; }"
	l.Underlay.Run("nft '%s'", rewrite)
	east.Agent.Stop(syscall.SIGTERM)
	west.Agent.Stop(syscall.SIGTERM)
	for _, n := range []*lab.Node{east, west} {
		n.Ofctl("del-flows")
		n.StartAgent()
	}
	for _, n := range []*lab.Node{east, west} {
		n.WaitStatus("has switched for IPv6", func(s api.Status) error {
			return lab.Expect(s.PeersByPath[api.PathDirect] == 1, "it has %v", s.PeersByPath)
		})
	}
	web.MustReach(db.Addresses...)
	l.Underlay.Run("nft delete table bridge fabric")
	east.RestartAgent(syscall.SIGTERM)
	east.WaitPath("west", api.PathDirect, "")
	west.WaitPath("east", api.PathDirect, "")

	t.Log("a lost table or port is repaired")
	for _, fault := range []string{"nft flush table netdev plait-direct", "ovs-vsctl del-port " + api.Direct} {
		repairs := west.Status().Counters.Repairs
		west.Run("%s", fault)
		west.WaitStatus("repairs", func(s api.Status) error { return lab.Expect(s.Counters.Repairs > repairs, "it has not") })
		web.MustReach(db.Addresses...)
	}

	west.Agent.Stop(syscall.SIGTERM)
	west.Run("%s uninstall --node-name west", lab.Program("plaitd"))
	lab.Must(t, lacks(west.Run("nft list tables; ip -br link"), "plait"))
}

func TestPolicyAndServicesAreTheSameWithoutATunnel(t *testing.T) {
	t.Parallel()
	spec := lab.Spec{Kubernetes: true, Families: lab.DualStack, IPv6Underlay: true}
	l := startConfigured(t, spec, "{directRouting: true, replaceKubeProxy: true}", "east", "west")
	east, west := l.Nodes[0], l.Nodes[1]
	l.WaitPaths(api.PathDirect)
	web, probe := east.Schedule("default/web", app("web")), east.Schedule("default/probe", nil)
	db := west.Schedule("default/db", app("db"))
	service := l.API.Expose("db", "Cluster", west, db.Addresses)
	for i, addr := range db.Addresses {
		lab.Must(t, web.Ping(addr, 1500))
		if seen := web.Call(service.ClusterIPs[i]).Client; seen != web.Addresses[i] {
			t.Errorf("db sees web as %s", seen)
		}
	}
	if seen := l.Underlay.Call(netip.AddrPortFrom(east.Member.Address, service.NodePort)).Client; seen != east.Gateways()[1] {
		t.Errorf("db sees a client of east's node port as %s", seen)
	}

	l.API.Policy("default/db", `{podSelector: {matchLabels: {app: db}},
  ingress: [{from: [{podSelector: {matchLabels: {app: web}}}]}]}`)
	// No TTL makes a peer's packet pass for one of the node's own.
	east.Run("sysctl -qw net.ipv4.ip_default_ttl=255")
	probe.Run("sysctl -qw net.ipv4.ip_default_ttl=255 net.ipv6.conf.eth0.hop_limit=255")
	for i, addr := range db.Addresses {
		lab.Eventually(t, "the policy is in force", func() error {
			return errors.Join(
				probe.Denied("tcp", lab.Echo(addr)),
				probe.Denied("udp", service.ClusterIPs[i]),
				east.Denied("udp", lab.Echo(addr)))
		})
	}
	web.MustReach(db.Addresses...)

	t.Log("an agent that starts without the API server keeps the path, and repairs it")
	before := west.Flows()
	west.Agent.Stop(syscall.SIGKILL)
	gate := west.Gate()
	gate.Cut()
	west.StartAgent()
	west.WaitStatus("has the peers from the switch", func(s api.Status) error {
		return lab.Expect(s.PeersByPath[api.PathDirect] == 2 && s.MTU == 1500, "it has %v, and the MTU %d", s.PeersByPath, s.MTU)
	})
	west.Run("nft delete table netdev plait-direct")
	web.MustReach(db.Addresses...)
	if after := west.Flows(); !slices.Equal(before, after) {
		t.Errorf("%d flows have become %d others", len(before), len(after))
	}

	t.Log("when the link stops passing pods' addresses, turning it off brings the traffic back")
	gate.Mend()
	l.Underlay.Run(dropPodAddresses)
	configure(east, "")
	configure(west, "")
	l.WaitPaths("vxlan:4789")
	web.MustReach(db.Addresses...)
	lab.Eventually(t, "the port is gone", func() error { return lacks(east.Run("ip -br link"), api.Direct) })
}
