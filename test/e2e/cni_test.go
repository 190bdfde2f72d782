package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"
	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

func bareConf(version string) string {
	return fmt.Sprintf(`{"cniVersion": %q, "name": "plait", "plugins": [{"type": "plait-cni"}]}`, version)
}

func mustHaveCode(t *testing.T, err error, code uint, parts ...string) {
	t.Helper()
	mustFail(t, err, parts...)
	if failure := new(types.Error); !errors.As(err, &failure) || failure.Code != code {
		t.Fatalf("%v has the code %d in place of %d", err, failure.Code, code)
	}
}

// traces returns all that pods leave on a node.
func traces(n *lab.Node) []string {
	return append(append(n.Flows(), n.Leases()...), n.Vsctl("list-ports plait0"), n.Run("ip -br link | cut -d' ' -f1 | sort"))
}

func waitTraces(t *testing.T, n *lab.Node, want []string) {
	t.Helper()
	lab.Eventually(t, "no lease, port, link or flow is left", func() error {
		diff := cmp.Diff(want, traces(n))
		return lab.Expect(diff == "", "-want +have:\n%.3000s", diff)
	})
}

func cniStatus(n *lab.Node) error {
	return n.CNI(bareConf("1.1.0"), func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		return cni.GetStatusNetworkList(ctx, list)
	})
}

func TestPluginAnswersInEachVersionOfTheSpecification(t *testing.T) {
	_, east := single(t, lab.Spec{Families: lab.DualStack})
	empty := traces(east)
	for _, version := range []string{"0.3.1", "0.4.0", "1.0.0", "1.1.0"} {
		pod := east.Sandbox("web")
		pod.Conf = bareConf(version)
		lab.Must(t, pod.Add())
		result, err := json.Marshal(pod.Result)
		parts := []string{`"cniVersion":"` + version, `"name":"` + pod.Link(), `"sandbox":"/proc`, `"gateway":"fd00:244:0:1::1"`}
		lab.Must(t, errors.Join(err, lab.Holds(string(result), parts...)))
		lab.Must(t, errors.Join(pod.Ping(east.Gateways()[0], 100), pod.Ping(east.Gateways()[1], 100)))
		if version != "0.3.1" {
			lab.Must(t, pod.Check())
		}
		lab.Must(t, pod.Del())
		if diff := cmp.Diff(empty, traces(east)); diff != "" {
			t.Errorf("DEL in version %s left:\n%s", version, diff)
		}
	}
}

func TestFailedAddLeavesNothingAndHasTheRightCode(t *testing.T) {
	_, east := single(t, lab.Spec{Families: lab.DualStack})
	running := east.Pod("running")
	before := traces(east)
	for _, c := range []struct {
		spoil func(*lab.Pod)
		code  uint
		want  string
	}{
		{func(p *lab.Pod) { p.Conf = bareConf("0.2.0") }, 1, "incompatible"},
		{func(p *lab.Pod) {
			p.Conf = strings.Replace(bareConf("1.0.0"), `"type"`, `"ipam": {"type": "dhcp"}, "type"`, 1)
		}, 2, "no ipam section"},
		{func(p *lab.Pod) { p.Runtime.NetNS = "" }, 4, "CNI_NETNS"},
		{func(p *lab.Pod) { p.Runtime.Args[2][1] = "a b" }, 4, "printable ASCII"},
		{func(p *lab.Pod) { p.Conf = strings.Replace(bareConf("1.0.0"), `"type"`, `"socket": 1, "type"`, 1) }, 6, "cannot read"},
		{func(p *lab.Pod) { p.Runtime.NetNS = "/run/missing" }, 8, "no such file"},
		{func(p *lab.Pod) { p.Runtime.NetNS = east.Path() }, 8, "the host's own"},
		{func(p *lab.Pod) { p.Run("ip link add eth0 type bridge") }, 999, "already has an interface named eth0"},
		// This one fails last of all, when the lease, the port and the flows are there.
		{func(p *lab.Pod) { p.Run("ip address add fd00:244:0:1::1/128 dev lo") }, 999, "add the default route"},
	} {
		pod := east.Sandbox("web")
		c.spoil(pod)
		mustHaveCode(t, pod.Add(), c.code, c.want)
		if diff := cmp.Diff(before, traces(east)); diff != "" {
			t.Errorf("the ADD that failed with %q left:\n%s", c.want, diff)
		}
	}
	mustFail(t, running.Add(), "already has an interface")
	lab.Must(t, running.Check())
}

