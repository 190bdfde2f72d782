package e2e

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// waitRoutes waits until the switch leads exactly the members' subnets to them.
func waitRoutes(t *testing.T, n *lab.Node, members ...lab.Member) {
	t.Helper()
	want := map[string]string{}
	for _, m := range members {
		for _, subnet := range m.Subnets {
			want[subnet.String()] = m.Address.String()
		}
	}
	lab.Eventually(t, n.Name+" has the right peers", func() error {
		diff := cmp.Diff(want, n.Peers())
		return lab.Expect(diff == "", "-want +have:\n%.2000s", diff)
	})
}

// barrier returns once the agent has dealt with every earlier change to the cluster.
// It costs two bundles, with four flow changes in all.
func barrier(t *testing.T, l *lab.Lab, n *lab.Node) api.Status {
	t.Helper()
	marker := member("marker", "192.0.2.250", "10.250.0.0/24")
	has := func(want bool) {
		lab.Eventually(t, "the marker is seen", func() error {
			_, ok := n.Peers()["10.250.0.0/24"]
			return lab.Expect(ok == want, "not yet")
		})
	}
	l.Register(marker)
	has(true)
	l.Unregister(marker.Name)
	has(false)
	_, err := n.Client.Flows(lab.Context(t)) // answered between two steps of the agent's loop
	lab.Must(t, err)
	return n.Status()
}

func TestSubnetThatPassesToAnotherNodeWhileTheWatchIsCutLeadsToIt(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	a := l.AddNode("a")
	gate := a.Gate()
	const subnet = "10.244.7.0/24"
	b, c, d := member("b", "192.0.2.21", subnet), member("c", "192.0.2.22", subnet), member("d", "192.0.2.23", subnet)
	l.Register(a.Member, b)
	a.StartAgent()
	waitRoutes(t, a, b)

	t.Log("the watch resumes, and tells of c before it tells that b is gone")
	gate.Cut()
	l.Register(c)
	l.Unregister("b")
	gate.Mend()
	waitRoutes(t, a, c)
	barrier(t, l, a)
	waitRoutes(t, a, c)

	t.Log("the watch has expired, since the API server restarted")
	gate.Cut()
	l.Unregister("c")
	l.Register(d)
	l.API.Stop()
	l.API.Start()
	a.WaitWarning("cannot read Nodes")
	waitRoutes(t, a, c)
	gate.Mend()
	waitRoutes(t, a, d)
	a.WaitStatus("has no warning", func(s api.Status) error { return lab.Expect(len(s.Warnings) == 0, "%q", s.Warnings) })
}

func TestNodeMadeAgainWithAnotherSubnetKeepsOnlyTheNewOne(t *testing.T) {
	l, a := single(t, lab.Spec{Kubernetes: true})
	old, renewed := member("b", "192.0.2.21", "10.244.7.0/24"), member("b", "192.0.2.21", "10.244.9.0/24")
	l.Register(old)
	waitRoutes(t, a, old)
	a.Agent.Signal(syscall.SIGSTOP) // so that both events arrive together
	l.Unregister("b")
	l.Register(renewed)
	a.Agent.Signal(syscall.SIGCONT)
	waitRoutes(t, a, renewed)
	lab.Eventually(t, "the host's routes follow", func() error {
		routes := a.Run("ip route show dev plait-tun0")
		return lab.Expect(strings.Contains(routes, "10.244.9.0/24") && !strings.Contains(routes, "10.244.7.0/24"), "%s", routes)
	})
}

