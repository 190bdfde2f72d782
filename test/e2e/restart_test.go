package e2e

import (
	"errors"
	"io"
	"net"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// waitSteady waits until the nodes' links and routes have stopped changing. OVS reads its
// routes anew at each such change, and the userspace datapath may drop tunnel packets meanwhile.
func waitSteady(t *testing.T, l *lab.Lab) {
	t.Helper()
	for _, n := range l.Nodes {
		lab.Eventually(t, n.Name+" has no address on probation", func() error {
			tentative := n.Run("ip -6 -o address show tentative up")
			return lab.Expect(tentative == "", "%s", tentative)
		})
	}
}

func mustLoseNothing(t *testing.T, ping *lab.Flood, stream *lab.Stream) {
	t.Helper()
	loss := ping.Stop()
	t.Logf("%+v", loss)
	lab.Must(t, errors.Join(stream.Stop(), lab.Expect(loss.Lost == 0 && loss.Sent > 0, "packets were lost: %+v", loss)))
}

func TestTrafficLosesNothingOverTwentyRestartsOfTheAgent(t *testing.T) {
	l, web, db := pair(t, lab.Spec{})
	east := l.Nodes[0]
	before := map[openflow.Flow]openflow.Entry{}
	lab.Eventually(t, "the flows have an age", func() error {
		for _, e := range east.Entries() {
			if before[e.Flow] = e; e.Seconds < 2 {
				return errors.New("not yet")
			}
		}
		return nil
	})
	waitSteady(t, l)
	ping, stream := web.Flood(db.Addresses[0]), web.Stream(lab.Echo(db.Addresses[0]))
	for i := range 20 {
		if c := east.RestartAgent([]syscall.Signal{syscall.SIGTERM, syscall.SIGKILL}[i%2]).Counters; c != (api.Counters{}) {
			t.Errorf("restart %d sent %+v", i, c)
		}
	}
	mustLoseNothing(t, ping, stream)
	for _, e := range east.Entries() {
		if old, ok := before[e.Flow]; !ok || e.Seconds <= old.Seconds || e.Packets < old.Packets {
			t.Errorf("%s had %d packets after %d s, and has %d after %d s",
				e.Flow, old.Packets, old.Seconds, e.Packets, e.Seconds)
		}
	}
}

func TestTrafficLosesNothingWhenAnotherPipelineIsReplaced(t *testing.T) {
	s := openShop(t)
	east, web, outside := s.east, s.web.Host, lab.Echo(s.Underlay.Addresses[0])
	east.RestartAgent(syscall.SIGTERM, withoutCopies)
	const db = `{podSelector: {matchLabels: {app: db}}}`
	s.API.Policy("shop/web", `{podSelector: {matchLabels: {app: web}}, ingress: [{from: [`+db+`]}], egress: [{to: [`+db+`]}]}`)
	verdicts := []call{
		allowed(web, to(s.db, 0)), allowed(s.db.Host, to(s.web, 1)), allowed(s.probe.Host, to(s.twin, 0)),
		denied(s.probe.Host, to(s.web, 0)), denied(s.twin.Host, to(s.web, 1)), denied(web, to(s.twin, 0)), denied(web, outside),
	}
	expect(t, "the policy is in force", verdicts...)
	want := east.Flows()
	east.Agent.Stop(syscall.SIGTERM)
	// The agent before had its Track table at another number.
	moved := strings.NewReplacer("table=30", "table=28", "goto_table:30", "goto_table:28").Replace(strings.Join(want, "\n"))
	_, err := east.Feed(moved, "ovs-ofctl", "-O", "OpenFlow13", "--bundle", "replace-flows", api.Bridge, "-")
	lab.Must(t, err)
	lab.Must(t, lab.Holds(east.Ofctl("dump-flows"), "table=28"))
	expect(t, "the other pipeline gives the same verdicts", verdicts...)
	waitSteady(t, s.Lab)

	defer intrude(t, s.probe.Host, to(s.web, 0))()
	defer intrude(t, web, to(s.twin, 0), outside)()
	outPing, outStream := web.Flood(s.db.Addresses[0]), web.Stream(to(s.db, 0))
	inPing, inStream := s.db.Flood(s.web.Addresses[1]), s.db.Stream(to(s.web, 1))
	east.StartAgent(withoutCopies)
	east.WaitReady()
	lab.Eventually(t, "the new agent has read the policy", func() error {
		policies, err := east.Client.Policies(lab.Context(t))
		return errors.Join(err, lab.Expect(len(policies) == 1, "it has %v", policies))
	})
	east.Settle()
	expect(t, "the new pipeline gives the same verdicts", verdicts...)
	if c := east.Status().Counters; c.Bundles != 1 || !slices.Equal(want, east.Flows()) {
		t.Errorf("the new agent sent %+v, and the flows differ by:\n%s", c, cmp.Diff(want, east.Flows()))
	}
	mustLoseNothing(t, outPing, outStream)
	mustLoseNothing(t, inPing, inStream)
}

func TestTrafficGoesOnWhenTheAgentRestartsWithoutTheAPIServer(t *testing.T) {
	l, web, db := pair(t, lab.Spec{Kubernetes: true})
	east := l.Nodes[0]
	l.Register(lab.Phantoms(0, 20)...)
	for _, n := range l.Nodes {
		lab.Eventually(t, n.Name+" has a route to each peer", func() error {
			routes := n.Run("ip route show proto 112")
			return lab.Expect(strings.Count(routes, "/26") == 20, "%s", routes)
		})
	}
	east.WaitPeers(21)
	want, leaving := traces(east), east.Pod("leaving")
	waitSteady(t, l)
	ping, stream := web.Flood(db.Addresses[0]), web.Stream(lab.Echo(db.Addresses[0]))
	l.API.Stop()
	east.Agent.Stop(syscall.SIGKILL)
	east.StartAgent()
	east.WaitUnready("cannot read Nodes from the API server")
	s := east.WaitStatus("has read the switch", func(s api.Status) error { return lab.Expect(s.Peers == 21, "not yet") })
	if s.Counters != (api.Counters{}) {
		t.Errorf("the agent sent %+v", s.Counters)
	}
	mustLoseNothing(t, ping, stream)
	lab.Must(t, leaving.Del())
	waitTraces(t, east, want)

	east.Vswitchd.Stop(syscall.SIGKILL)
	east.StartVswitchd()
	east.WaitLog("back into an empty switch")
	waitTraces(t, east, want)
	web.MustReach(db.Addresses...)

	l.API.Start()
	l.Unregister(lab.Phantom(0).Name)
	east.WaitPeers(20)
}

func TestTrafficResumesWhenOVSIsKilledOrHangs(t *testing.T) {
	l, web, db := pair(t, lab.Spec{})
	east := l.Nodes[0]
	want, stream := mustState(t, east), web.Stream(lab.Echo(db.Addresses[0]))
	for _, c := range []struct {
		daemon       string
		fail, revive func()
	}{
		{"ovs-vswitchd", func() { east.Vswitchd.Stop(syscall.SIGKILL) }, east.StartVswitchd},
		{"ovsdb-server", func() { east.Database.Stop(syscall.SIGKILL) }, east.StartDatabase},
		{"ovs-vswitchd", func() { east.Vswitchd.Signal(syscall.SIGSTOP) }, func() { east.Vswitchd.Signal(syscall.SIGCONT) }},
		{"ovsdb-server", func() { east.Database.Signal(syscall.SIGSTOP) }, func() { east.Database.Signal(syscall.SIGCONT) }},
	} {
		ping := web.Flood(db.Addresses[0])
		c.fail()
		east.WaitUnready(c.daemon)
		c.revive()
		east.WaitReady()
		waitState(t, east, "the same flows are back", want)
		t.Logf("%s: %+v", c.daemon, ping.Stop())
	}
	lab.Must(t, stream.Stop())
}

func TestTrafficResumesWhenOVSComesBackWithAnEmptyDatabase(t *testing.T) {
	l, web, db := pair(t, lab.Spec{})
	east := l.Nodes[0]
	pods := []*lab.Pod{web, east.Pod("cache"), east.Pod("queue")}
	want := mustState(t, east)
	east.Vswitchd.Stop(syscall.SIGKILL)
	east.Database.Stop(syscall.SIGKILL)
	east.Run("rm %s", lab.DatabaseFile)
	east.StartDatabase()
	east.StartVswitchd()
	east.Connect()
	waitState(t, east, "all pods are attached again", want)
	for _, pod := range pods {
		db.MustReach(pod.Addresses...)
	}
}

func TestTrafficResumesWhenTheAgentDiedWithFlowRestoreWaitSet(t *testing.T) {
	l, web, db := pair(t, lab.Spec{})
	east := l.Nodes[0]
	want := east.Flows()
	east.Agent.Stop(syscall.SIGKILL)
	east.Vsctl("set Open_vSwitch . other_config:flow-restore-wait=true")
	east.Vswitchd.Stop(syscall.SIGKILL)
	east.StartVswitchd()
	east.StartAgent()
	east.WaitReady()
	if config := east.Vsctl("get Open_vSwitch . other_config"); config != "{}" || !slices.Equal(want, east.Flows()) {
		t.Errorf("the agent is ready with other_config %s, and the flows differ by:\n%s", config, cmp.Diff(want, east.Flows()))
	}
	web.MustReach(db.Addresses...)
}

// startScript runs OVS as its DaemonSet does.
func startScript(t *testing.T, n *lab.Node, env ...string) *lab.Process {
	t.Helper()
	script, err := filepath.Abs("../../deploy/plait-ovs")
	lab.Must(t, err)
	p := n.Start("env", append(env, script)...)
	lab.Eventually(t, "the probe passes", func() error {
		_, err := n.Try(script, "check")
		return errors.Join(p.Running(), err)
	})
	return p
}

func TestTrafficGoesOnThroughAPlannedRestartOfOVS(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{})
	east, west := l.AddBareNode("east"), l.AddNode("west")
	script := startScript(t, east)
	east.Connect()
	l.Register(east.Member, west.Member)
	east.StartAgent()
	west.StartAgent()
	east.WaitReady()
	west.WaitReady()
	web, cache, db := east.Pod("web"), east.Pod("cache"), west.Pod("db")
	web.MustReach(db.Addresses...)
	near, nearStream := web.Flood(cache.Addresses[0]), web.Stream(lab.Echo(cache.Addresses[0]))
	far, farStream := web.Flood(db.Addresses[0]), web.Stream(lab.Echo(db.Addresses[0]))
	lab.Must(t, errors.Join(web.Ping(cache.Addresses[0], 100), web.Ping(db.Addresses[0], 100)))

	script.Stop(syscall.SIGTERM)
	east.WaitUnready("Open vSwitch")
	if lab.KernelDatapath() {
		lab.Must(t, web.Ping(db.Addresses[0], 100))
	}
	east.Agent.Signal(syscall.SIGSTOP) // so that the new switch stays without flows
	script = startScript(t, east, "RESTORE_SECONDS=600")
	lab.Eventually(t, "the new switch has the bridge", func() error {
		_, err := east.Try("ovs-ofctl", "-O", "OpenFlow13", "dump-aggregate", "plait0")
		return err
	})
	if lab.KernelDatapath() { // otherwise the process is the datapath
		mustLoseNothing(t, near, nearStream)
		near, nearStream = web.Flood(cache.Addresses[0]), web.Stream(lab.Echo(cache.Addresses[0]))
	}
	east.Agent.Signal(syscall.SIGCONT)
	east.WaitReady()
	if lab.KernelDatapath() {
		east.WaitLog("cleared flow-restore-wait")
	}
	// ovs-vswitchd makes two gaps, whatever it is told. It makes the tunnel's device anew when it starts,
	// and when the flag is cleared it empties the kernel's cache before it can fill that again.
	t.Logf("within the node: %+v; across nodes: %+v", near.Stop(), far.Stop())
	lab.Must(t, errors.Join(nearStream.Stop(), farStream.Stop()))

	t.Log("the script starts a daemon again that dies, and clears the flag by itself without an agent")
	east.Agent.Stop(syscall.SIGKILL)
	script.Stop(syscall.SIGTERM)
	script = startScript(t, east, "RESTORE_SECONDS=1")
	east.Run("kill -9 $(cat /run/openvswitch/ovs-vswitchd.pid)")
	lab.Eventually(t, "the switch is back, and waits for nothing", func() error {
		config, err := east.Try("sh", "-c", "ovs-appctl version >/dev/null && ovs-vsctl get Open_vSwitch . other_config")
		return errors.Join(err, lab.Holds(config, "{}"), lab.Holds(script.Log(), "ended with status 137"))
	})
	script.Stop(syscall.SIGTERM)
}

