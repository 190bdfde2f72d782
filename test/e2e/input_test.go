package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

func TestBadFlagsAreRefusedWithTheCause(t *testing.T) {
	t.Parallel()
	n := lab.New(t, lab.Spec{}).AddBareNode("east")
	for flags, want := range map[string]string{
		"--tunnel ipip":                           "must be one of vxlan, gre, geneve",
		"--tunnel gre --tunnel-port 4000":         "GRE has no port",
		"--tunnel-port 70000":                     "from 1 to 65535",
		"--tunnel-port 53":                        "--tunnel-port 53 is the port of a well-known service",
		"--cni-conf x.conf":                       `"x.conf" must end in .conflist`,
		"--masquerade 0":                          "write --masquerade=false",
		"--masquerade false":                      "write --masquerade=false",
		"--cluster-cidr 10.244.0.0":               "not a CIDR",
		"--datapath dpdk":                         "must be one of auto, system, netdev",
		"--mtu 1200 --cluster-cidr fd00::/48":     "IPv6 needs at least 1280",
		"--nodes-file /a --kubeconfig /b":         "cannot go with --kubeconfig",
		"--nodes-file /a --underlay eth1":         "put the address into that file",
		"--kubeconfig /run/missing":               "/run/missing: no such file",
		"--nodes-file /a --health-address nohost": "--health-address",
		"": "give --kubeconfig or --nodes-file",
	} {
		_, err := n.Try("env", append([]string{"-i", lab.Program("plaitd")}, strings.Fields(flags)...)...)
		mustFail(t, err, want)
	}
	if links := n.Run("ip -br link"); strings.Contains(links, "plait") {
		t.Errorf("a refused agent made links:\n%s", links)
	}
}

func TestWorkingNodeRefusesAHarmfulFlagThatIsNewToIt(t *testing.T) {
	_, east := single(t, lab.Spec{})
	east.Agent.Stop(syscall.SIGTERM)
	const foreign = `{"cniVersion": "1.0.0", "name": "other", "type": "bridge"}`
	east.WriteFile("/etc/cni/net.d/99-other.conf", foreign)
	for flag, want := range map[string]string{
		"--tunnel-port=53":                        "well-known service",
		"--cni-conf=/etc/cni/net.d/99-other.conf": "must end in .conflist",
	} {
		// An agent that took the flag would run on.
		_, err := east.Try("timeout", append([]string{"30", lab.Program("plaitd")}, east.AgentArgs(flag)...)...)
		mustFail(t, err, want)
	}
	lab.Must(t, lab.Holds(east.Run("cat /etc/cni/net.d/99-other.conf"), foreign))
}

func TestHostFindsItselfInTheNodesFileInAnyLetterCase(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{})
	east, west := l.AddNode("east"), l.AddNode("WEST-01")
	l.Register(east.Member, west.Member)
	east.StartAgent()
	// The host name is the process's own, and no flag names the node.
	const script = `hostname WEST-01 && exec "$0" --nodes-file "$1"`
	west.Agent = west.Start("unshare", "--uts", "sh", "-c", script, lab.Program("plaitd"), l.NodesFile)
	if name := west.WaitPeers(1).Node; name != "WEST-01" {
		t.Errorf("the agent calls its node %q, and its peers do not", name)
	}
	east.WaitPeers(1)
	east.Pod("web").MustReach(west.Pod("db").Addresses...)
}

func TestSecondAgentOnANodeIsRefused(t *testing.T) {
	_, east := single(t, lab.Spec{})
	_, err := east.Try(lab.Program("plaitd"), east.AgentArgs()...)
	mustFail(t, err, "another plaitd is running", fmt.Sprint("process ", east.Agent.PID()))
	east.Pod("web")
}

func TestAgentWaitsForOVSAndSaysSo(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{})
	east := l.AddBareNode("east")
	l.Register(east.Member)
	east.StartAgent()
	east.WaitUnready("waiting for Open vSwitch", "/run/openvswitch/db.sock")
	east.WaitLog("waiting for Open vSwitch")
	east.StartDatabase()
	east.StartVswitchd()
	east.Connect()
	east.WaitReady()
	east.Pod("web").WaitPing(east.Gateways()[0])
}

func TestDatapathThatCannotCarryPacketsIsNeverChosen(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{})
	east := l.AddBareNode("east")
	east.Address()
	east.StartDatabase()
	east.StartVswitchd()
	l.Register(east.Member)
	east.StartAgent("--datapath", "netdev")
	east.WaitUnready("cannot send tunnel packets", "192.0.2.11 on a netdev bridge")
	east.Agent.Stop(syscall.SIGTERM)
	east.StartAgent()
	if lab.HasModule() {
		if datapath := east.WaitReady().Datapath; datapath != "system" {
			t.Errorf("the agent chose %s", datapath)
		}
		return
	}
	east.WaitUnready("modprobe openvswitch", "192.0.2.11 on a netdev bridge")
	if bridges := east.Vsctl("list-br"); bridges != "" {
		t.Errorf("the agent made %s", bridges)
	}
}

