package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"sigs.k8s.io/yaml"

	"github.com/plait-net/plait/test/lab"
)

// ctl runs plaitctl, which must end with the given status and print all of parts.
func ctl(t *testing.T, h *lab.Host, args string, status int, parts ...string) string {
	t.Helper()
	out, got := h.Plaitctl(strings.Fields(args)...)
	if got != status {
		t.Fatalf("plaitctl %s ends with %d in place of %d:\n%s", args, got, status, out)
	}
	lab.Must(t, lab.Holds(out, parts...))
	return out
}

func TestFlowsAreShownByTableAndOwnerWithOrWithoutTheAgent(t *testing.T) {
	l, web, _ := pair(t, lab.Spec{})
	east := l.Nodes[0]
	east.Pod("shop/cache")
	ctl(t, east.Host, "flows", 0,
		"Classify\n", "pod default/web", "peer west", "drop spoofed", "in_port="+web.Link(), "goto_table:Guard")
	for args, absent := range map[string]string{
		"--table route": "Guard\n", "--table 10": "Route\n", "--pod cache -n shop": "default/web",
		"--peer west": "pod ", "--node west": "pod ", "--hit": "no_route",
	} {
		if out := ctl(t, east.Host, "flows "+args, 0, "PACKETS"); strings.Contains(out, absent) {
			t.Errorf("flows %s shows %q:\n%s", args, absent, out)
		}
	}
	ctl(t, east.Host, "flows --table Gard", 2, `closest names are "Guard"`)
	ctl(t, east.Host, "flows --pod shop/cash", 2, `closest names are "shop/cache"`)
	ctl(t, east.Host, "flows --graph", 0, "│ Guard", "─► drop: spoofed", "─► the tunnel")
	ctl(t, east.Host, "flows --diff", 0, "holds what the agent wants")
	var listed []struct{ Table, Owner string }
	lab.Must(t, yaml.Unmarshal([]byte(ctl(t, east.Host, "flows --peer west -o yaml", 0)), &listed))
	if fmt.Sprint(listed) != "[{Guard west} {Route west}]" {
		t.Errorf("the peer's flows are %v", listed)
	}

	ctl(t, east.Host, "pause 1h", 0, "repair is paused on east")
	east.Ofctl("del-flows", "table=10,tun_src=192.0.2.12")
	east.Ofctl("add-flow", "table=3,hard_timeout=900,dl_vlan=5,tcp,tp_src=7,"+
		"actions=controller,learn(table=9,NXM_OF_ETH_DST[]=NXM_OF_ETH_SRC[]),resubmit(,4)")
	east.Ofctl("add-flow", "cookie=0x70ff000000000001,table=4,priority=1,ip,actions=dec_ttl")
	ctl(t, east.Host, "flows --diff", 1, "- peer west", "+ foreign")

	east.Agent.Stop(syscall.SIGKILL)
	ctl(t, east.Host, "flows", 0, "pod shop/cache", "foreign", "dl_vlan=5", "learn(table=9", "operator", "dec_ttl")
	ctl(t, east.Host, "pods", 0, "shop/cache")
	ctl(t, east.Host, "status", 2, "the Plait agent does not answer")
	before := east.Flows()
	const reload = "ovs-ofctl del-flows plait0; ovs-ofctl -O OpenFlow13 add-flows plait0 -"
	_, err := east.Feed(ctl(t, east.Host, "flows --raw", 0), "sh", "-c", reload)
	lab.Must(t, err)
	if diff := cmp.Diff(before, east.Flows()); diff != "" {
		t.Errorf("the raw text gives other flows:\n%s", diff)
	}
}

func TestWatchFollowsChangesAcrossARestartOfTheSwitch(t *testing.T) {
	l, east := single(t, lab.Spec{})
	watch := east.Start(lab.Program("plaitctl"), "flows", "--watch")
	sees := func(text string) {
		t.Helper()
		lab.Eventually(t, "the watch shows it", func() error { return lab.Holds(watch.Log(), text) })
	}
	sees("Output\n")
	l.Register(lab.Phantom(1))
	sees("+ peer phantom-00001")
	east.Vswitchd.Stop(syscall.SIGKILL)
	east.StartVswitchd()
	l.Unregister(lab.Phantom(1).Name)
	sees("- peer phantom-00001")
}

