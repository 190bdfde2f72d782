package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// small starts a node with room for 13 pods.
func small(t *testing.T) (*lab.Lab, *lab.Node) {
	t.Helper()
	t.Parallel()
	l := lab.New(t, lab.Spec{})
	n := l.AddNode("east")
	n.Member.Subnets = []netip.Prefix{netip.MustParsePrefix("10.244.1.0/28")}
	l.Register(n.Member)
	n.StartAgent()
	n.WaitReady()
	return l, n
}

func sandboxes(n *lab.Node, count int) (pods []*lab.Pod) {
	for i := range count {
		pods = append(pods, n.Sandbox(fmt.Sprint("pod-", i)))
	}
	return pods
}

// together calls f for all pods at once.
func together(pods []*lab.Pod, f func(*lab.Pod) error) error {
	var calls sync.WaitGroup
	failures := make([]error, len(pods))
	for i, pod := range pods {
		calls.Go(func() { failures[i] = f(pod) })
	}
	calls.Wait()
	return errors.Join(failures...)
}

func mustBeDistinct(t *testing.T, pods []*lab.Pod) {
	t.Helper()
	holders := map[netip.Addr]*lab.Pod{}
	for _, pod := range pods {
		if other := holders[pod.Addresses[0]]; other != nil {
			t.Fatalf("%s and %s have one address", other, pod)
		}
		holders[pod.Addresses[0]] = pod
	}
}

// The agent never asks for a Pod's status, so one that lags cannot mislead it.
func TestNoAddressIsGivenTwiceAcrossRestarts(t *testing.T) {
	_, east := small(t)
	pods := sandboxes(east, 13)
	for i, part := range slices.Collect(slices.Chunk(pods, 5)) {
		lab.Must(t, together(part, (*lab.Pod).Add))
		east.RestartAgent([]syscall.Signal{syscall.SIGKILL, syscall.SIGTERM}[i%2])
	}
	mustBeDistinct(t, pods)
	mustHaveCode(t, east.Sandbox("extra").Add(), 100, "10.244.1.0/28 is full", "all 13")
	lease, err := east.ReadFile(lab.LeaseDir + "/" + pods[0].Addresses[0].String())
	lab.Must(t, errors.Join(err, lab.Expect(lease == pods[0].ContainerID+"\r\neth0", "the lease holds %q", lease)))
}

func TestWholeRangeIsFreeAgainAfterPodsVanishWithoutDel(t *testing.T) {
	_, east := small(t)
	empty := traces(east)
	for round := range 11 {
		pods := sandboxes(east, 13)
		lab.Must(t, together(pods, (*lab.Pod).Add))
		restart := round < 10
		if restart {
			east.Agent.Stop(syscall.SIGKILL)
		}
		for _, pod := range pods {
			pod.Vanish()
		}
		if restart {
			east.StartAgent()
		}
		east.WaitStatus("has the whole range", func(s api.Status) error {
			return lab.Expect(s.Ready && s.FreeAddresses == 13, "%d are free", s.FreeAddresses)
		})
	}
	waitTraces(t, east, empty)
}

func TestFreedAddressIsNotReusedAtOnce(t *testing.T) {
	_, east := small(t)
	first := east.Pod("first")
	lab.Must(t, first.Del())
	east.RestartAgent(syscall.SIGKILL)
	pods := sandboxes(east, 12)
	lab.Must(t, together(pods, (*lab.Pod).Add))
	mustBeDistinct(t, append(pods, first))
}

func TestTrafficOfAnAddressesLastHolderDoesNotReachTheNext(t *testing.T) {
	l, east := small(t)
	lab.Must(t, together(sandboxes(east, 11), (*lab.Pod).Add))
	neighbour, old := east.Pod("neighbour"), east.Pod("old")
	wire := l.Underlay.Tap("br0")
	old.MustReach(l.Underlay.Addresses[0])
	neighbour.MustReach(old.Addresses...)
	// The port that masquerade gave the old pod's datagram, which the far end may still send to.
	var hole netip.AddrPort
	for _, frame := range wire.Frames() {
		if len(frame) > 42 && frame[23] == protocolUDP && be.Uint16(frame[36:]) == lab.EchoPort {
			hole = netip.AddrPortFrom(east.Addresses[0], be.Uint16(frame[34:]))
		}
	}
	tracked := func(p *lab.Pod) int {
		entries := east.Run("conntrack -L 2>/dev/null; ovs-appctl dpctl/dump-conntrack | tr , ' '")
		return strings.Count(entries, "="+p.Addresses[0].String()+" ")
	}
	neighbour.MustReach(l.Underlay.Addresses[0])
	if !hole.IsValid() || tracked(old) == 0 {
		t.Fatal("the old pod left no connection to forget")
	}
	lab.Must(t, old.Del())
	next := east.Pod("next")
	if next.Addresses[0] != old.Addresses[0] {
		t.Fatalf("%s did not get the only free address, that of %s", next, old)
	}
	if n := tracked(next); n > 0 || tracked(neighbour) == 0 {
		t.Errorf("%d entries name the address, and %d that of the neighbour, which should keep its own", n, tracked(neighbour))
	}
	in := next.Tap("eth0")
	routerMAC := [6]byte{2, 0, 0, 0, 0, 1}
	wire.Send(udpFrame(east.MAC(east.Uplink), routerMAC, lab.Echo(l.Underlay.Addresses[0]), hole, "for the old pod"))
	next.MustReach(l.Underlay.Addresses[0])
	if strings.Contains(string(slices.Concat(in.Frames()...)), "for the old pod") {
		t.Error("the new pod got a packet of the old one's connection")
	}
}