func TestCheckFindsWhatWasChanged(t *testing.T) {
	_, east := single(t, lab.Spec{})
	for command, want := range map[string]string{
		"ip link set eth0 down":                      "is down",
		"ip link set eth0 mtu 1300":                  "MTU 1300",
		"ip link set eth0 address 02:00:00:00:00:09": "MAC 02:00:00:00:00:09",
		"ip address flush eth0":                      "lacks the address",
		"ip route del default":                       "lacks the route to 0.0.0.0/0",
	} {
		pod := east.Pod("web")
		lab.Must(t, pod.Check())
		pod.Run("%s", command)
		mustFail(t, pod.Check(), want)
	}
	pod := east.Pod("web")
	lab.Must(t, east.Client.Delete(lab.Context(t), pod.Attachment))
	mustHaveCode(t, pod.Check(), 3, "no lease")
}

func TestGCFreesAllButTheValidAttachments(t *testing.T) {
	_, east := single(t, lab.Spec{})
	kept := east.Pod("kept")
	before := traces(east)
	east.Pod("stale-1")
	east.Pod("stale-2")
	east.Run("rm -r /var/lib/cni/results") // or libcni would run DEL for what it remembers
	collect := func(ctx context.Context, cni *libcni.CNIConfig, list *libcni.NetworkConfigList) error {
		valid := []types.GCAttachment{{ContainerID: kept.ContainerID, IfName: "eth0"}}
		return cni.GCNetworkList(ctx, list, &libcni.GCArgs{ValidAttachments: valid})
	}
	lab.Must(t, east.CNI(bareConf("1.1.0"), collect))
	waitTraces(t, east, before)
	east.MustReach(kept.Addresses...)
}

func TestStatusSaysWhetherPodsCanBeAdded(t *testing.T) {
	_, east := single(t, lab.Spec{})
	east.Pod("web")
	lab.Must(t, cniStatus(east))
	east.Vswitchd.Stop(syscall.SIGKILL)
	east.WaitUnready("ovs-vswitchd")
	mustHaveCode(t, cniStatus(east), 51, "ovs-vswitchd")
	east.Agent.Stop(syscall.SIGTERM)
	mustHaveCode(t, cniStatus(east), 50, "does not answer")
}

func TestAddWithoutAnAgentWaitsBrieflyAndThenSaysTryAgain(t *testing.T) {
	_, east := single(t, lab.Spec{})
	before := traces(east)
	east.Agent.Stop(syscall.SIGTERM)
	mustHaveCode(t, east.Sandbox("early").Add(), 11, "try again later")
	waitTraces(t, east, before)

	patient, added := east.Sandbox("patient"), make(chan error)
	go func() { added <- patient.Add() }()
	lab.Eventually(t, "the plugin is waiting", func() error { return lab.Holds(east.Run("ip link"), patient.Link()) })
	east.StartAgent()
	lab.Must(t, <-added)
}

func TestAddThatOutlivesItsAgentEndsWellUnlessTheMTUHasChanged(t *testing.T) {
	_, east := single(t, lab.Spec{})
	interrupt := func(pod *lab.Pod, flags ...string) error {
		added := make(chan error, 1)
		east.Vswitchd.Signal(syscall.SIGSTOP)
		go func() { added <- pod.Add() }()
		lab.Eventually(t, "the pod is configured while its port is awaited", func() error {
			return lab.Holds(pod.Run("ip route"), "default")
		})
		if len(added) > 0 {
			t.Error("ADD returned before the pod's flows were in")
		}
		east.Agent.Stop(syscall.SIGKILL)
		east.Vswitchd.Signal(syscall.SIGCONT)
		east.StartAgent(flags...)
		return <-added
	}
	web := east.Sandbox("web")
	lab.Must(t, interrupt(web))
	lab.Must(t, web.Check())
	east.WaitPing(web.Addresses[0])

	before := traces(east)
	mustHaveCode(t, interrupt(east.Sandbox("db"), "--mtu", "1300"), 11, "changed while the pod was added")
	waitTraces(t, east, before)
}

func TestDelSucceedsTwiceAfterTheNamespaceIsGone(t *testing.T) {
	_, east := single(t, lab.Spec{})
	before := traces(east)
	pod := east.Pod("web")
	pod.Vanish()
	lab.Must(t, errors.Join(pod.Del(), pod.Del()))
	waitTraces(t, east, before)
}