func TestDeviceInTheWayIsNamedAndLeftAlone(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{})
	east, west := l.AddNode("east"), l.AddNode("west")
	l.Register(east.Member, west.Member)
	east.Run("ip link add cni0 type bridge; ip address add 10.244.1.1/24 dev cni0")
	east.Run("ip link add other.1 up type vxlan id 1 dstport 4789")
	east.StartAgent()
	east.WaitUnready("device cni0 already has the gateway address 10.244.1.1")
	east.Run("ip link delete cni0")
	east.WaitUnready("device other.1 already uses the tunnel's UDP port 4789")

	east.RestartAgent(syscall.SIGTERM, "--tunnel-port", "4790")
	west.StartAgent("--tunnel-port", "4790")
	west.WaitReady()
	east.Pod("web").MustReach(west.Pod("db").Addresses...)
	east.Run("ip link show other.1")
}

func TestBadNodesFileLeavesTheNetworkAlone(t *testing.T) {
	l, web, db := pair(t, lab.Spec{})
	east := l.Nodes[0]
	l.Nodes[1].Agent.Stop(syscall.SIGTERM) // some of these files are right for west
	waitSteady(t, l)
	flows, ping := east.Flows(), web.Flood(db.Addresses[0])
	for _, c := range []struct{ text, want string }{
		{"", "lists no nodes"},
		{"- name: east\n  address: [", "line 2"},
		{"- {name: west, address: 192.0.2.12, subnets: [10.244.2.0/24]}",
			`no node is named "east"; the closest names are "west"`},
		{"- name: east\n  subnet: 10.244.1.0/24", `line 2: unknown key "subnet" in a node; the nearest is "subnets"`},
		{"- name: east\n  address: 192.0.2.300", `line 2: "192.0.2.300" is not an IP address`},
		{"- name: east\n- name: east", "listed twice"},
		{strings.Repeat("#", 16<<20+1), "larger than the limit of 16 MiB"},
	} {
		lab.Must(t, os.WriteFile(l.NodesFile, []byte(c.text), 0o644))
		if s := east.WaitWarning(c.want); !s.Ready {
			t.Errorf("the file %.40q made the agent unready: %s", c.text, s.Reason)
		}
	}
	lab.Must(t, os.Remove(l.NodesFile))
	east.WaitWarning("no such file")

	east.Agent.Stop(syscall.SIGKILL)
	east.StartAgent()
	east.WaitUnready("no such file")
	east.WaitStatus("has read the switch", func(s api.Status) error { return lab.Expect(s.Peers == 1, "not yet") })
	if diff := cmp.Diff(flows, east.Flows()); diff != "" {
		t.Errorf("the flows changed:\n%s", diff)
	}
	if loss := ping.Stop(); loss.Lost > 0 {
		t.Errorf("packets were lost: %+v", loss)
	}
	l.Register(lab.Phantom(0))
	east.WaitPeers(2)
}

func TestAgentChangesOnlyWhatDiffersAboutAnExistingBridge(t *testing.T) {
	l, web, db := pair(t, lab.Spec{})
	east := l.Nodes[0]
	const identity = "get bridge plait0 _uuid fail_mode -- get interface plait-tun0 _uuid ifindex"
	before := east.Vsctl(identity)
	lab.Must(t, lab.Holds(before+east.Ofctl("--names dump-flows"), "secure", "table=Guard", "goto_table:Track"))
	east.Vsctl("add-port plait0 mirror -- set interface mirror type=internal -- br-set-external-id plait0 owner someone")
	for _, n := range l.Nodes {
		n.RestartAgent(syscall.SIGTERM, "--tunnel", "geneve")
		s := n.WaitStatus("counts its transaction", func(s api.Status) error {
			return lab.Expect(s.Counters.Transactions > 0, "not yet")
		})
		if s.Counters.Transactions != 1 {
			t.Errorf("changing the tunnel took %+v", s.Counters)
		}
	}
	web.MustReach(db.Addresses...)
	if after := east.Vsctl(identity); after != before {
		t.Errorf("the bridge was %s, and is %s", before, after)
	}
	bridge := east.Vsctl("list-ports plait0 -- br-get-external-id plait0 -- get interface plait-tunnel type")
	lab.Must(t, lab.Holds(bridge, "mirror", "owner=someone", "geneve"))
}

func TestMTUFollowsTheUnderlay(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Families: lab.DualStack})
	east := l.AddNode("east")
	l.Register(east.Member)
	east.Run("ip link set eth0 mtu 1320; ip link set %s mtu 1320", east.Uplink)
	east.StartAgent()
	east.WaitUnready("fd00:244:0:1::/64 needs an MTU of at least 1280", "leave pods 1270")
	east.Run("ip link set eth0 mtu 1400; ip link set %s mtu 1400", east.Uplink)
	east.WaitReady()
	web := east.Pod("web")
	lab.Must(t, lab.Holds(web.Run("ip link show eth0"), "mtu 1350"))
	lab.Must(t, web.Ping(netip.MustParseAddr("10.244.1.1"), 1350))
}