func TestOVSScriptRefusesToStartBesideTheHostsOVS(t *testing.T) {
	_, east := single(t, lab.Spec{})
	script, err := filepath.Abs("../../deploy/plait-ovs")
	lab.Must(t, err)
	_, err = east.Try(script)
	mustFail(t, err, "another Open vSwitch runs on this node", "ovs.enabled=false")
	east.Pod("web")
}

// behindProxy restarts the agent with a proxy on its way to the bridge. pass sees
// each message from the switch, may change it, and returns false to hang up instead.
func behindProxy(t *testing.T, n *lab.Node, pass func(message []byte) bool) {
	t.Helper()
	n.Run("mkdir /run/proxy; ln -s /run/openvswitch/db.sock /run/proxy")
	listener, err := net.Listen("unix", n.Outside("/run/proxy/plait0.mgmt"))
	lab.Must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for agent, err := listener.Accept(); err == nil; agent, err = listener.Accept() {
			if bridge, err := net.Dial("unix", n.Outside("/run/openvswitch/plait0.mgmt")); err == nil {
				go func() { _, _ = io.Copy(bridge, agent) }()
				for m := make([]byte, 1<<16); ; {
					if _, err := io.ReadFull(bridge, m[:8]); err != nil {
						break
					}
					if _, err := io.ReadFull(bridge, m[8:be.Uint16(m[2:])]); err != nil || !pass(m) {
						break
					}
					_, _ = agent.Write(m[:be.Uint16(m[2:])])
				}
				_ = bridge.Close()
			}
			_ = agent.Close()
		}
	}()
	// The proxy serves one connection at a time, and copies would need a second.
	n.RestartAgent(syscall.SIGTERM, "--ovs-run-dir", "/run/proxy", withoutCopies)
}

