package e2e

import (
	"syscall"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

func TestCheckPassesOnANodeWithTheStockBandwidthPlugin(t *testing.T) {
	_, east := single(t, lab.Spec{})
	east.InstallPlugins("bandwidth")
	east.RestartAgent(syscall.SIGTERM) // it has then seen the plugin
	lab.Must(t, east.Pod("web").Check())
	lab.Must(t, limitedPod(t, east, "db").Check())
}

func TestCheckWithoutAnAgentTellsWorkingPodsFromBrokenOnes(t *testing.T) {
	_, east := single(t, lab.Spec{Families: lab.DualStack})
	working := east.Pod("working")
	faults := []struct {
		inPod, onLink, want string
		pod                 *lab.Pod
	}{
		{inPod: "ip link set eth0 down", want: "is down in the container"},
		{inPod: "ip link set eth0 mtu 1300", want: "MTU 1300"},
		{inPod: "ip link set eth0 address 02:00:00:00:00:09", want: "MAC 02:00:00:00:00:09"},
		{inPod: "ip -6 address flush eth0", want: "lacks the address"},
		{inPod: "ip route del default", want: "lacks the route"},
		{inPod: "ip link delete eth0", want: "has no link"},
		{onLink: "down", want: "is down on the host"},
		{onLink: "alias ''", want: "records no lease"},
		{onLink: "alias 'mtu=1450 addrs=10.244.1.200'", want: "which prevResult lacks"},
	}
	for i := range faults {
		faults[i].pod = east.Pod("broken")
	}
	east.Agent.Stop(syscall.SIGKILL)
	lab.Must(t, working.Check())
	for _, fault := range faults {
		fault.pod.Run("%s", fault.inPod)
		if fault.onLink != "" {
			east.Run("ip link set %s %s", fault.pod.Link(), fault.onLink)
		}
		mustFail(t, fault.pod.Check(), fault.want)
	}

	// An agent that still waits for its switch knows no more.
	east.Vswitchd.Stop(syscall.SIGKILL)
	east.StartAgent()
	east.WaitUnready("ovs-vswitchd")
	lab.Must(t, working.Check())

	// One that has its switch knows of a missing port.
	east.StartVswitchd()
	east.WaitReady()
	ctl(t, east.Host, "pause 1h", 0)
	east.Vsctl("del-port %s", working.Link())
	lab.Eventually(t, "CHECK misses the port", func() error {
		err := working.Check()
		if err == nil {
			return lab.Expect(false, "it passes")
		}
		return lab.Holds(err.Error(), "is not attached")
	})
}