func TestOfTwoNodesWithOneSubnetEveryAgentPicksTheOlder(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	a, b, c := l.AddNode("a"), l.AddNode("b"), l.AddNode("c")
	c.Member.Subnets = b.Member.Subnets
	for _, n := range l.Nodes {
		l.Register(n.Member)
		n.StartAgent()
	}
	a.WaitPeers(1)
	b.WaitPeers(1)
	waitRoutes(t, a, b.Member)
	c.WaitUnready(`node "c"`, "10.244.2.0/24", `older node "b"`)
	a.WaitLog("warn", `node "c"`, `older node "b"`)
	l.API.WaitEvent("c", "NodeRefused", `node "c"`, `older node "b"`)
	refused := c.Sandbox("refused")
	refused.Conf = bareConf("1.0.0")
	c.Run("mkdir -p %s; cp %s %[1]s", lab.BinDir, lab.Program("plait-cni"))
	mustFail(t, refused.Add(), "try again later", `older node "b"`)

	l.Unregister("b")
	c.WaitReady()
	waitRoutes(t, a, c.Member)
	a.Pod("web").MustReach(c.Pod("db").Addresses...)
}

func TestNodeWhoseAddressChangesIsFollowedWithoutARestart(t *testing.T) {
	l, web, db := pair(t, lab.Spec{Kubernetes: true})
	east, west := l.Nodes[0], l.Nodes[1]
	ping := web.Flood(db.Addresses[0])
	west.Run("ip address del %s/24 dev %s; ip address add 192.0.2.77/24 dev %[2]s", west.Member.Address, west.Uplink)
	west.WaitUnready("no interface has the node's address 192.0.2.12")
	west.Member.Address = netip.MustParseAddr("192.0.2.77")
	l.Register(west.Member)
	waitRoutes(t, east, west.Member)
	west.WaitReady()
	t.Logf("%+v", ping.Stop())
	web.MustReach(db.Addresses...)
	db.MustReach(web.Addresses...)
}

func TestNodeDeletedWhileTheAgentIsDownLosesItsFlowsAndNoOtherIsTouched(t *testing.T) {
	l, a := single(t, lab.Spec{Kubernetes: true})
	a.Pod("web")
	others := lab.Phantoms(0, 5)
	l.Register(others...)
	a.WaitPeers(5)
	a.Agent.Stop(syscall.SIGKILL)
	l.Unregister(others[0].Name)
	a.StartAgent()
	if c := a.WaitPeers(4).Counters; c != (api.Counters{Bundles: 1, FlowChanges: 2}) {
		t.Errorf("the new agent sent %+v, where deleting two flows would do", c)
	}
	waitRoutes(t, a, others[1:]...)
}

func TestAgentThatStartsBeforeItsNodeHasASubnetWaitsForIt(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	n := l.AddNode("worker-1")
	l.Register(
		member("worker-10", "192.0.2.30", "10.244.30.0/24"),
		member("worker-1.example", "192.0.2.31"),
		member("control", "192.0.2.32"))
	n.StartAgent()
	n.WaitUnready(`no node is named "worker-1"; the closest names are "worker-1.example", "worker-10"`)
	l.Register(lab.Member{Name: n.Name, Address: n.Member.Address})
	n.WaitUnready("no pod subnet yet")
	n.WaitLog("not ready", "no pod subnet yet")
	if _, err := n.ReadFile(lab.ConfFile); err == nil {
		t.Error("the CNI configuration is there before pods can be served")
	}
	l.Register(n.Member)
	n.WaitPeers(1)
	n.Pod("web")
	l.API.WaitEvent(n.Name, "PlaitReady")
	lab.Eventually(t, "the Node's network is marked as available", func() error {
		return lab.Holds(fmt.Sprint(l.API.Node(n.Name).Status.Conditions), "NetworkUnavailable False", "MemoryPressure")
	})
}

func TestTrafficFromADeletedNodeIsDroppedAndCounted(t *testing.T) {
	l, web, db := pair(t, lab.Spec{})
	east, west := l.Nodes[0], l.Nodes[1]
	west.Agent.Stop(syscall.SIGTERM)
	l.Unregister("west")
	east.WaitPeers(0)
	east.Settle()
	db.MustNotReach(lab.Echo(web.Addresses[0]))
	east.WaitDropped("unknown_peer", 2)
}

