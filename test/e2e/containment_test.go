package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

func TestFailedTunnelPortHoldsUpNoOtherFlow(t *testing.T) {
	n := openTenants(t)
	lab.Must(t, n.east.Client.Pause(t.Context(), lab.Patience()))
	n.east.Vsctl("set interface plait-tunnel type=unknown")
	n.east.WaitUnready("cannot add port plait-tunnel")
	// This isolates no further pod. That would change the bridge's rows, and so mend the port.
	n.API.Policy("good/p", `{podSelector: {}}`)
	expect(t, "a new denial is in force", denied(n.client.Host, to(n.good, 0)), allowed(n.client.Host, to(n.bad, 0)))
	n.east.WaitUnready("cannot add port plait-tunnel")
	lab.Must(t, n.east.Client.Pause(t.Context(), 0))
	n.east.WaitReady()
}

func TestFailedPodPortIsNamedAndHarmsNoOtherPod(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true})
	web, db := east.Pod("web"), east.Pod("db")
	lab.Must(t, east.Client.Pause(t.Context(), lab.Patience()))
	east.Vsctl("set interface %s type=unknown", db.Link())
	const problem = "pod default/db [10.244.1.3] has no network"
	east.WaitWarning(problem)
	l.API.WaitEvent("east", "PortFailed", problem)
	lab.Must(t, lab.Holds(first(east.Plaitctl("doctor")), problem))
	web.MustReach(l.Underlay.Addresses[0])
	lab.Must(t, east.Client.Pause(t.Context(), 0))
	waitNoWarning(east)
	web.MustReach(db.Addresses...)
}

func TestEtcdThatComesBackEmptyChangesNothing(t *testing.T) {
	n := openTenants(t)
	// The new etcd must not soon reach the revision of the old one.
	for i := range 100 {
		n.API.Namespace(fmt.Sprint("filler-", i), nil)
	}
	n.Register(lab.Phantom(0))
	n.east.WaitPeers(1)
	waitRoutes(t, n.east, lab.Phantom(0))
	flows := n.east.Flows()
	unchanged := func() {
		t.Helper()
		if diff := cmp.Diff(flows, n.east.Flows()); diff != "" {
			t.Errorf("the flows have changed:\n%s", diff)
		}
		waitRoutes(t, n.east, lab.Phantom(0))
	}
	const noPeers, noPolicies = `no node is named "east"`, `the cluster has no Node "east"`
	n.API.Wipe()
	n.east.WaitWarning(noPeers, noPolicies)
	unchanged()

	n.east.Agent.Stop(syscall.SIGKILL)
	n.east.StartAgent()
	n.east.WaitUnready(noPeers, noPolicies)
	unchanged()

	n.Register(n.east.Member)
	n.east.WaitPeers(0)
	expect(t, "with its Node back, the agent follows the cluster", allowed(n.bad.Host, to(n.good, 0)))
}

func TestEmptiedPolicyTableIsNotTakenOverWithoutTheAPIServer(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true, ServicesForbidden: true})
	web, outside := east.Schedule("default/web", nil), lab.Echo(l.Underlay.Addresses[0])
	l.API.Policy("default/p", `{podSelector: {}, policyTypes: [Egress]}`)
	expect(t, "the policy is in force", denied(web.Host, outside))
	lab.Eventually(t, "the bridge names the pod", func() error {
		return lab.Holds(east.Vsctl("get bridge plait0 external_ids"), "plait-isolated-egress")
	})
	l.API.Stop()
	for _, flush := range []string{"map inet plait-policy isolated-ip", "table inet plait-policy"} {
		east.Agent.Stop(syscall.SIGKILL)
		east.Run("nft flush %s", flush)
		web.MustReach(outside.Addr())
		east.StartAgent()
		expect(t, "the pod is closed again after a flush of the "+flush, denied(web.Host, outside))
	}
}

func TestCommitThatTakesLongFinishesOnItsConnection(t *testing.T) {
	l, east := single(t, lab.Spec{Flags: []string{withoutCopies}})
	var armed atomic.Bool
	var connections atomic.Int32
	release := make(chan struct{})
	behindProxy(t, east, func(m []byte) bool {
		const hello, barrierReply = 0, 21
		if m[1] == hello {
			connections.Add(1)
		}
		if m[1] == barrierReply && armed.Swap(false) {
			select {
			case <-release:
			case <-t.Context().Done():
			}
		}
		return true
	})
	armed.Store(true)
	l.Register(lab.Phantom(0))
	east.WaitUnready("has not finished a commit")
	east.WaitLog("ovs-vswitchd has been silent")
	close(release)
	if s := east.WaitPeers(1); connections.Load() != 1 || s.Counters.Bundles != 1 {
		t.Errorf("it took %d connections, and %+v", connections.Load(), s.Counters)
	}
}

func TestStatusListsEveryReason(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Flags: []string{"--config", settingsFile}})
	east := l.AddNode("east")
	l.Register(east.Member)
	east.Database.Stop(syscall.SIGKILL)
	configure(east, "tunel: gre")
	east.StartAgent()
	east.WaitUnready("ovsdb-server", `unknown key "tunel"`)
	ctl(t, east.Host, "status", 0, "ovsdb-server", `unknown key "tunel"`)
}