func TestDelSucceedsWhileTheAgentIsDown(t *testing.T) {
	_, east := single(t, lab.Spec{})
	before := traces(east)
	pod := east.Pod("web")
	east.Agent.Stop(syscall.SIGKILL)
	lab.Must(t, pod.Del())
	if links := pod.Run("ip link"); strings.Contains(links, "eth0") {
		t.Errorf("the pod still has:\n%s", links)
	}
	east.StartAgent()
	waitTraces(t, east, before)
}

func TestContainerAddedAgainAfterADelThatTheAgentMissedIsReachable(t *testing.T) {
	_, east := single(t, lab.Spec{})
	pod, added := east.Pod("web"), make(chan error)
	east.Agent.Stop(syscall.SIGKILL)
	lab.Must(t, pod.Del())
	go func() { added <- pod.Add() }()
	lab.Eventually(t, "there is a new link of the old name", func() error { return lab.Holds(east.Run("ip link"), pod.Link()) })
	east.StartAgent()
	lab.Must(t, <-added)
	lab.Must(t, errors.Join(pod.Ping(east.Gateways()[0], 1450), pod.Check()))
}

func TestSocketIsForRootOnly(t *testing.T) {
	_, east := single(t, lab.Spec{})
	east.Run("chmod 755 /run /run/plait")
	const call = "curl -sS --unix-socket " + api.DefaultSocket + " http://plaitd/v1/status"
	lab.Must(t, lab.Holds(east.Run(call), `"ready":true`))
	_, err := east.Try("sh", "-c", "setpriv --reuid 65534 --regid 65534 --clear-groups "+call)
	mustFail(t, err, "curl: (7)")
}

func TestTrafficReachesAHostPortAndAMissingPluginBreaksNothing(t *testing.T) {
	l, east := single(t, lab.Spec{})
	waitConf := func(want ...string) {
		t.Helper()
		lab.Eventually(t, "the configuration names the right plugins", func() error {
			var conf struct{ Plugins []struct{ Type string } }
			text, _ := east.ReadFile(lab.ConfFile)
			_ = json.Unmarshal([]byte(text), &conf)
			plugins := strings.NewReplacer("{", "", "}", "").Replace(fmt.Sprint(conf.Plugins))
			return lab.Expect(plugins == fmt.Sprint(want), "%s", text)
		})
	}
	waitConf("plait-cni")
	east.InstallPlugins("portmap")
	waitConf("plait-cni", "portmap")

	web := east.Sandbox("web")
	web.Runtime.CapabilityArgs = map[string]any{
		"portMappings": json.RawMessage(`[{"hostPort": 80, "containerPort": 8080, "protocol": "tcp"},
			{"hostPort": 80, "containerPort": 8080, "protocol": "udp"}]`),
	}
	lab.Must(t, web.Add())
	web.Serve()
	hostPort := netip.AddrPortFrom(east.Addresses[0], 80)
	for _, client := range []*lab.Host{l.Underlay, east.Host, east.Pod("cache").Host, web.Host} {
		if answer := client.Call(hostPort); answer.Server != "web" {
			t.Errorf("%s reaches %+v on the host port", client.Name, answer)
		}
	}
	lab.Must(t, web.Del())

	east.Run("cd %s; echo broken >portmap", lab.BinDir)
	waitConf("plait-cni")
	east.WaitWarning("portmap is left out")
	east.MustReach(east.Pod("db").Addresses...)
}

func TestConfigurationStaysComesBackAndWarnsOfARival(t *testing.T) {
	_, east := single(t, lab.Spec{})
	conf, err := east.ReadFile(lab.ConfFile)
	lab.Must(t, err)
	same := func() error {
		now, err := east.ReadFile(lab.ConfFile)
		return errors.Join(err, lab.Expect(now == conf, "it is %q", now))
	}
	for _, damage := range []string{"rm " + lab.ConfFile, "rm -r /etc/cni", "echo { >" + lab.ConfFile} {
		east.Run("%s", damage)
		lab.Eventually(t, "the configuration is back after "+damage, same)
	}
	const plugin = lab.BinDir + "/plait-cni"
	for _, damage := range []string{"rm -r /opt/cni", "echo broken >" + plugin, "chmod -x " + plugin} {
		east.Run("%s", damage)
		lab.Eventually(t, "the plugin is back after "+damage, func() error { return cniStatus(east) })
	}
	east.WriteFile("/etc/cni/net.d/10-flannel.conflist", "{}")
	east.WaitWarning("/etc/cni/net.d/10-flannel.conflist sorts ahead")
	east.Agent.Stop(syscall.SIGTERM)
	lab.Must(t, same())
}
