package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

const settingsFile = "/etc/plait/settings.yaml"

// configure replaces the file as a kubelet does for a ConfigMap: by turning a link to a new directory.
func configure(n *lab.Node, text string) {
	dir := n.Run("mkdir -p /etc/plait; mktemp -d /etc/plait/..XXXXXX")
	n.WriteFile(dir+"/settings.yaml", text)
	n.Run("cd /etc/plait; ln -s %s ..data_tmp; mv -T ..data_tmp ..data; [ -L settings.yaml ] || ln -s ..data/settings.yaml", dir)
}

func TestSettingsFollowTheFileAndTheNodesLabels(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true, Flags: []string{"--config", settingsFile}})
	east := l.AddNode("east")
	l.Register(east.Member)
	l.Underlay.Run("ip route add 10.244.1.0/24 via %s", east.Addresses[0])
	const profiles = "profiles: [{name: edge, nodeSelector: {site: edge}, mtu: 1300, masquerade: false}]\n"
	configure(east, profiles)
	east.StartAgent()
	first := east.WaitReady()
	web := east.Pod("web")
	announced := func(s api.Status) {
		t.Helper()
		lab.Eventually(t, "the Node has the settings' hash", func() error {
			annotations := fmt.Sprint(l.API.Node("east").Annotations)
			return lab.Holds(annotations, api.AnnotationSettings+":"+s.SettingsHash, fmt.Sprint(api.AnnotationMTU, ":", s.MTU))
		})
	}
	announced(first)

	t.Log("a label brings a profile in")
	l.API.Patch("/api/v1/nodes/east", `{"metadata": {"labels": {"site": "edge"}}}`)
	edge := east.WaitWarning("default/web", "old MTU 1450 in place of 1300")
	if edge.SettingsHash == first.SettingsHash {
		t.Error("other settings have the same hash")
	}
	announced(edge)
	if seen := web.Call(lab.Echo(l.Underlay.Addresses[0])).Client; seen != web.Addresses[0] {
		t.Errorf("the Node has the hash of settings without masquerade, but a server sees %s", seen)
	}
	lab.Must(t, lab.Holds(east.Pod("db").Run("ip link show eth0"), "mtu 1300"))
	lab.Eventually(t, "the host knows the new pod's MTU", func() error {
		return lab.Holds(east.Run("ip route show 10.244.1.3"), "mtu 1300")
	})
	if strings.Contains(east.Agent.Log(), "repaired") {
		t.Error("a change of settings counts as a repair")
	}

	t.Log("a change that would split the cluster waits, and the rest of the file applies")
	configure(east, profiles+"widestSubnetIPv4: 20\nlogLevel: debug\n")
	l.API.WaitEvent("east", "SettingsPending", `widestSubnetIPv4 changes from "16" to "20"`)
	l.Register(lab.Phantom(0))
	east.WaitLog("debug\tcommitted a bundle")
	if s := east.RestartAgent(syscall.SIGTERM); s.Settings["widestSubnetIPv4"] != "16" || len(s.Pending) != 1 {
		t.Errorf("under pods and unconfirmed, the settings are %s and %q is pending", s.Settings, s.Pending)
	}

	t.Log("a bad file changes nothing, even across a restart without the API server")
	good := east.Status()
	configure(east, "logLevel: info\nmasqerade: true\n")
	l.API.WaitEvent("east", "SettingsRefused", "line 2", `"masqerade"`, `nearest is "masquerade"`)
	east.WaitLog("line 2: unknown key")
	east.Agent.Stop(syscall.SIGKILL)
	gate := east.Gate()
	gate.Cut()
	east.StartAgent()
	east.WaitStatus("runs the last good settings", func(s api.Status) error {
		return lab.Expect(s.SettingsHash == good.SettingsHash && s.MTU == 1300, "it runs %v", s.Settings)
	})
	gate.Mend()

	t.Log("once confirmed, the change is made at the next start")
	configure(east, profiles+"widestSubnetIPv4: 20\nconfirm: [widestSubnetIPv4=20]\n")
	if s := east.RestartAgent(syscall.SIGTERM); s.Settings["widestSubnetIPv4"] != "20" || len(s.Pending) > 0 {
		t.Errorf("the settings are %s, and %q is pending", s.Settings, s.Pending)
	}
}

func TestHealthPortServesHealthAndMetricsAlone(t *testing.T) {
	_, east := single(t, lab.Spec{Flags: []string{"--health-address", "127.0.0.1:9999"}})
	get := func(path string) string {
		return east.Run("curl -s --noproxy '*' -w ' %%{http_code}' http://127.0.0.1:9999%s", path)
	}
	lab.Must(t, lab.Holds(get("/readyz")+get("/v1/status")+get("/v1/pods"), "ok\n 200404 page not found\n 404404 page"))
	east.Vswitchd.Stop(syscall.SIGKILL)
	east.Database.Stop(syscall.SIGKILL)
	east.WaitUnready("ovsdb-server")
	lab.Must(t, lab.Holds(get("/readyz"), "ovsdb-server is not running", " 503"))
	lab.Must(t, lab.Holds(get("/healthz")+get("/metrics"), "ok\n 200", "plait_ready 0"))
}

func metrics(n *lab.Node) string {
	return n.Run("curl -sS --unix-socket %s http://plaitd/metrics", api.DefaultSocket)
}

func TestMetricsDescribeTheNode(t *testing.T) {
	l, east := single(t, lab.Spec{})
	// A start takes one bundle more if the switch makes its ports after the first. The pod and the join take one each.
	bundles := east.Status().Counters.Bundles + 2
	east.Pod("web")
	l.Register(lab.Phantom(0), member("wide", "192.0.2.20", "10.0.0.0/8"))
	east.WaitPeers(1)
	served := metrics(east)
	lab.Must(t, lab.Holds(served, "plait_peers 1\n", "plait_pods 1\n", "plait_free_addresses 252\n", "plait_refused_nodes 1\n",
		fmt.Sprintln("plait_bundle_flow_changes_count", bundles),
		fmt.Sprintln("plait_bundle_flow_changes_sum", len(east.Flows())),
		`plait_cni_seconds_count{result="ok",verb="add"} 1`, `plait_dropped_packets_total{reason="spoofed"} 0`))
}
