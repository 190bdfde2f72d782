package e2e

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.zx2c4.com/wireguard/wgctrl"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

const bothWays = "delivered to default/db on west, and the reply comes back"

// waitForRow waits until plaitctl prints some words in a row, however they are spaced.
func waitForRow(t *testing.T, h *lab.Host, args, words string) {
	t.Helper()
	lab.Eventually(t, "plaitctl "+args, func() error {
		out, _ := h.Plaitctl(strings.Fields(args)...)
		return lab.Holds(strings.Join(strings.Fields(out), " "), words)
	})
}

// bundleOf returns all text in a node's bundle, which must lack no part.
func bundleOf(t *testing.T, n *lab.Node) string {
	t.Helper()
	ctl(t, n.Host, "bundle /run/b.tgz", 0)
	content := n.Run("tar xOf /run/b.tgz; rm /run/b.tgz")
	for line := range strings.Lines(content) {
		if strings.Contains(line, "not available") {
			t.Errorf("the bundle lacks a part: %s", line)
		}
	}
	return content
}

// mustWatchAsForwarded checks that a node leaves the verdict on a call to the peer that it goes to.
func mustWatchAsForwarded(t *testing.T, from, to *lab.Pod) {
	t.Helper()
	watch := from.Node.Start(lab.Program("plaitctl"), "watch")
	defer watch.Stop(syscall.SIGINT)
	lab.Eventually(t, "the watch shows a call", func() error {
		from.Call(lab.Echo(to.Addresses[0]))
		return lab.Holds(watch.Log(), "forwarded", "default/web")
	})
	mustLack(t, watch.Log(), "allowed")
}

// breakAndRepair makes a fault while repair is paused, which doctor must name alone.
func breakAndRepair(t *testing.T, n *lab.Node, command, check, want string) {
	t.Helper()
	ctl(t, n.Host, "pause 1h", 0)
	n.Run("%s", command)
	diagnose(t, n, check, want)
	ctl(t, n.Host, "pause 0", 0)
	diagnose(t, n, "", "")
}

// web ── east ══ VXLAN, then Geneve ══ west ── db
func TestPlaitctlFollowsAChangeOfTunnel(t *testing.T) {
	l, web, db := pair(t, lab.Spec{Kubernetes: true, Families: lab.DualStack})
	east, west := l.Nodes[0], l.Nodes[1]
	via := " --via " + l.Via()
	remotely := via + " --kubeconfig " + l.API.Kubeconfig
	mustLack(t, ctl(t, east.Host, "nodes", 0, "PATH"), "under way")

	t.Log("one node has the new tunnel")
	west.RestartAgent(syscall.SIGTERM, "--tunnel", "geneve")
	waitForRow(t, east.Host, "nodes", "geneve:6081 1450 geneve:6081")
	ctl(t, east.Host, "nodes", 0, "A change is under way: the nodes' tunnels are 1 geneve:6081, 1 vxlan:4789")
	ctl(t, east.Host, "status", 0, "vxlan:4789 from 192.0.2.11; also open: geneve:6081", "2 subnets: 2 geneve:6081")
	waitForCtl(t, l.Underlay, "nodes"+remotely, "PATH is the one from east", "from 2 of 2 nodes: 2 geneve:6081, 2 vxlan:4789")
	waitForRow(t, l.Underlay, "status"+remotely, "west ready "+west.Status().Version+" 1 2 vxlan:4789")
	for _, family := range []string{"", " -6"} {
		ctl(t, east.Host, "trace web db"+via+family, 0, bothWays,
			"the request goes from east to west by the tunnel geneve:6081",
			"the reply goes from west to east by the tunnel vxlan:4789")
	}
	diagnose(t, east, "", "")
	ctl(t, east.Host, "doctor", 0, "note  peer-settings", "west uses the tunnel geneve:6081", "1 of 1 peers were probed")
	east.Run("nft add table inet firewalld")
	ctl(t, east.Host, "doctor --probes 0", 1, "--add-port=4789/udp && firewall-cmd --permanent --add-port=6081/udp")
	east.Run("nft delete table inet firewalld")

	t.Log("both have it, and the first port is gone")
	east.RestartAgent(syscall.SIGTERM, "--tunnel", "geneve")
	for _, n := range l.Nodes {
		n.WaitStatus("one tunnel is left", func(s api.Status) error { return lab.Expect(len(s.Tunnels) == 1, "%q", s.Tunnels) })
	}
	lab.Eventually(t, "the port is gone", func() error {
		ports := strings.Fields(east.Vsctl("list-ports plait0"))
		return lab.Expect(!slices.Contains(ports, api.Tunnel), "%q", ports)
	})
	web.MustReach(db.Addresses...)
	mustLack(t, ctl(t, east.Host, "nodes", 0), "under way", "vxlan")
	ctl(t, east.Host, "trace web db"+via, 0, bothWays, "from west to east by the tunnel geneve:6081", "output:plait-tunnel2")
	ctl(t, east.Host, "flows --graph", 0, "─► the tunnel plait-tunnel2")
	lab.Must(t, lab.Holds(bundleOf(t, east), "name                : plait-tunnel2"))
	mustWatchAsForwarded(t, web, db)

	t.Log("the remedy names the tunnel in use, even without the agent")
	l.Underlay.Run(`nft 'table netdev cut { chain c { type filter hook ingress device "%s" priority 0; %s; }; }'`,
		east.Port("eth0"), "udp dport 6081 drop")
	east.Agent.Stop(syscall.SIGKILL)
	ctl(t, east.Host, "doctor", 1, "allow UDP 6081 (Geneve) in both", "one-to-one NAT")
	east.Vsctl("del-port plait-tunnel2")
	ctl(t, west.Host, "trace db "+web.Addresses[0].String()+via, 1,
		"in the host: it comes by the tunnel geneve:6081, for which the switch has no port")
}

