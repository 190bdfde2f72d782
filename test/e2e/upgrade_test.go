//go:build upgrade

package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/sync/errgroup"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// release is the directory that test/release.sh has made of one.
type release string

func (r release) program(name string) string { return filepath.Join(string(r), "bin", name) }

// forEachRelease runs a subtest for each release that the Makefile lists.
func forEachRelease(t *testing.T, test func(*testing.T, release)) {
	t.Parallel()
	makefile, err := os.ReadFile("../../Makefile")
	lab.Must(t, err)
	cache, err := os.UserCacheDir()
	lab.Must(t, err)
	listed := regexp.MustCompile(`(?m)^RELEASES := (\S.*)$`).FindSubmatch(makefile)
	if listed == nil {
		t.Fatal("the Makefile lists no release")
	}
	for _, commit := range strings.Fields(string(listed[1])) {
		t.Run(commit, func(t *testing.T) {
			r := release(filepath.Join(cache, "plait", "releases", commit))
			if _, err := os.Stat(r.program("plaitd")); err != nil {
				t.Fatalf(`%v ("make test-upgrade" builds the releases)`, err)
			}
			test(t, r)
		})
	}
}

// oldShop is a cluster on a release, with all that one stores: settings, pods, a limit, a Service and policies.
//
//	shop/web, shop/slow, ops/probe ── east ══ tunnel ══ west ── shop/db
type oldShop struct {
	*lab.Lab
	t                    *testing.T
	release              release
	east, west           *lab.Node
	web, slow, probe, db *lab.Pod
	// service leads to db, and ownService to web.
	service, ownService lab.Service
}

const oldLimit = 2_000_000

const oldSettings = `tunnel: geneve
masqueradeExempt: [203.0.113.0/24]
profiles: [{name: all, nodeSelector: {kubernetes.io/os: linux}, mtu: 1400}]`

func openOldShop(t *testing.T, r release) oldShop {
	spec := lab.Spec{Kubernetes: true, ServicesForbidden: true, Families: lab.DualStack}
	spec.Flags = []string{"--config", settingsFile}
	s := oldShop{Lab: lab.New(t, spec), t: t, release: r}
	s.east, s.west = s.AddNode("east"), s.AddNode("west")
	s.Register(s.east.Member, s.west.Member)
	for _, n := range s.Nodes {
		// The first release takes these folders for signs of a daemon, and its doctor then wants a drop-in there.
		n.Run("rm -rf /etc/systemd/network /etc/NetworkManager")
		n.InstallPlugins("portmap", "bandwidth")
		configure(n, oldSettings)
		n.Programs = filepath.Dir(r.program("plaitd"))
		n.StartAgent()
	}
	s.east.WaitPeers(2)
	s.west.WaitPeers(2)
	s.API.Namespace("shop", nil)
	s.API.Namespace("ops", nil)
	s.web = s.east.Schedule("shop/web", app("web"))
	s.probe = s.east.Schedule("ops/probe", nil)
	s.db = s.west.Schedule("shop/db", app("db"))
	lab.Must(t, s.API.PodObject("shop/slow", "east", nil))
	s.slow = s.east.Sandbox("shop/slow")
	s.slow.Limit(oldLimit, oldLimit)
	lab.Must(t, s.slow.Add())
	s.service = s.API.Expose("db", "Cluster", s.west, s.db.Addresses)
	s.ownService = s.API.Expose("web", "Cluster", s.east, s.web.Addresses)
	s.StartProxies("--proxy-mode=nftables")
	s.API.Policy("shop/db", `{podSelector: {matchLabels: {app: db}},
  ingress: [{from: [{podSelector: {matchLabels: {app: web}}}]}]}`)
	s.API.Policy("shop/web", `{podSelector: {matchLabels: {app: web}}, policyTypes: [Ingress, Egress],
  egress: [{to: [{podSelector: {matchLabels: {app: db}}}, {ipBlock: {cidr: 198.51.100.0/24}}]}]}`)
	s.expectPolicies()
	s.API.AllowServices(true) // as the new manifest does, before any agent is replaced
	return s
}

func (s oldShop) expectPolicies() {
	s.t.Helper()
	expect(s.t, "the policies are in force",
		allowed(s.web.Host, to(s.db, 0)), allowed(s.web.Host, to(s.db, 1)), allowed(s.web.Host, s.service.ClusterIPs[0]),
		allowed(s.web.Host, lab.Echo(s.Underlay.Addresses[0])),
		denied(s.web.Host, lab.Echo(lab.Router)), denied(s.probe.Host, to(s.db, 0)))
}

