package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// The limits differ, so that a test sees if they are swapped. All are in bits.
const (
	ingressLimit = 3_000_000
	egressLimit  = 2_000_000
	limitBurst   = 1_100_000
)

// withinLimit fails if more arrived than a limit allows in that time, with so many full bursts.
func withinLimit(rate lab.Rate, limit int64, bursts int) error {
	allowed := float64(limit)*rate.Time.Seconds() + float64(bursts*limitBurst)
	return lab.Expect(float64(rate.Bits) <= allowed, "%d bits arrived in %s, of %.0f allowed", rate.Bits, rate.Time, allowed)
}

// mustRunAtLimit sends two seconds' worth and a burst over TCP.
func mustRunAtLimit(t *testing.T, from, to *lab.Pod, family int, limit int64) {
	t.Helper()
	rate := from.Transfer(to.Host, to.Addresses[family], 2*limit+limitBurst)
	t.Logf("TCP from %s to %s under a limit of %d: %.0f bit/s", from.Name, to.Addresses[family], limit, rate.PerSecond())
	lab.Must(t, withinLimit(rate, limit, 1))
	lab.Must(t, lab.Expect(rate.PerSecond() > 0.6*float64(limit), "that is far below the limit"))
}

func limitedPod(t *testing.T, n *lab.Node, name string) *lab.Pod {
	t.Helper()
	pod := n.Sandbox(name)
	pod.Limit(ingressLimit, egressLimit)
	lab.Must(t, pod.Add())
	return pod
}

// meterCount leaves out those of the copies, which count packets.
func meterCount(n *lab.Node) int { return strings.Count(n.Ofctl("dump-meters"), " kbps") }

func TestTrafficKeepsToBandwidthLimitsThroughRestarts(t *testing.T) {
	_, east := single(t, lab.Spec{Families: lab.DualStack})
	web, free := limitedPod(t, east, "web"), east.Pod("free")
	mustRunAtLimit(t, web, free, 0, egressLimit)
	mustRunAtLimit(t, free, web, 1, ingressLimit)

	// UDP does not slow down, so it would use any moment without a limit.
	const excess = 4
	loads := map[int64]*lab.Load{
		egressLimit:  web.Load(free.Host, free.Addresses[1], excess*egressLimit),
		ingressLimit: free.Load(web.Host, web.Addresses[0], excess*ingressLimit),
	}
	measure := func() map[int64]func() lab.Rate {
		since := map[int64]func() lab.Rate{}
		for limit, load := range loads {
			since[limit] = load.Measure()
		}
		return since
	}
	restartOVS := func() {
		east.Vswitchd.Stop(syscall.SIGTERM)
		if lab.KernelDatapath() { // as the DaemonSet does, so that the kernel forwards throughout
			east.Vsctl("--no-wait set Open_vSwitch . other_config:flow-restore-wait=true")
		}
		east.StartVswitchd()
		east.WaitLog("back into an empty switch")
	}
	// A meter may hold a burst, one that is made anew has another, and a socket may hold as much.
	const bursts = 3
	mustFlowWithinLimits := func(after string) {
		t.Helper()
		for limit, since := range measure() {
			lab.Eventually(t, "traffic flows after "+after, func() error {
				return lab.Expect(since().Bits > limit+bursts*limitBurst, "too little has arrived")
			})
			rate := since()
			t.Logf("after %s: %.0f bit/s under a limit of %d", after, rate.PerSecond(), limit)
			lab.Must(t, withinLimit(rate, limit, bursts))
		}
	}

	for _, c := range []struct {
		name    string
		restart func()
	}{
		{"a restart of the agent", func() { east.RestartAgent(syscall.SIGKILL) }},
		{"a restart of OVS", restartOVS},
	} {
		during := measure()
		c.restart()
		east.WaitReady()
		east.Settle()
		for limit, since := range during {
			lab.Must(t, withinLimit(since(), limit, bursts))
		}
		mustFlowWithinLimits(c.name)
	}

	east.Ofctl("del-meters")
	east.WaitLog("put back", "actions=meter:")
	east.Settle()
	mustFlowWithinLimits("the meters were deleted")
}

