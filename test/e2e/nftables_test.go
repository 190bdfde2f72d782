package e2e

import (
	"flag"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/test/lab"
)

var update = flag.Bool("update", false, "write the expected nftables listing anew")

// newerNft returns the path of Debian 13's nft, whose sets crash Debian 12's.
func newerNft(t *testing.T) string {
	t.Helper()
	cache, err := os.UserCacheDir()
	lab.Must(t, err)
	path := filepath.Join(cache, "plait", "debian13", "bin", "nft")
	if _, err := os.Stat(path); err != nil {
		t.Fatalf(`%v ("make tools" installs what the lab needs)`, err)
	}
	return path
}

// nft breaks a list of elements into lines at a width that depends on its version.
var elementBreak = regexp.MustCompile(`,\n\s+`)

// The file makes each change to the rules show in review, as an operator would read them.
func TestOldAndNewNftPrintTheReviewedTables(t *testing.T) {
	const path = "testdata/nftables.txt"
	l, east := single(t, lab.Spec{Kubernetes: true, ServicesForbidden: true, Families: lab.DualStack})
	l.Register(
		member("near", "192.0.2.20", "10.244.2.0/24", "fd00:244:0:2::/64"),
		member("far", "192.0.2.30", "10.244.8.0/24", "fd00:244:0:8::/64"))
	east.Schedule("default/web", app("web"))
	east.Schedule("default/db", app("db"))
	l.API.Policy("default/p", `{podSelector: {matchLabels: {app: web}}, policyTypes: [Egress], egress: [
		{to: [{podSelector: {matchLabels: {app: db}}}], ports: [{port: 5432}, {protocol: UDP, port: 8000, endPort: 8100}]},
		{to: [{ipBlock: {cidr: 0.0.0.0/0, except: [10.0.0.0/8]}}]}]}`)

	text, _ := os.ReadFile(path)
	want := strings.Split(string(text), "\n\n# ")
	var got []string
	for i, c := range []struct{ table, flags string }{
		{"plait", ""},
		{"plait-policy", ""},
		{"plait", "--tunnel=gre --masquerade-exempt=198.51.100.0/24 --masquerade-random-ports=false"},
	} {
		if c.flags != "" {
			east.RestartAgent(syscall.SIGTERM, strings.Fields(c.flags)...)
			waitTunnels(east, "gre:0")
		}
		list := func(program string) string {
			listing, _ := east.Try(program, "--stateless", "list", "table", "inet", c.table)
			return strings.TrimSpace(fmt.Sprintf("plaitd %s\n%s", c.flags, elementBreak.ReplaceAllString(listing, ", ")))
		}
		if *update {
			barrier(t, l, east)
			got = append(got, list("nft"))
			continue
		}
		for _, program := range []string{"nft", newerNft(t)} {
			lab.Eventually(t, program+" prints the table; if the change is meant, run this test with -update", func() error {
				diff := cmp.Diff(strings.TrimSpace(strings.TrimPrefix(want[i], "# ")), list(program))
				return lab.Expect(diff == "", "-want +have:\n%s", diff)
			})
		}
	}
	if *update {
		lab.Must(t, os.WriteFile(path, []byte("# "+strings.Join(got, "\n\n# ")+"\n"), 0o644))
	}
}