func TestCommitWhoseReplyIsLostLeavesNoOrphanFlow(t *testing.T) {
	l, east := single(t, lab.Spec{Flags: []string{withoutCopies}})
	before := east.Flows()
	var armed atomic.Bool
	committed, left := make(chan struct{}), make(chan struct{})
	behindProxy(t, east, func(m []byte) bool {
		const vendor, bundleControl, commitReply = 4, 2300, 5
		if m[1] != vendor || be.Uint32(m[12:]) != bundleControl || be.Uint16(m[20:]) != commitReply || !armed.Swap(false) {
			return true
		}
		close(committed)
		select {
		case <-left:
		case <-t.Context().Done():
		}
		return false
	})
	armed.Store(true)
	l.Register(lab.Phantom(0))
	lab.Receive(t, "the switch commits the join", committed)
	waitRoutes(t, east, lab.Phantom(0))
	l.Unregister(lab.Phantom(0).Name)
	close(left)
	waitRoutes(t, east)
	east.WaitPeers(0)
	if diff := cmp.Diff(before, east.Flows()); diff != "" {
		t.Errorf("the flows differ:\n%s", diff)
	}
}

func TestSwitchWithoutAFlowMonitorIsPolled(t *testing.T) {
	_, east := single(t, lab.Spec{})
	behindProxy(t, east, func(m []byte) bool {
		const multipartReply, vendor = 19, 0xffff
		if m[1] == multipartReply && be.Uint16(m[8:]) == vendor {
			if copy(m[8:], []byte{0, 1, 0, 4}); be.Uint32(m[4:]) == 0 {
				m[1] = 3 // an update becomes an echo reply that nobody waits for
			} else {
				m[1] = 1 // and the answer to the request the refusal that OVS 2.17 gives
			}
		}
		return true
	})
	east.Ofctl("del-flows")
	east.WaitLog("back into an empty switch")
}

func TestThrottledAgentBacksOffAndCatchesUp(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	east := l.AddNode("east")
	gate := east.Gate()
	l.Register(east.Member, lab.Phantom(0))
	east.StartAgent()
	east.WaitPeers(1)
	requests := gate.Throttle()
	l.Register(lab.Phantom(1))
	var gaps []float64
	for last := lab.Receive(t, "the agent asks for Nodes", requests); len(gaps) < 3; {
		next := lab.Receive(t, "the agent asks again", requests)
		gaps, last = append(gaps, next.Sub(last).Seconds()), next
	}
	if gaps[2] < 1 { // each wait is at least twice the shortest possible one before
		t.Errorf("the seconds between the agent's requests are %.2f", gaps)
	}
	east.WaitWarning("cannot read Nodes", "too many requests")
	east.WaitPeers(1)
	gate.Mend()
	east.WaitPeers(2)
}