// web ── east ── one link ── west ── db
func TestPlaitctlShowsAndChecksDirectRouting(t *testing.T) {
	l, web, db := pair(t, lab.Spec{Kubernetes: true, Families: lab.DualStack})
	east, west := l.Nodes[0], l.Nodes[1]
	trace := "trace web db --via " + l.Via()
	const dropPods = `nft 'table netdev cut { chain c { type filter hook ingress device "%s" priority 0; %s; }; }'`

	t.Log("a link that does not pass pods' addresses keeps the nodes waiting")
	l.Underlay.Run(dropPods, east.Port("eth0"), "ip saddr 10.244.0.0/16 drop; ip6 saddr fd00:244::/32 drop")
	for _, n := range l.Nodes {
		n.RestartAgent(syscall.SIGTERM, "--direct-routing")
	}
	waitForCtl(t, east.Host, "nodes", "east waits for 1 of its 1 peers")
	waitForCtl(t, east.Host, "doctor", "FAIL  paths",
		"west is still reached by the tunnel vxlan:4789", "the link does not pass pods' addresses")

	l.Underlay.Run("nft delete table netdev cut")
	for _, n := range l.Nodes {
		waitForCtl(t, n.Host, "status", "2 subnets: 2 direct", "with the MAC "+n.MAC(n.Uplink).String())
	}
	waitForRow(t, east.Host, "nodes", "direct unknown ok")
	web.MustReach(db.Addresses...)
	for _, family := range []string{"", " -6"} {
		ctl(t, east.Host, trace+family, 0, bothWays, "from east to west by direct routing", "from west to east by direct routing")
	}
	ctl(t, east.Host, "trace web 10.244.2.2", 0, "sent to west (192.0.2.12) by direct routing\n")
	ctl(t, east.Host, "flows --peer west", 0, "set_field:0x15->reg1", "0x15 plait-direct", "5 if it came by plait-direct")
	ctl(t, east.Host, "flows --graph", 0, "─► peers on the link, by plait-direct")
	lab.Must(t, lab.Holds(bundleOf(t, east), "table netdev plait-direct", "name                : plait-direct"))
	mustWatchAsForwarded(t, web, db)

	diagnose(t, east, "", "")
	breakAndRepair(t, east, "nft delete table netdev plait-direct", "direct", "netdev plait-direct is missing")
	breakAndRepair(t, east, "ip link set plait-direct down", "direct", "plait-direct is down")

	t.Log("a trace finds what the far end lacks")
	ctl(t, west.Host, "pause 1h", 0)
	west.Ofctl("del-flows", "table=10,reg2=5")
	ctl(t, east.Host, trace, 1, "dropped on west in Guard: it comes by direct routing, which this node does not admit")
	west.Run("nft delete table netdev plait-direct")
	ctl(t, east.Host, trace, 1, "dropped on west in the host: nftables table netdev plait-direct is missing")
	ctl(t, west.Host, "trace db 10.244.1.2", 1, "dropped on west in the host")
	ctl(t, east.Host, "doctor", 1, "works, but direct routing does not", "allow packets with pods' addresses")
}