func TestBandwidthLimitsAreShownRepairedAndRemoved(t *testing.T) {
	_, east := single(t, lab.Spec{})
	free, other := east.Pod("free"), east.Pod("other")
	east.Ofctl("add-meter", "meter=7,kbps,band=type=drop,rate=5") // an operator's
	before := traces(east)
	web, leaving := limitedPod(t, east, "web"), limitedPod(t, east, "leaving")
	rate := free.Transfer(other.Host, other.Addresses[0], 40*ingressLimit)
	lab.Must(t, lab.Expect(rate.PerSecond() > 3*ingressLimit, "pods without limits get %.0f bit/s", rate.PerSecond()))

	listed, err := east.Client.Pods(lab.Context(t))
	lab.Must(t, err)
	want := api.Bandwidth{IngressKbps: 3000, EgressKbps: 2000}
	lab.Must(t, lab.Expect(listed[2].Bandwidth == want, "the agent lists %+v", listed))
	egressMeter := 1101 + 2*listed[2].Port
	ctl(t, east.Host, "trace web free", 0, "delivered", fmt.Sprint("meter:", egressMeter))
	diagnose(t, east, "", "")

	// No event tells of a changed meter. It is found with the next look at the flows.
	east.Ofctl("mod-meter", fmt.Sprintf("meter=%d,kbps,band=type=drop,rate=900000", egressMeter))
	east.Ofctl("add-flow", "priority=999,udp,actions=drop")
	east.WaitLog(fmt.Sprint("put back the rate of meter ", egressMeter))
	mustRunAtLimit(t, web, free, 0, egressLimit)

	east.Agent.Stop(syscall.SIGKILL)
	lab.Must(t, leaving.Del())
	east.StartAgent()
	east.WaitReady()
	lab.Must(t, web.Del())
	waitTraces(t, east, before)
	lab.Must(t, lab.Expect(meterCount(east) == 1, "not only the operator's meter is left:\n%s", east.Ofctl("dump-meters")))
}

// earlierConf is the conflist of the first release, on a node with the stock bandwidth plugin.
const earlierConf = `{"cniVersion": "1.0.0", "name": "plait", "plugins": [
	{"type": "plait-cni"}, {"type": "bandwidth", "capabilities": {"bandwidth": true}}]}`

func TestTrafficOfAPodThatTheStockBandwidthPluginShapedKeepsItsLimits(t *testing.T) {
	_, east := single(t, lab.Spec{})
	free := east.Pod("free")
	east.InstallPlugins("bandwidth")
	shapers := func() int { return strings.Count(east.Run("ip -br link"), "bwp") }
	shaped := func(name string) *lab.Pod {
		pod := east.Sandbox(name)
		pod.Conf = earlierConf
		pod.Limit(ingressLimit, egressLimit)
		lab.Must(t, pod.Add())
		pod.Conf = "" // containerd deletes a pod by the node's present file
		return pod
	}
	web, late, vanishing := shaped("web"), shaped("late"), shaped("vanishing")
	shaped("staying")
	lab.Must(t, lab.Expect(shapers() == 4, "the plugin has made %d devices", shapers()))

	east.Run("tc qdisc replace dev %s root tbf rate 50mbit burst 100k latency 1s", free.Link()) // an operator's

	east.RestartAgent(syscall.SIGTERM)
	listed, err := east.Client.Pods(lab.Context(t))
	lab.Must(t, err)
	for _, pod := range listed {
		limited := pod.Bandwidth != api.Bandwidth{}
		lab.Must(t, lab.Expect(limited == (pod.Link != free.Link()), "pod %s has the limits %+v", pod.Name, pod.Bandwidth))
	}
	east.Vswitchd.Stop(syscall.SIGKILL) // which costs the pods their qdiscs
	east.StartVswitchd()
	lab.Eventually(t, "the pod's link records its limits", func() error {
		return lab.Holds(east.Run("ip link show %s", web.Link()), "kbps=3000,2000")
	})
	east.RestartAgent(syscall.SIGTERM)
	mustRunAtLimit(t, web, free, 0, egressLimit)
	mustRunAtLimit(t, free, web, 0, ingressLimit)
	lab.Must(t, web.Check())

	lab.Must(t, web.Del())
	vanishing.Vanish()
	lab.Eventually(t, "two devices are gone", func() error { return lab.Expect(shapers() == 2, "%d are left", shapers()) })
	east.Agent.Stop(syscall.SIGKILL)
	lab.Must(t, late.Del())
	lab.Must(t, lab.Expect(shapers() == 1, "a DEL without the agent left the device"))
	east.Run("env -u KUBECONFIG %s uninstall", lab.Program("plaitd"))
	lab.Must(t, lab.Expect(shapers() == 0, "uninstall left a device"))
}
