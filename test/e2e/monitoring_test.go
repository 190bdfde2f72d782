package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"sigs.k8s.io/yaml"

	"github.com/plait-net/plait/test/lab"
)

// sample returns the value of one series of a node's metrics, which must exist.
func sample(t *testing.T, n *lab.Node, series string) float64 {
	t.Helper()
	_, rest, found := strings.Cut(metrics(n), "\n"+series+" ")
	text, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.ParseFloat(text, 64)
	if !found || err != nil {
		t.Fatalf("%s does not serve %s", n.Name, series)
	}
	return value
}

func waitMetrics(t *testing.T, n *lab.Node, lines ...string) {
	t.Helper()
	lab.Eventually(t, "the metrics of "+n.Name+" follow", func() error { return lab.Holds(metrics(n), lines...) })
}

// scan sends one datagram to each of the first ports of an address.
func scan(t *testing.T, from *lab.Pod, to netip.Addr, ports int) {
	t.Helper()
	lab.Must(t, from.Do(func() error {
		socket, err := net.ListenUDP("udp", nil)
		if err != nil {
			return err
		}
		defer socket.Close()
		for port := range ports {
			if _, err := socket.WriteToUDPAddrPort([]byte("?"), netip.AddrPortFrom(to, uint16(1+port))); err != nil {
				return err
			}
		}
		return nil
	}))
}

// The kernel's limit is the whole machine's, so these nodes always use the userspace datapath.
//
//	web, noisy ── east ══ tunnel ══ west ── db
func TestPodThatFillsConntrackIsNamed(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true, Flags: []string{"--userspace-uplink"}})
	east, west := l.AddBareNode("east"), l.AddBareNode("west")
	l.Register(east.Member, west.Member)
	for _, n := range l.Nodes {
		n.Address()
		n.StartDatabase()
		n.StartVswitchd()
		n.StartAgent()
	}
	east.WaitPeers(1)
	west.WaitPeers(1)
	web, noisy, db := east.Schedule("default/web", nil), east.Schedule("default/noisy", nil), west.Schedule("default/db", nil)
	web.MustReach(db.Addresses...)

	const refused = `plait_conntrack_full_packets_total{table="userspace"}`
	for _, n := range l.Nodes {
		n.Run("ovs-appctl dpctl/ct-set-maxconns 200")
		waitMetrics(t, n, refused+" 0\n", `plait_conntrack_limit{table="userspace"} 200`+"\n")
	}
	ctl(t, east.Host, "doctor --probes 0", 0, "of 200 entries, and the kernel table has")

	// Each attempt scans again, since the entries expire.
	whileFull := func(what string, check func() error) {
		t.Helper()
		lab.Eventually(t, what, func() error {
			scan(t, noisy, db.Addresses[0], 300)
			return check()
		})
	}
	whileFull("a neighbour cannot connect", func() error { return web.Denied("tcp", lab.Echo(db.Addresses[0])) })
	whileFull("the metrics show it", func() error {
		entries, packets := sample(t, east, `plait_conntrack_entries{table="userspace"}`), sample(t, east, refused)
		return lab.Expect(entries == 200 && packets >= 100, "%v entries, and %v packets refused", entries, packets)
	})
	ctl(t, east.Host, "watch --since 1h", 0, "conntrack_full: the userspace conntrack table was full")

	doctorNamesIt := func(n *lab.Node) {
		t.Helper()
		whileFull("the doctor on "+n.Name+" names the pod", func() error {
			out, _ := n.Plaitctl("doctor", "--probes", "0")
			return lab.Holds(out, "FAIL  conntrack", fmt.Sprintf("pod default/noisy (%s) holds the most", noisy.Addresses[0]))
		})
	}
	doctorNamesIt(east)
	doctorNamesIt(west)
	east.Agent.Stop(syscall.SIGKILL)
	doctorNamesIt(east)
}

func TestProbeFindsABlockedTunnel(t *testing.T) {
	t.Parallel()
	l := lab.Start(t, lab.Spec{ProbePeers: true, Flags: []string{"--tunnel", "gre"}}, "east", "west", "north")
	east, west := l.Nodes[0], l.Nodes[1]
	const answered = `plait_peer_probes_total{result="answered"}`
	lab.Eventually(t, "east has probed its peers", func() error {
		return lab.Expect(sample(t, east, answered) >= 2, "it has not")
	})
	waitMetrics(t, east, "plait_nodes 3\n", "plait_unreachable_peers 0\n")
	ctl(t, east.Host, "connections", 0, "No such connection is open")

	l.Underlay.Run(`nft 'table netdev cut { chain c { type filter hook ingress device "%s" priority 0; %s; }; }'`,
		east.Port("eth0"), "ip daddr 192.0.2.12 ip protocol gre drop")
	waitMetrics(t, east, `plait_peer_unreachable{peer="west"} 1`, "plait_unreachable_peers 1\n")
	waitMetrics(t, west, `plait_peer_unreachable{peer="east"} 1`, "plait_unreachable_peers 1\n")
	ctl(t, east.Host, "doctor", 1, "allow IP protocol 47 (GRE) in both directions")
	if warnings := east.Status().Warnings; len(warnings) > 0 {
		t.Errorf("the agent warns: %q", warnings)
	}

	west.RestartAgent(syscall.SIGTERM, "--probe-peers=false")
	l.Underlay.Run("nft delete table netdev cut")
	waitMetrics(t, east, "plait_unreachable_peers 0\n")
	since := sample(t, east, answered)
	lab.Eventually(t, "two more rounds have passed", func() error {
		return lab.Expect(sample(t, east, answered) >= since+2, "they have not")
	})
	if probes := sample(t, west, answered); probes > 0 {
		t.Errorf("west has sent %v probes, although they are off", probes)
	}
	l.Unregister("north")
	waitMetrics(t, east, "plait_nodes 2\n")
}

func TestEveryMetricThatAlertsDashboardAndDocsNameExists(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true, ProbePeers: true, Flags: []string{"--network-policy", "audit"}})
	// Some series exist only while there is something to count.
	l.Register(lab.Phantom(0))
	web, db := east.Schedule("default/web", nil), east.Schedule("default/db", nil)
	l.API.Policy("default/closed", `{podSelector: {}}`)
	var served string
	lab.Eventually(t, "a drop, an audited call and a dead peer are counted", func() error {
		scan(t, web, netip.MustParseAddr("10.244.1.77"), 1)
		scan(t, web, db.Addresses[0], 1)
		served = metrics(east)
		return lab.Holds(served,
			"plait_namespace_dropped_packets_total{", "plait_namespace_audited_packets_total{", "plait_peer_unreachable{")
	})

	name := regexp.MustCompile(`\b(plait|process|go)_[a-z_]+`)
	for _, path := range []string{"deploy/monitoring/alerts.yaml", "deploy/monitoring/dashboard.json", "docs/monitoring.md"} {
		text, err := os.ReadFile("../../" + path)
		lab.Must(t, err)
		if strings.HasPrefix(path, "deploy") {
			_, err = yaml.YAMLToJSONStrict(text)
			lab.Must(t, err)
		}
		names := name.FindAllString(string(text), -1)
		if len(names) < 5 {
			t.Errorf("%s names only %v", path, names)
		}
		for _, metric := range names {
			if !regexp.MustCompile(`(?m)^(# TYPE )?` + metric + `[ {]`).MatchString(served) {
				t.Errorf("%s names %s, which the agent does not serve", path, metric)
			}
		}
	}
}