func TestConcurrentAddsShareTransactionsAndBundles(t *testing.T) {
	_, east := single(t, lab.Spec{})
	pods, before := sandboxes(east, 40), east.Status().Counters
	// A switch that is busy with one pod is what makes the others wait together.
	east.Vswitchd.Signal(syscall.SIGSTOP)
	added := make(chan error)
	go func() { added <- together(pods, (*lab.Pod).Add) }()
	east.WaitStatus("has all pods", func(s api.Status) error { return lab.Expect(s.Pods == len(pods), "it has %d", s.Pods) })
	east.Vswitchd.Signal(syscall.SIGCONT)
	lab.Must(t, <-added)
	after := east.Status().Counters
	transactions, bundles := after.Transactions-before.Transactions, after.Bundles-before.Bundles
	if transactions > len(pods)/2 || bundles > len(pods)/2 {
		t.Errorf("%d pods took %d transactions and %d bundles", len(pods), transactions, bundles)
	}
}

func TestPodsAddedWhileTheAgentIsKilledGetDistinctAddressesAndLeaveNothing(t *testing.T) {
	_, east := single(t, lab.Spec{})
	empty, pods, random := traces(east), sandboxes(east, 110), lab.Random(t)
	var finished atomic.Int32
	added := make(chan error)
	go func() {
		added <- together(pods, func(pod *lab.Pod) (err error) {
			defer finished.Add(1)
			for range 20 { // as a kubelet does when told to try again
				failure := new(types.Error)
				if err = pod.Add(); !errors.As(err, &failure) || failure.Code != types.ErrTryAgainLater {
					break
				}
				if err := pod.Del(); err != nil {
					return err
				}
			}
			return err
		})
	}()
	kills := 0
	for ; kills < 12 && int(finished.Load()) < len(pods); kills++ {
		// Each agent dies a random way into its work.
		target := min(east.Status().Pods+1+random.IntN(12), len(pods))
		east.WaitStatus("is at work", func(s api.Status) error { return lab.Expect(s.Pods >= target, "it has %d pods", s.Pods) })
		time.Sleep(time.Duration(random.IntN(5000)) * time.Microsecond)
		east.Agent.Stop(syscall.SIGKILL)
		east.StartAgent()
	}
	lab.Must(t, <-added)
	t.Logf("the agent was killed %d times", kills)
	mustBeDistinct(t, pods)
	east.WaitReady()
	for _, pod := range pods {
		pod.WaitPing(east.Gateways()[0])
	}
	lab.Eventually(t, "each pod has one lease", func() error {
		return lab.Expect(len(east.Leases()) == len(pods), "there are %d", len(east.Leases()))
	})
	lab.Must(t, together(pods, (*lab.Pod).Del))
	waitTraces(t, east, empty)
}

func TestDamagedLeaseCostsNoRunningPodItsAddress(t *testing.T) {
	_, east := small(t)
	pods := []*lab.Pod{east.Pod("emptied"), east.Pod("garbled"), east.Pod("removed"), east.Pod("no-alias")}
	east.Agent.Stop(syscall.SIGKILL)
	east.Run(`cd %s; : >%s; printf '\0\377 x y z' >%s; rm %s; ip link set %s alias ""; : >10.244.1.14`,
		lab.LeaseDir, pods[0].Addresses[0], pods[1].Addresses[0], pods[2].Addresses[0], pods[3].Link())
	east.StartAgent()
	east.WaitLog(lab.LeaseDir+"/10.244.1.2 was damaged or missing",
		"default/garbled", "default/removed", "10.244.1.14 is damaged")
	east.RestartAgent(syscall.SIGKILL)
	rest := sandboxes(east, 9)
	lab.Must(t, together(rest, (*lab.Pod).Add))
	mustBeDistinct(t, slices.Concat(pods, rest))
	for _, pod := range pods {
		east.MustReach(pod.Addresses...)
	}
	lab.Must(t, together(slices.Concat(pods, rest), (*lab.Pod).Del))
	if leases := east.Leases(); len(leases) > 0 {
		t.Errorf("the leases %v are left", leases)
	}
}

func TestFullDiskFailsAddClearlyAndSparesRunningPods(t *testing.T) {
	_, east := single(t, lab.Spec{})
	east.Run("mkdir -p %s; mount -t tmpfs -o size=64k tmpfs %[1]s", lab.LeaseDir)
	running := east.Pod("running")
	east.Run("cat /dev/zero >%s/filler 2>/dev/null || true", lab.LeaseDir)
	before := traces(east)
	mustHaveCode(t, east.Sandbox("web").Add(), 5, lab.LeaseDir, "no space left on device")
	waitTraces(t, east, before)
	east.RestartAgent(syscall.SIGKILL)
	east.MustReach(running.Addresses...)
	east.Run("rm %s/filler", lab.LeaseDir)
	mustBeDistinct(t, []*lab.Pod{running, east.Pod("web")})
}