func TestUselessNodesAreSkippedAndHoldUpNoOther(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true})
	bad := map[string]lab.Member{
		"has no address":           member("no-address", "", "10.244.20.0/24"),
		"wider than /16":           member("wide", "192.0.2.21", "10.0.0.0/8"),
		"no room for a gateway":    member("tiny", "192.0.2.22", "10.244.22.0/31"),
		"covers loopback":          member("loopback", "192.0.2.23", "127.0.1.0/24"),
		"covers link-local":        member("link-local", "192.0.2.24", "169.254.1.0/24"),
		"API server's address":     member("api", "192.0.2.25", "192.0.2.0/29"),
		`11 of node "east"`:        member("ours", "192.0.2.26", "192.0.2.8/29"),
		"claims the address":       member("twin", "192.0.2.11", "10.244.27.0/24"),
		"is of another family":     member("six", "2001:db8::28", "10.244.28.0/24"),
		`of the older node "good"`: member("later", "192.0.2.29", "192.0.2.64/29"),
	}
	good := member("good", "192.0.2.66", "10.244.66.0/24")
	l.Register(good)
	l.Register(slices.Collect(maps.Values(bad))...)
	for why, m := range bad {
		east.WaitLog(fmt.Sprintf("node %q is left out", m.Name), why)
	}
	waitRoutes(t, east, good)
	east.WaitPeers(1)
	lab.Eventually(t, "only the good node has a route", func() error {
		routes := east.Run("ip route show dev plait-tun0 | cut -d' ' -f1")
		return lab.Expect(routes == "10.244.1.0/24\n10.244.66.0/24", "%s", routes)
	})
}

func TestHistoryLeavesNoTrace(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true, Families: lab.DualStack})
	east.Pod("web")
	random, live := lab.Random(t), map[string]lab.Member{}
	for range 400 {
		name := fmt.Sprint("n", random.IntN(30))
		address := fmt.Sprintf("172.16.0.%d", 1+random.IntN(60))
		switch m, exists := live[name]; {
		case !exists: // few subnets, so that they overlap and are reused
			subnets := []string{
				fmt.Sprintf("10.245.%d.0/%d", 2*random.IntN(20), 23+random.IntN(2)),
				fmt.Sprintf("fd00:245:%x::/64", random.IntN(60)),
			}
			live[name] = member(name, address, subnets[:1+random.IntN(2)]...)
			l.Register(live[name])
		case random.IntN(2) == 0:
			m.Address = netip.MustParseAddr(address)
			l.Register(m)
		default:
			l.Unregister(name)
			delete(live, name)
		}
	}
	before := barrier(t, l, east)
	if before.Peers < 10 {
		t.Fatalf("only %d peers are left, which proves little", before.Peers)
	}
	aged := east.Flows()
	const routes = "ip route show dev plait-tun0; ip -6 route show dev plait-tun0 proto 112"
	var agedRoutes string
	lab.Eventually(t, "the marker's route is gone", func() error {
		agedRoutes = east.Run(routes)
		return lab.Expect(!strings.Contains(agedRoutes, "10.250."), "%s", agedRoutes)
	})

	east.Agent.Stop(syscall.SIGTERM)
	east.Ofctl("del-flows")
	east.Run("ip route flush proto 112; ip -6 route flush proto 112")
	east.StartAgent()
	east.WaitPeers(before.Peers)
	if diff := cmp.Diff(east.Flows(), aged); diff != "" {
		t.Errorf("the switch differs from a fresh agent's (-fresh +aged):\n%s", diff)
	}
	lab.Eventually(t, "the routes are the same", func() error {
		diff := cmp.Diff(east.Run(routes), agedRoutes)
		return lab.Expect(diff == "", "-fresh +aged:\n%s", diff)
	})
}

// bundlesWithNodes leaves out those with Services alone, whose list may arrive before or after that of Nodes.
func bundlesWithNodes(t *testing.T, n *lab.Node) int {
	t.Helper()
	return sumOfSeries(t, n, "plait_event_to_switch_seconds_count")
}