func TestAgentRunsNoNftAndWorksBesideTheSetsOfANewerOne(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true, Flags: []string{"--replace-kube-proxy"}})
	east, nft := l.AddNode("east"), newerNft(t)
	l.Register(east.Member)
	east.Run(`%s 'table inet mine { set s { typeof ip saddr . tcp dport; elements = { 192.0.2.9 . 22 }; }; }'`, nft)
	east.Run(`mkdir /run/traps; printf '#!/bin/sh\necho "$@" >>/run/nft-calls; sleep 100\n' >/run/traps/nft
		chmod +x /run/traps/nft`)
	path := "PATH=/run/traps:" + os.Getenv("PATH")
	east.StartAgentWithEnv(path)
	east.WaitReady()

	web, outside := east.Schedule("default/web", nil), lab.Echo(l.Underlay.Addresses[0])
	expect(t, "the pod is masqueraded", allowed(web.Host, outside))
	lab.Must(t, lab.Holds(east.Run("%s list table inet mine", nft), "192.0.2.9 . 22"))
	east.Run("%s flush ruleset inet", nft)
	east.WaitLog("repaired the firewall", "repaired the Services' table")
	expect(t, "the pod is masqueraded again", allowed(web.Host, outside))
	lab.Must(t, lab.Holds(east.Run("%s list table inet plait-services", nft), "10.96.0.1"))

	lab.Must(t, lab.Holds(metrics(east), "forged_source"))
	east.Run("env %s %s doctor", path, lab.Program("plaitctl"))
	east.Agent.Stop(syscall.SIGTERM)
	east.Run("env -u KUBECONFIG %s %s uninstall", path, lab.Program("plaitd"))
	if calls, err := east.ReadFile("/run/nft-calls"); err == nil {
		t.Errorf("nft was run:\n%s", calls)
	}
}

func TestJoinsAndPolicyPeersChangeElementsAndLeaveTheRulesInPlace(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true, ServicesForbidden: true, Flags: []string{"--masquerade=false"}})
	east.Schedule("default/web", app("web"))
	l.API.Policy("default/p", `{podSelector: {}, policyTypes: [Egress], egress: [{to: [{podSelector: {}}]}]}`)
	waitListed := func(part string, want bool) {
		t.Helper()
		lab.Eventually(t, fmt.Sprintf("nftables has %s: %t", part, want), func() error {
			listing := east.Run("nft list ruleset")
			return lab.Expect(strings.Contains(listing, part) == want, "it has:\n%s", listing)
		})
	}
	waitListed("@rule-", true)
	// A table that is written anew gets a new handle.
	const tables = "nft --handle list ruleset | grep '^table inet'"
	before := east.Run(tables)

	l.Register(member("far", "192.0.2.30", "10.244.8.0/24"))
	lab.Must(t, l.API.PodObject("default/db", "far", nil))
	lab.Must(t, l.API.PodStatus("default/db", netip.MustParseAddr("10.244.8.7")))
	parts := []string{"10.244.8.0/24", "192.0.2.30", "10.244.8.7"}
	for _, part := range parts {
		waitListed(part, true)
	}
	l.API.Delete(lab.PodPath("default/db"))
	l.Unregister("far")
	for _, part := range parts {
		waitListed(part, false)
	}
	if after := east.Run(tables); after != before || east.Status().Counters.Repairs > 0 {
		t.Errorf("the tables were:\n%s\nand are:\n%s\n%s", before, after, east.Agent.Log())
	}
}

func TestTrafficThatBeganWhileNftablesWasFlushedIsMasqueradedAfterTheRepair(t *testing.T) {
	l, east := single(t, lab.Spec{Families: lab.DualStack})
	web := east.Pod("web")
	web.MustReach(l.Underlay.Addresses...)
	routePodsThrough(l, east)
	ctl(t, east.Host, "pause 1h", 0)
	// As after a firewall's reload: its own rules are back, and keep conntrack and NAT at work.
	east.Run(`nft 'flush ruleset inet; table inet wall {
		chain out { type nat hook postrouting priority srcnat; oifname "other" masquerade; }
	}'`)
	var sockets []net.Conn
	for family, server := range l.Underlay.Addresses {
		conn, err := web.Dial("udp", 0, lab.Echo(server))
		lab.Must(t, err)
		defer conn.Close()
		answer, err := lab.Exchange(conn, 10)
		lab.Must(t, err)
		lab.Must(t, lab.Expect(answer.Client == web.Addresses[family], "without the table, the server sees %s", answer.Client))
		sockets = append(sockets, conn)
	}
	stream := web.Stream(lab.Echo(l.Underlay.Addresses[0]))

	ctl(t, east.Host, "pause 0", 0)
	east.WaitLog("repaired the firewall")
	for family, conn := range sockets {
		answer, err := lab.Exchange(conn, 10)
		if err != nil || answer.Client != east.Addresses[family] {
			t.Errorf("after the repair, the server sees %s: %v", answer.Client, err)
		}
	}
	lab.Must(t, stream.Stop())
}