// web, cache ── east ══ tunnel ══ west ── db, where west's pods and east's older ones have the smaller MTU.
func TestPlaitctlKnowsTheMTUOfEachDestination(t *testing.T) {
	l, web, db := pair(t, lab.Spec{Kubernetes: true, Flags: []string{"--mtu", "1300"}})
	east := l.Nodes[0]
	east.RestartAgent(syscall.SIGTERM, "--mtu", "1450")
	cache := east.Pod("cache")
	l.API.Service("cache", "")
	l.API.Endpoints("cache", cache.Endpoint())
	east.WaitEndpoints("cache", cache.Endpoint())
	cache.MustReach(db.Addresses[0], web.Addresses[0])

	waitForCtl(t, east.Host, "flows --peer west", "mtu west", "check_pkt_larger(1314)", "3 too big")
	ctl(t, east.Host, "flows --pod web", 0, "mtu default/web")
	ctl(t, east.Host, "flows --graph", 0, "─► the host, as too big")
	out := ctl(t, east.Host, "trace cache db --via "+l.Via(), 0, bothWays, "on east, a request of over 1300 bytes is fragmented")
	mustLack(t, out, "output:"+api.Gateway)
	ctl(t, east.Host, "trace web svc/cache", 0, "and the reply comes back", "on east, a reply of over 1300 bytes")
	out, _ = east.Plaitctl("doctor")
	lab.Must(t, lab.Holds(out, "note  peer-settings", "pods on west have the MTU 1300", "ok    probes         1 of 1"))
}

// web ── east ══ tunnel ══ west, which also has a floating address
func TestDoctorReportsCallsToAnExemptAddressThatNoNodeLists(t *testing.T) {
	l, web, _ := pair(t, lab.Spec{Flags: []string{"--masquerade-exempt", "192.0.2.0/24"}})
	west := l.Nodes[1]
	floating := netip.MustParseAddr("192.0.2.99")
	west.Run("ip address add %s/24 dev %s", floating, west.Uplink)
	west.Serve()
	const remedy = "out of masqueradeExempt"
	mustLack(t, ctl(t, west.Host, "doctor", 0), remedy)
	lab.Eventually(t, "the doctor names the drop", func() error {
		scan(t, web, floating, 1)
		out, _ := west.Plaitctl("doctor")
		return lab.Holds(out, "exempt_call", remedy)
	})
}

func privateKeyOf(t *testing.T, n *lab.Node) (key string) {
	t.Helper()
	lab.Must(t, n.Do(func() error {
		client, err := wgctrl.New()
		if err != nil {
			return err
		}
		defer client.Close()
		device, err := client.Device(api.WireGuard)
		if err == nil {
			key = device.PrivateKey.String()
		}
		return err
	}))
	return key
}

// web ── east ══ WireGuard ══ west ── db
func TestTrafficIsShownAsEncryptedOnlyWhenItIs(t *testing.T) {
	l, web, db := pair(t, lab.Spec{Flags: []string{"--encryption", "wireguard"}})
	east := l.Nodes[0]
	trace := "trace web db --via " + l.Via()
	waitMetrics(t, east, "plait_unencrypted_peers 1\n")
	ctl(t, east.Host, "nodes", 0, "unencrypted")
	if !lab.KernelDatapath() {
		mustLack(t, ctl(t, east.Host, "status", 0, "none, although the settings ask for it"), "public key")
		diagnose(t, east, "paths", "is not encrypted: it needs the kernel datapath")
		ctl(t, east.Host, trace, 0, bothWays, "by the tunnel vxlan:4789")
		ctl(t, east.Host, "rotate-key", 2, "this node does not encrypt")
		return
	}
	waitForCtl(t, east.Host, "status", "incomplete: WireGuard protects 0 of 1")

	l.ListOffers()
	for _, n := range l.Nodes {
		waitForCtl(t, n.Host, "status", "WireGuard to all peers; public key "+n.Member.PublicKey)
	}
	ctl(t, east.Host, trace, 0, bothWays, "from east to west by WireGuard", "from west to east by WireGuard")
	diagnose(t, east, "", "")
	bundle := bundleOf(t, east)
	lab.Must(t, lab.Holds(bundle, "table netdev plait-wireguard", `"allowedIPs"`))
	if strings.Contains(bundle, privateKeyOf(t, east)) {
		t.Error("the bundle holds the private key")
	}

	old := east.Status().PublicKey
	out := ctl(t, east.Host, "rotate-key", 0, "east has the new public key")
	mustLack(t, out, old)
	lab.Must(t, lab.Holds(out, east.Status().PublicKey))
	diagnose(t, east, "wireguard", fmt.Sprintf("but peers are told %q", old))
	l.ListOffers()
	web.MustReach(db.Addresses...)

	ctl(t, east.Host, "pause 1h", 0)
	east.Run("ip link set %s down", api.WireGuard)
	diagnose(t, east, "wireguard", "plait-wg0 is down")
	const intoTunnel = "actions=set_field:192.0.2.12->tun_dst,set_field:3->reg1,goto_table:50"
	east.Ofctl("mod-flows", "table=40,ip,nw_dst=10.244.2.0/24,"+intoTunnel)
	ctl(t, east.Host, trace, 1, "by the tunnel vxlan:4789, and this node takes only encrypted packets from that peer")
}