func TestUnconfirmedTunnelWaitsThoughNothingCouldBeSaved(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Flags: []string{"--config", settingsFile}})
	east := l.AddNode("east")
	l.Register(east.Member)
	makeReadOnly(east, "/var/lib/plait")
	configure(east, "")
	east.StartAgent()
	east.WaitWarning("save the settings", "read-only")
	east.WaitReady()
	east.Pod("web")
	configure(east, "tunnel: gre")
	if s := east.RestartAgent(syscall.SIGTERM); s.Tunnel != "vxlan" || len(s.Pending) != 1 || s.Counters.Transactions > 0 {
		t.Errorf("the tunnel is %s, %q is pending, and the agent sent %+v", s.Tunnel, s.Pending, s.Counters)
	}
}

func TestDropCountersNeverFall(t *testing.T) {
	n := openTenants(t)
	n.API.Policy("bad/closed", `{podSelector: {}, policyTypes: [Egress]}`)
	expect(t, "the host drops too", denied(n.bad.Host, lab.Echo(n.Underlay.Addresses[0])))
	series := regexp.MustCompile(`(?m)^plait_dropped_packets_total\{reason="(\w+)"\} (\d+)$`)
	last := map[string]int{}
	scrape := func() error {
		now := map[string]int{}
		for _, match := range series.FindAllStringSubmatch(metrics(n.east), -1) {
			now[match[1]], _ = strconv.Atoi(match[2])
		}
		for reason, before := range last {
			if count, served := now[reason]; !served || count < before {
				t.Errorf("%s went from %d to %d", reason, before, count)
			}
		}
		last = now
		return lab.Expect(now["ingress_policy"] > 0 && now["egress_policy"] > 0, "the counts are %v", now)
	}
	lab.Eventually(t, "both policies have dropped packets", scrape)
	lab.Must(t, errors.Join(n.good.Del(), n.bad.Del()))
	lab.Eventually(t, "the host's table is gone", func() error {
		return lab.Expect(!strings.Contains(n.east.Run("nft list tables"), "policy"), "it is there")
	})
	lab.Must(t, scrape())
	n.east.Vswitchd.Stop(syscall.SIGKILL)
	lab.Must(t, scrape())
	n.east.StartVswitchd()
	n.east.WaitReady()
	lab.Must(t, scrape())
}

func TestTrafficThroughRoutineWorkRaisesNoWarning(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true, Flags: []string{"--config", settingsFile}})
	east := l.AddNode("east")
	l.Register(east.Member, lab.Phantom(0))
	configure(east, "mtu: 1300")
	east.StartAgent()
	east.WaitReady()
	web, db := east.Pod("web"), east.Sandbox("db")
	db.Limit(10e6, 10e6)
	db.Serve()
	lab.Must(t, db.Add())

	east.Agent.Stop(syscall.SIGTERM)
	configure(east, "{tunnel: geneve, confirm: [tunnel=geneve]}")
	east.StartAgent()
	east.WaitStatus("has the new tunnel alone", func(s api.Status) error {
		changed := s.Ready && s.Tunnel == "geneve" && len(s.Tunnels) == 1 && s.MTU > 1300
		return lab.Expect(changed, "it has %s, with the MTU %d", s.Tunnels, s.MTU)
	})
	// As many of the same repair would be a fight.
	for i := range 6 {
		restartSwitch(east)
		lab.Eventually(t, "the flows are back", func() error {
			return lab.Expect(strings.Count(east.Agent.Log(), "back into an empty switch") > i, "not yet")
		})
		east.WaitReady()
	}
	web.MustReach(db.Addresses...)
	s := waitNoWarning(east)
	warnings := regexp.MustCompile(`(?m)^\S+\twarn\t.*$`).FindAllString(east.Agent.Log(), -1)
	if len(warnings)+s.Counters.Repairs > 0 {
		t.Errorf("the agent counts %d repairs, and warned:\n%s", s.Counters.Repairs, strings.Join(warnings, "\n"))
	}
}

// buildWithoutPolicy builds the programs with that feature taken out of the list.
func buildWithoutPolicy(t *testing.T, dir string) {
	t.Helper()
	list, err := filepath.Abs("../../pkg/agent/features.go")
	lab.Must(t, err)
	text, err := os.ReadFile(list)
	lab.Must(t, err)
	edited, overlay := filepath.Join(dir, "features.go"), filepath.Join(dir, "overlay.json")
	replacement, _ := json.Marshal(map[string]map[string]string{"Replace": {list: edited}})
	lab.Must(t, os.WriteFile(edited, regexp.MustCompile(`(?m)^.*netpol.*\n`).ReplaceAll(text, nil), 0o600))
	lab.Must(t, os.WriteFile(overlay, replacement, 0o600))
	lab.Must(t, lab.BuildPrograms(dir, lab.Checked, "-overlay", overlay))
}

func TestNetworkWorksWithoutThePolicyFeature(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	buildWithoutPolicy(t, l.Dir())
	east, west := l.AddNode("east"), l.AddNode("west")
	l.Register(east.Member, west.Member)
	l.API.Policy("default/deny", `{podSelector: {}, policyTypes: [Ingress, Egress]}`)
	for _, n := range l.Nodes {
		n.Programs = l.Dir()
		n.StartAgent()
		n.WaitPeers(1)
	}
	web, db := east.Schedule("default/web", nil), west.Schedule("default/db", nil)
	expect(t, "all passes", allowed(web.Host, to(db, 0)), allowed(db.Host, lab.Echo(l.Underlay.Addresses[0])))
	ctl(t, east.Host, fmt.Sprint("trace --via ", l.Via(), " web ", db.Addresses[0]), 0, "delivered")
	lab.Must(t, web.Del())
	east.WaitStatus("has no pod", func(s api.Status) error { return lab.Expect(s.Pods == 0 && s.Ready, "%+v", s) })
}