func TestAgentWithoutTheAPIServerKeepsTheTableThatItFindsAndRestoresOneThatIsLost(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true, Flags: []string{"--masquerade=false"}})
	l.Register(member("far", "192.0.2.30", "10.244.8.0/24"))
	const table = "nft --stateless list table inet plait"
	lab.Eventually(t, "the peer is in", func() error { return lab.Holds(east.Run(table), "10.244.8.0/24", "192.0.2.30") })
	before := east.Run(table)
	l.API.Stop()
	east.Agent.Stop(syscall.SIGKILL)
	east.StartAgent()
	east.WaitLog("not ready: cannot read Nodes")
	if diff := cmp.Diff(before, east.Run(table)); diff != "" {
		t.Errorf("the table has changed:\n%s", diff)
	}
	east.Run("nft flush chain inet plait prerouting")
	east.WaitLog("repaired the firewall")
	lab.Must(t, lab.Holds(east.Run(table), "10.244.8.0/24", "192.0.2.30", "forged_source"))
}

func TestTrafficOfOneSocketKeepsItsOutsidePortUnlessPortsAreRandom(t *testing.T) {
	l, east := single(t, lab.Spec{})
	web, outside := east.Pod("web"), openInbox(t, l.Underlay)
	web.MustReach(l.Underlay.Addresses[0])
	l.Underlay.Run("for i in 2 3 4; do ip address add 198.51.100.$i/32 dev lo; done")
	outsidePorts := func(from int) map[uint16]bool {
		var socket *net.UDPConn
		lab.Must(t, web.Do(func() (err error) {
			socket, err = net.ListenUDP("udp4", &net.UDPAddr{Port: from})
			return err
		}))
		defer socket.Close()
		ports := map[uint16]bool{}
		for i := range byte(4) {
			peer := netip.AddrFrom4([4]byte{198, 51, 100, 1 + i})
			_, err := socket.WriteToUDPAddrPort([]byte("punch"), netip.AddrPortFrom(peer, inboxPort))
			lab.Must(t, err)
			_, seen := outside.next()
			ports[seen.Port()] = true
		}
		return ports
	}
	if ports := outsidePorts(40000); len(ports) == 1 {
		t.Errorf("by default, four peers see the one port %v", ports)
	}
	east.RestartAgent(syscall.SIGTERM, "--masquerade-random-ports=false")
	if ports := outsidePorts(40001); len(ports) != 1 || !ports[40001] {
		t.Errorf("four peers see the ports %v", ports)
	}
	if ports := outsidePorts(4789); len(ports) != 1 || ports[4789] {
		t.Errorf("four peers see the ports %v of a socket that has the tunnel's", ports)
	}
}

func TestDoctorNamesANativeForwardChainThatDropsUntilItLetsPodsThrough(t *testing.T) {
	l, east := single(t, lab.Spec{Families: lab.DualStack})
	web, outside := east.Pod("web"), lab.Echo(l.Underlay.Addresses[0])
	const wall = "type filter hook forward priority 0; policy drop; ct state established accept;"
	east.Run("nft 'table inet wall { chain through { %s }; }'", wall)
	web.MustNotReach(outside)
	diagnose(t, east, "forwarding", `"inet wall through" drops`)
	east.Run(`nft 'insert rule inet wall through iifname "plait-tun0" accept'`)
	web.MustReach(outside.Addr())
	diagnose(t, east, "", "")
}