func TestNamesArePrintedAsText(t *testing.T) {
	l, east := single(t, lab.Spec{})
	l.Register(member("evil\x1b[2J\u009b\n", "192.0.2.20", "10.244.20.0/24"))
	east.WaitPeers(1)
	for _, args := range []string{
		"nodes", "nodes -o json", "nodes -o yaml", "flows", "flows --peer evil", "trace east 10.244.20.2", "doctor",
	} {
		out, _ := east.Plaitctl(strings.Fields(args)...)
		if strings.ContainsAny(out, "\x1b\u009b") || !strings.Contains(out, `evil\`) {
			t.Errorf("plaitctl %s prints %q", args, out)
		}
	}
}

func TestListsFitAScreenAndPutTroubleFirst(t *testing.T) {
	l, east := single(t, lab.Spec{})
	l.Register(append(lab.Phantoms(0, 100), member("wide", "192.0.2.20", "10.0.0.0/8"))...)
	east.WaitPeers(100)
	lines := strings.Split(ctl(t, east.Host, "nodes", 0, "and 63 more"), "\n")
	if !strings.Contains(lines[1], "left out: its subnet 10.0.0.0/8") {
		t.Errorf("the list begins with %q", lines[1])
	}
	ctl(t, east.Host, "nodes -o wide", 0, "phantom-00099")
	ctl(t, east.Host, "status", 0, "east is ready", "vxlan:4789 from 192.0.2.11\n", "100 subnets: 100 vxlan:4789")
	ctl(t, east.Host, "doctor --probes 0", 1, "0 of 100 peers were probed")
	ctl(t, east.Host, "__complete flows --peer phantom-0009", 0, "phantom-00090\n")
}

func TestBundleHoldsTheNodesStateAndNoCredential(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true})
	east.Pod("web")
	east.Vsctl("set Open_vSwitch . other_config:psk=swordfish")
	ctl(t, east.Host, "bundle /run/b.tgz --kubeconfig "+l.API.Kubeconfig, 0, "/run/b.tgz")
	ctl(t, east.Host, "bundle /run/b.tgz", 2, "file exists")
	content := east.Run("tar tf /run/b.tgz; tar xOf /run/b.tgz")
	lab.Must(t, lab.Holds(content, "plait-bundle/east/doctor.json", "default/web", "table inet plait", "goto_table"))
	lab.Must(t, lab.Holds(content, "plait-bundle/east/services.json", `"name": "default/kubernetes"`))
	token := east.Run(`sed -n 's/.*token: \(\w*\).*/\1/p' %s`, l.API.Kubeconfig)
	if strings.Contains(content, token) || strings.Contains(content, "swordfish") || strings.Contains(content, "not available") {
		found := east.Run("tar xOf /run/b.tgz | grep -e 'not avail' -e swordfish -e %s", token)
		t.Errorf("the bundle holds a secret, or lacks a part:\n%s", found)
	}
}

func TestTraceAgreesWithRealPackets(t *testing.T) {
	l, web, db := pair(t, lab.Spec{Families: lab.DualStack})
	east, west := l.Nodes[0], l.Nodes[1]
	cache := east.Pod("cache")
	west.Serve()
	via, vacant := " --via "+l.Via(), netip.MustParseAddr("10.244.2.77")
	check := func(from *lab.Host, to netip.Addr, ends, verdict string) {
		t.Helper()
		east.Settle()
		west.Settle()
		status := 1
		switch {
		case to == vacant:
			lab.Must(t, from.Unanswered("tcp", lab.Echo(to)))
			lab.Must(t, from.Unanswered("udp", lab.Echo(to)))
		case strings.Contains(verdict, "dropped"):
			from.MustNotReach(lab.Echo(to))
		default:
			status = 0
			from.MustReach(to)
		}
		for _, protocol := range []string{"tcp", "udp", "icmp"} {
			first, _, _ := strings.Cut(ctl(t, east.Host, "trace --port 8080 --protocol "+protocol+" "+ends+via, status), "\n")
			lab.Must(t, lab.Holds(first, verdict))
		}
	}
	check(web.Host, cache.Addresses[0], "web cache", "delivered to default/cache on east, and the reply comes back")
	check(web.Host, db.Addresses[0], "web default/db", "delivered to default/db on west, and the reply comes back")
	check(db.Host, web.Addresses[1], "db web -6", "delivered to default/web on east, and the reply comes back")
	check(east.Host, db.Addresses[0], "east db", "delivered to default/db on west, and the reply comes back")
	check(web.Host, west.Gateways()[0], "web 10.244.2.1", "handed to the host west, and the reply comes back")
	check(web.Host, l.Underlay.Addresses[0], "web 198.51.100.1", "handed to the host east")
	check(web.Host, vacant, "web 10.244.2.77", "dropped on west in Route: no pod or peer has its destination")
	ctl(t, east.Host, "trace web 10.244.2.2", 0, "tunnelled to west (192.0.2.12)\n", "Request on east", "peer west")
	ctl(t, east.Host, "trace web shop/db"+via, 2, `closest names are "default/db"`)
	ctl(t, east.Host, "trace web wst", 2, `the closest are "west"`)

	ctl(t, east.Host, "pause 1h", 0)
	east.Ofctl("del-flows", "table=10,tun_src=192.0.2.12")
	check(web.Host, db.Addresses[0], "web db",
		"but the reply is dropped on east in Guard: it came through the tunnel from a node that does not own")
	east.Ofctl("add-flow", "table=40,priority=999,actions=drop")
	check(web.Host, cache.Addresses[0], "web cache", "dropped on east in Route: the foreign flow")
	east.Agent.Stop(syscall.SIGKILL)
	east.Ofctl("del-flows")
	ctl(t, east.Host, "trace web cache", 1, "in Classify: no flow matches it")
}

// diagnose waits until the doctor fails exactly one check, for a cause that holds want.
func diagnose(t *testing.T, n *lab.Node, check, want string) {
	t.Helper()
	lab.Eventually(t, fmt.Sprintf("the doctor finds %q under %q, and nothing else", want, check), func() error {
		out, status := n.Plaitctl("doctor", "-o", "json")
		var report struct {
			Checks []struct{ Name, Result, Detail, Remedy string }
		}
		if err := json.Unmarshal([]byte(out), &report); err != nil {
			return fmt.Errorf("%w: %s", err, out)
		}
		var failed []string
		for _, c := range report.Checks {
			if c.Result == "fail" || check == "" && c.Result != "pass" {
				failed = append(failed, fmt.Sprintf("%s: %s (%t)", c.Name, c.Detail, c.Remedy != ""))
			}
		}
		if check == "" {
			return lab.Expect(len(failed) == 0 && status == 0, "%q", failed)
		}
		right := len(failed) == 1 && strings.HasPrefix(failed[0], check+": ") &&
			strings.Contains(failed[0], want) && strings.HasSuffix(failed[0], "(true)")
		return lab.Expect(right && status == 1, "%q", failed)
	})
}

func TestDoctorNamesEachFaultOfANodeAndNoOther(t *testing.T) {
	l, _, _ := pair(t, lab.Spec{Families: lab.DualStack})
	east := l.Nodes[0]
	east.Run("mkdir -p /etc/NetworkManager /etc/systemd/network")
	for _, c := range []struct{ check, want, command, undo string }{
		{"flows", "missing flow", "ovs-ofctl del-flows plait0 table=10,tun_src=192.0.2.12", ""},
		{"flows", "unwanted flow", "ovs-ofctl add-flow plait0 actions=drop", ""},
		{"cni", "10-plait.conflist is missing", "rm " + lab.ConfFile, ""},
		{"cni", "plait-cni is missing", "rm " + lab.BinDir + "/plait-cni", ""},
		{"cni", "05-other.conf sorts ahead", "touch /etc/cni/net.d/05-other.conf", "rm /etc/cni/net.d/05-other.conf"},
		{"forwarding", "net.ipv4.ip_forward is off", "echo 0 >/proc/sys/net/ipv4/ip_forward", ""},
		{"forwarding", "FORWARD chain of iptables-nft", "iptables-nft -P FORWARD DROP", ""},
		{"firewall", "inet plait is missing", "nft delete table inet plait", ""},
		{"firewall", "firewalld", "nft add table inet firewalld", "nft delete table inet firewalld"},
		{"daemons", "NetworkManager may take over", "rm /etc/NetworkManager/conf.d/zz-plait.conf", ""},
		{"daemons", "systemd-networkd may take over", "rm /etc/systemd/network/00-plait.network", ""},
		{"ready", "device other.1 already uses", "ip link add other.1 type vxlan id 9 dstport 4789", "ip link delete other.1"},
	} {
		diagnose(t, east, "", "")
		ctl(t, east.Host, "pause 1h", 0)
		east.Run("%s", c.command)
		diagnose(t, east, c.check, c.want)
		east.Run("%s", c.undo)
		ctl(t, east.Host, "pause 0", 0)
	}

	l.Register(member("twin", "192.0.2.30", "10.244.2.0/24"))
	diagnose(t, east, "subnets", `overlaps 10.244.2.0/24 of the older node "west"`)
	l.Unregister("twin")
	east.Vswitchd.Stop(syscall.SIGKILL)
	diagnose(t, east, "ovs", "ovs-vswitchd does not answer")
	east.StartVswitchd()
	east.Database.Stop(syscall.SIGKILL)
	diagnose(t, east, "ovs", "ovsdb-server does not answer")
	east.StartDatabase()
	diagnose(t, east, "", "")
	east.Agent.Stop(syscall.SIGKILL)
	diagnose(t, east, "agent", "does not answer")
	ctl(t, east.Host, "doctor", 1, "1 of 1 peers were probed", "ok    firewall")
}

func TestDoctorFindsAFullRange(t *testing.T) {
	_, east := small(t)
	lab.Must(t, together(sandboxes(east, 13), (*lab.Pod).Add))
	diagnose(t, east, "addresses", "10.244.1.0/28] is full")
}

func TestDoctorTellsADeadNodeFromABlockedTunnelFromABlackHole(t *testing.T) {
	t.Parallel()
	l := lab.Start(t, lab.Spec{}, "east", "west", "north")
	east, all := l.Nodes[0], "doctor -A --via "+l.Via()
	ctl(t, east.Host, all, 0, "No fault found on 3 nodes")
	for want, rule := range map[string]string{
		"west (192.0.2.12) answers neither":                      "ip daddr 192.0.2.12 drop",
		"to west (192.0.2.12) works, but the tunnel does not":    "ip daddr 192.0.2.12 udp dport 4789 drop",
		"small packets reach west, but large ones do not":        "ip daddr 192.0.2.12 ip length > 1400 drop",
		"small packets reach west through the tunnel, but full-": "ip daddr 192.0.2.12 udp length > 1400 drop",
	} {
		l.Underlay.Run(`nft 'table netdev cut { chain c { type filter hook ingress device "%s" priority 0; %s; }; }'`,
			east.Port("eth0"), rule)
		diagnose(t, east, "probes", want)
		if strings.Contains(rule, "dport") {
			ctl(t, east.Host, all, 1, "Pairs of nodes that fail", "east > west", "west > east", "on 3 nodes: 2.",
				"allow UDP 4789 (VXLAN) in both directions")
		}
		l.Underlay.Run("nft delete table netdev cut")
	}
}

func TestDoctorFindsWhatIsWrongWithANode(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	east, west, bare := l.AddNode("east"), l.AddNode("west"), l.AddBareNode("bare")
	l.Register(west.Member)
	east.StartAgent()
	diagnose(t, east, "node", `no node is named "east"; the closest names are "west"`)
	l.Register(lab.Member{Name: "east", Address: east.Member.Address})
	diagnose(t, east, "node", "no pod subnet")

	bare.Address()
	bare.StartDatabase()
	bare.StartVswitchd()
	l.Register(bare.Member)
	bare.StartAgent()
	if lab.HasModule() {
		bare.WaitReady()
	} else {
		diagnose(t, bare, "datapath", "no openvswitch module")
	}
}