// underTraffic runs change while allowed traffic must lose nothing, and denied traffic must never pass.
func (s oldShop) underTraffic(change func()) {
	s.t.Helper()
	waitSteady(s.t, s.Lab)
	defer intrude(s.t, s.probe.Host, to(s.db, 0))()
	defer intrude(s.t, s.web.Host, lab.Echo(lab.Router))()
	var pings []*lab.Flood
	var streams []*lab.Stream
	for _, path := range []struct {
		ping   netip.Addr
		stream netip.AddrPort
	}{
		{s.db.Addresses[0], to(s.db, 0)},
		{s.db.Addresses[1], to(s.db, 1)},
		{s.Underlay.Addresses[0], lab.Echo(s.Underlay.Addresses[0])},
	} {
		pings = append(pings, s.web.Flood(path.ping))
		streams = append(streams, s.web.Stream(path.stream))
	}
	change()
	for _, n := range s.Nodes {
		n.Settle()
	}
	for i := range pings {
		mustLoseNothing(s.t, pings[i], streams[i])
	}
}

// openThroughKubeProxy opens connections to Services, which must go on until the result is called. Those that
// the switch has translated would not survive a rollback, since the release's pipeline translates nothing.
func (s oldShop) openThroughKubeProxy() (mustGoOn func()) {
	s.t.Helper()
	var streams []*lab.Stream
	for _, to := range slices.Concat(s.service.ClusterIPs, s.ownService.ClusterIPs) {
		s.web.Call(to)
		streams = append(streams, s.web.Stream(to))
	}
	// A socket that the switch had translated anew would break at the rollback.
	socket, err := s.web.Dial("udp", 0, s.service.ClusterIPs[0])
	lab.Must(s.t, err)
	done := make(chan struct{})
	var talking errgroup.Group
	talking.Go(func() error {
		for {
			select {
			case <-done:
				return socket.Close()
			case <-time.After(time.Millisecond):
			}
			if err := goesOn(socket); err != nil {
				return fmt.Errorf("the socket to %s broke: %w", socket.RemoteAddr(), err)
			}
		}
	})
	return func() {
		s.t.Helper()
		close(done)
		lab.Must(s.t, talking.Wait())
		for _, stream := range streams {
			lab.Must(s.t, stream.Stop())
		}
	}
}

// switchAgent replaces a node's agent with the one in a directory, or with this tree's if that is "".
func (s oldShop) switchAgent(n *lab.Node, programs string) api.Status {
	s.t.Helper()
	n.Programs = programs
	n.RestartAgent(syscall.SIGTERM)
	plugin := filepath.Join(programs, "plait-cni")
	if programs == "" {
		plugin = lab.Program("plait-cni")
	}
	n.Run("cmp %s %s/plait-cni", plugin, lab.BinDir)
	return n.WaitPeers(2)
}

// stored returns what a node holds for its pods, and the agent's view of them.
func stored(t *testing.T, n *lab.Node) string {
	t.Helper()
	pods, err := n.Client.Pods(lab.Context(t))
	lab.Must(t, err)
	text := n.Run("cd %s; grep -r '' . | grep -v last_reserved | sort", lab.LeaseDir)
	text += n.Run("ip link | grep alias")
	for _, pod := range pods {
		text += fmt.Sprintln(pod.Link, pod.Name, pod.Addresses, pod.MTU, pod.Port, pod.Problem)
	}
	return text
}

func TestUpgradeWithoutTheAPIServerKeepsTheReleasesEgressRules(t *testing.T) {
	forEachRelease(t, func(t *testing.T, r release) {
		s := openOldShop(t, r)
		s.API.Stop()
		s.east.Agent.Stop(syscall.SIGTERM)
		s.east.Programs = ""
		s.east.StartAgent()
		lab.Eventually(t, "the switch has this pipeline", func() error {
			return lab.Holds(s.east.Ofctl("dump-flows"), "table=90")
		})
		s.expectPolicies()
		if log := s.east.Agent.Log(); strings.Contains(log, "plait-policy") {
			t.Errorf("the agent has touched the release's table:\n%s", log)
		}
	})
}