func TestJoinsShareBundles(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	east := l.AddNode("east")
	gate := east.Gate()
	present, missed, watched := lab.Phantoms(0, 1000), lab.Phantoms(1000, 500), lab.Phantoms(1500, 500)
	l.Register(append(present[:1000:1000], east.Member)...)
	east.StartAgent()
	start := east.WaitPeers(1000).Counters
	if bundles := bundlesWithNodes(t, east); bundles != 1 {
		t.Errorf("1,000 Nodes present at the start took %d bundles", bundles)
	}

	// The restart expires the watch, so these reach the agent at one moment however slowly they are made.
	gate.Cut()
	l.Register(missed...)
	l.API.Stop()
	l.API.Start()
	gate.Mend()
	east.WaitPeers(1500)
	if bundles := bundlesWithNodes(t, east) - 1; bundles != 1 {
		t.Errorf("500 joins that arrived together took %d bundles", bundles)
	}

	l.Register(watched...)
	joined := east.WaitPeers(2000)
	if sent := joined.Counters.FlowChanges - start.FlowChanges; sent != 2000 {
		t.Errorf("1,000 joins sent %d flows", sent)
	}
	waitRoutes(t, east, slices.Concat(present, missed, watched)...)
	peersOnly := fmt.Sprintf("cookie=%#x/%#x", flows.KindPeer.Cookie(), flows.KindMask)
	if n := strings.Count(east.Ofctl("dump-flows", peersOnly), "cookie="); n != 4000 {
		t.Errorf("the switch holds %d flows for 2,000 peers", n)
	}

	l.API.Heartbeat(append(present[:200:200], east.Member)...)
	before, after := joined.Counters, barrier(t, l, east).Counters
	bundles, changes := after.Bundles-before.Bundles, after.FlowChanges-before.FlowChanges
	if bundles != 2 || changes != 4 || after.Transactions != before.Transactions {
		t.Errorf("heartbeats took the counters from %+v to %+v, of which the marker explains 2 bundles and 4 flows",
			before, after)
	}
	if c := east.RestartAgent(syscall.SIGTERM).Counters; c != (api.Counters{}) {
		t.Errorf("a restart with nothing changed sent %+v", c)
	}
}

func TestJoinStartsNoProcess(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{})
	east := l.AddNode("east")
	l.Register(east.Member)
	joined := 0
	mustJoinWithoutProcess := func() {
		t.Helper()
		before := east.Agent.Children()
		for range 2 { // the second round shows that the agent is done with the first
			l.Register(lab.Phantoms(joined, 50)...)
			joined += 50
			east.WaitPeers(joined)
			last := lab.Phantom(joined - 1).Subnets[0].String()
			lab.Eventually(t, "the routes and the firewall have the peers", func() error {
				return errors.Join(lab.Holds(east.Run("ip route"), last), lab.Holds(east.Run("nft list table inet plait"), last))
			})
		}
		if after := east.Agent.Children(); after != before || after.Running != "" {
			t.Fatalf("the agent's children went from %+v to %+v", before, after)
		}
	}

	// Repair polls iptables' FORWARD chain after any change to nftables, so each half does without one of the two.
	t.Log("with repair, on a node without iptables")
	east.Run("mkdir /run/tools; for p in sh nft ip ovs-ofctl ovs-vsctl ovs-appctl; do ln -s $(command -v $p) /run/tools; done")
	east.StartAgentWithEnv("PATH=/run/tools")
	east.WaitReady()
	mustJoinWithoutProcess()

	t.Log("with iptables, while repair is paused")
	east.RestartAgent(syscall.SIGTERM) // which changes nothing in nftables, so no poll is under way
	lab.Must(t, east.Client.Pause(lab.Context(t), time.Hour))
	if east.Agent.Children().PageFaults == 0 {
		t.Fatal("the agent's first look at iptables does not show, so no other process would")
	}
	mustJoinWithoutProcess()
}