func TestUpgradeAndRollbackLoseNoPacketAndNothingStored(t *testing.T) {
	forEachRelease(t, func(t *testing.T, r release) {
		s := openOldShop(t, r)
		before, settings := stored(t, s.east), s.east.Status().Settings
		// With its file broken, an agent has only the settings that the one before it saved.
		configure(s.east, "tunnel: [")
		s.east.WaitWarning("the last good settings stay in force")
		mustKeepAll := func(status api.Status) {
			t.Helper()
			for key, value := range settings {
				if status.Settings[key] != value {
					t.Errorf("the setting %s was %q, and is %q", key, value, status.Settings[key])
				}
			}
			if diff := cmp.Diff(before, stored(t, s.east)); diff != "" {
				t.Errorf("the pods and leases differ:\n%s", diff)
			}
			log := s.east.Agent.Log()
			if status.Counters.Repairs > 0 || strings.Contains(log, "Lost") || strings.Contains(log, "Damaged") {
				t.Errorf("the agent took something for damage:\n%s", log)
			}
		}

		mustGoOn := s.openThroughKubeProxy()
		s.underTraffic(func() {
			mustKeepAll(s.switchAgent(s.east, ""))
			s.switchAgent(s.west, "")
			lab.Eventually(t, "the switch has taken over from the host's policy table", func() error {
				return lab.Expect(!strings.Contains(s.east.Run("nft list tables"), "plait-policy"), "the table is there")
			})
		})
		lab.Must(t, lab.Holds(s.east.Ofctl("dump-flows", "table=36"), s.service.ClusterIPs[0].Addr().String()))
		s.expectPolicies()
		lab.Must(t, errors.Join(s.web.Check(), s.slow.Check(), s.db.Check()))
		lab.Must(t, lab.Holds(s.east.Run("nft list table inet plait"), "forged_source"))

		t.Log("back to the release")
		old := filepath.Dir(r.program("plaitd"))
		s.underTraffic(func() {
			s.switchAgent(s.west, old)
			// A node with egress policies must have its policy table back first, as docs/upgrade.md says.
			s.API.AllowServices(false)
			s.switchAgent(s.east, "")
			s.east.WaitWarning("Services are left to kube-proxy")
			mustKeepAll(s.switchAgent(s.east, old))
		})
		s.expectPolicies()
		mustGoOn()

		t.Log("forward again, where the release's pods leave nothing behind")
		s.API.AllowServices(true)
		s.switchAgent(s.east, "")
		s.east.Vswitchd.Stop(syscall.SIGKILL) // which costs the pod the release's qdiscs
		s.east.StartVswitchd()
		s.east.WaitLog("back into an empty switch")
		mustRunAtLimit(t, s.probe, s.slow, 0, oldLimit)
		mustRunAtLimit(t, s.slow, s.probe, 0, oldLimit)
		lab.Must(t, errors.Join(s.web.Del(), s.slow.Del(), s.probe.Del()))
		lab.Eventually(t, "their links and leases are gone", func() error {
			left := s.east.Run("ip -br link | grep -E '^(bwp|plait[0-9a-f]{10})' || true") + strings.Join(s.east.Leases(), " ")
			return lab.Expect(left == "", "%s", left)
		})
	})
}

// The release's image has an older Open vSwitch, for which the machine's own stands in.
func TestUpgradeOfOVSAndItsRollbackKeepTheDatabase(t *testing.T) {
	forEachRelease(t, func(t *testing.T, r release) {
		cache, err := os.UserCacheDir()
		lab.Must(t, err)
		oldScript := []string{"PATH=/usr/sbin:/usr/bin:/sbin:/bin", filepath.Join(string(r), "deploy", "plait-ovs")}
		newPath := "PATH=" + filepath.Join(cache, "plait", "debian13", "ovs") + ":" + os.Getenv("PATH")

		l := lab.New(t, lab.Spec{Families: lab.DualStack})
		east := l.AddBareNode("east")
		ovs := east.Start("env", oldScript...)
		lab.Eventually(t, "the release's OVS runs", func() error {
			_, err := east.Try("ovs-appctl", "version")
			return err
		})
		east.Connect()
		l.Register(east.Member)
		east.Programs = filepath.Dir(r.program("plaitd"))
		east.StartAgent()
		east.WaitReady()
		web, db := east.Pod("web"), east.Pod("db")
		bridge := east.Vsctl("get Bridge plait0 _uuid")
		mustWork := func() {
			t.Helper()
			east.WaitReady()
			web.MustReach(db.Addresses...)
			lab.Must(t, lab.Holds(east.Vsctl("get Bridge plait0 _uuid"), bridge))
		}

		ovs.Stop(syscall.SIGTERM)
		east.WaitUnready("Open vSwitch")
		ovs = startScript(t, east, newPath)
		east.Programs = ""
		east.RestartAgent(syscall.SIGTERM)
		lab.Must(t, lab.Holds(east.Run("ovs-appctl version"), " 3.5."))
		mustWork()

		ovs.Stop(syscall.SIGTERM)
		east.WaitUnready("Open vSwitch")
		ovs = east.Start("env", oldScript...)
		mustWork()
		ovs.Stop(syscall.SIGTERM)
	})
}

// The policy's rules are in force from the first moment that they can tell where a Service leads, and not before.
func TestUpgradeUnderAClusterPolicyLosesNoPacket(t *testing.T) {
	forEachRelease(t, func(t *testing.T, r release) {
		s := openOldShop(t, r)
		s.API.InstallClusterPolicyCRD()
		s.API.ClusterPolicy("ops", `{tier: Admin, priority: 1, subject: {namespaces: {}},
  egress: [{action: Deny, to: [{namespaces: {matchLabels: {kubernetes.io/metadata.name: ops}}}]}]}`)
		expect(t, "the release ignores it", allowed(s.slow.Host, to(s.probe, 0)))
		mustGoOn := s.openThroughKubeProxy()
		s.underTraffic(func() {
			s.switchAgent(s.east, "")
			s.switchAgent(s.west, "")
		})
		mustGoOn()
		s.expectPolicies()
		expect(t, "the cluster policy is in force", denied(s.slow.Host, to(s.probe, 0)))
	})
}
