//go:build vm

package vm

import (
	"strings"
	"testing"
	"time"

	"github.com/plait-net/plait/test/lab"
)

// One cluster lives through all steps, each of which builds on those before.
func TestLifeOfAClusterOnTheKernelDatapath(t *testing.T) {
	s := &story{control: startControlPlane(t)}
	s.t = s.control.t
	s.east = boot(s.control, "east", "192.0.2.11")
	s.west = boot(s.control, "west", "192.0.2.12")
	for _, step := range []struct {
		name string
		run  func()
	}{
		{"two nodes join, each with an nft set of its own and without the module", s.join},
		{"the kernel loads the module for pods that may not load it", s.install},
		{"a node recovers when its module arrives late", s.lateModule},
		{"doctor names a runtime that looks for plugins elsewhere", s.pluginDirectory},
		{"pods reach each other, past a FORWARD chain that drops", s.podToPod},
		{"a Service works", s.service},
		{"a NetworkPolicy is enforced", s.policy},
		{"only the daemons that are installed get a drop-in", s.dropIns},
		{"traffic goes on when the OVS pod is deleted", s.restartOVS},
		{"doctor finds no fault", s.doctor},
		{"uninstalling cleans both nodes", s.uninstall},
	} {
		passed := t.Run(step.name, func(t *testing.T) {
			s.t.T = t
			step.run()
		})
		s.t.T = t
		if !passed {
			s.describe()
			t.FailNow()
		}
	}
}

// web, cache ── east ══ tunnel ══ west ── db
//
// West is the awkward node: its module is late, and its containerd has Debian's plugin directory.
type story struct {
	t              *currentTest
	control        *controlPlane
	east, west     *guest
	web, cache, db *pod
}

const (
	hostTable = "table inet host { set admins { type ipv4_addr; flags interval; elements = { 198.51.100.0/24 }; }; }"
	// useUsualPluginDirectory changes what Debian's package sets.
	useUsualPluginDirectory = "sed -i s,/usr/lib/cni,/opt/cni/bin, /etc/containerd/config.toml; systemctl restart containerd"
	networkManagerDropIn    = "/etc/NetworkManager/conf.d/zz-plait.conf"
)

func (s *story) guests() []*guest { return []*guest{s.east, s.west} }

// describe logs what helps to explain a failure.
func (s *story) describe() {
	s.t.Log(s.control.try(`kubectl get nodes,pods -A -o wide; kubectl get events -A | tail -30
		kubectl -n kube-system logs -l app.kubernetes.io/name=plait --prefix --tail 20`))
	for _, g := range s.guests() {
		s.t.Log(g.try("journalctl --no-pager --lines 20"))
	}
}

// selector picks Plait's pod of a component on a node.
func selector(component string, node *guest) string {
	return " -n kube-system -l app.kubernetes.io/component=" + component + " --field-selector spec.nodeName=" + node.name
}

func (s *story) waitReady(component string, node *guest) {
	s.t.Helper()
	s.control.wait("kubectl get pods -o jsonpath={..containerStatuses[0].ready}"+selector(component, node), "true")
}

func (s *story) join() {
	for _, g := range s.guests() {
		g.wait("nft --version", "v1.1.")
		g.run("nft '" + hostTable + "'; test ! -e /sys/module/openvswitch")
	}
	s.east.run(useUsualPluginDirectory)
	s.east.run("iptables -P FORWARD DROP")
	s.west.write("/etc/modprobe.d/late.conf", "install openvswitch /bin/false")
	// An earlier release left this on every node.
	s.west.run("mkdir -p /etc/NetworkManager/conf.d")
	s.west.write(networkManagerDropIn, "# Written by plaitd, and removed by plaitd uninstall.")
	for _, g := range s.guests() {
		g.join()
	}
	s.control.wait("kubectl get nodes east west")
}

func (s *story) install() {
	s.control.run("kubectl apply -f deploy/plait.yaml")
	s.waitReady("agent", s.east)
	s.east.run("test -e /sys/module/openvswitch; ip link show ovs-system")
	s.control.wait("kubectl wait node/east --for condition=Ready")
}

func (s *story) lateModule() {
	s.waitReady("ovs", s.west)
	s.control.wait("kubectl get events --field-selector reason=PlaitNotReady,involvedObject.name=west", "openvswitch module")
	s.west.run("test ! -e /sys/module/openvswitch; rm /etc/modprobe.d/late.conf; modprobe openvswitch")
	s.waitReady("agent", s.west)
	s.control.wait("kubectl wait node/west --for condition=Ready")
}

func (s *story) pluginDirectory() {
	s.web = createPod("web", s.east)
	s.cache = createPod("cache", s.east)
	s.db = createPod("db", s.west)
	s.control.wait("kubectl get events --field-selector reason=FailedCreatePodSandBox,involvedObject.name=db", "/usr/lib/cni")
	s.control.wait("! plaitctl doctor", "west: runtime", "cni.binDir=/usr/lib/cni", "on 2 nodes: 1.")
	s.west.run(useUsualPluginDirectory)
	s.db.waitRunning()
}

func (s *story) podToPod() {
	s.web.waitRunning()
	s.cache.waitRunning()
	for family := range s.db.addresses {
		s.web.waitPage(s.cache.addresses[family], webPort, s.cache)
		s.web.waitPage(s.db.addresses[family], webPort, s.db)
		s.db.waitPage(s.web.addresses[family], webPort, s.web)
	}
	// Only this leaves through the host, and so through the rules that the image's iptables has added.
	s.web.wait("ping -c 1 -W 5 " + lab.Router.String())
	s.east.wait("iptables -S FORWARD", "-P FORWARD DROP", "--comment plait -j ACCEPT")
}

func (s *story) service() {
	s.control.run("kubectl expose pod db --port 80 --target-port " + webPort)
	address := s.control.run("kubectl get service db -o jsonpath={.spec.clusterIP}")
	s.web.waitPage(address, "80", s.db)
	s.db.waitPage(address, "80", s.db)
}

func (s *story) policy() {
	s.control.apply(`apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: db}
spec:
  podSelector: {matchLabels: {app: db}}
  policyTypes: [Ingress, Egress]
  ingress: [{from: [{podSelector: {matchLabels: {app: web}}}]}]
  egress: [{to: [{podSelector: {matchLabels: {app: web}}}]}]`)
	for family := range s.db.addresses {
		s.cache.waitDropped(s.db.addresses[family], webPort, s.db)
		s.db.waitDropped(s.cache.addresses[family], webPort, s.cache)
		s.web.waitPage(s.db.addresses[family], webPort, s.db)
		s.db.waitPage(s.web.addresses[family], webPort, s.web)
	}

	s.t.Log("the host's nft prints Plait's tables beside its own")
	s.west.wait("nft list ruleset", "set admins", "table inet plait {", "masquerade", s.db.addresses[0])
}

func (s *story) dropIns() {
	for _, g := range s.guests() {
		g.wait("test ! -e " + networkManagerDropIn)
		g.wait("networkctl status plait-tun0", "unmanaged")
		// udev takes up to three seconds to notice a new file, so it may have seen the gateway without it.
		g.wait("networkctl status $(ls /sys/class/net | grep -E '^plait[0-9a-f]{10}$')", "unmanaged", "00-plait.link")
		g.run("test -e /etc/systemd/network/00-plait.network")
	}
}

func (s *story) restartOVS() {
	// ovs-vswitchd makes short gaps of its own as it starts. A switch that had stopped forwarding
	// while its pod was away would make one of several seconds.
	const tolerableGap = 2 * time.Second
	near := startTraffic(s.web, s.cache)
	far := startTraffic(s.web, s.db)

	s.control.run("kubectl delete pods" + selector("ovs", s.east))
	s.waitReady("ovs", s.east)
	s.control.wait("plaitctl status --node east", "east is ready")
	s.control.wait("kubectl -n kube-system exec $(kubectl get pods -o name" + selector("ovs", s.east) +
		") -- ovs-vsctl get Open_vSwitch . other_config | grep -v flow-restore-wait")

	near.waitFlowing()
	far.waitFlowing()
	nearLoss := near.stopPings()
	farLoss := far.stopPings()
	s.t.Log("within the node:", nearLoss)
	s.t.Log("across nodes:", farLoss)
	if max(nearLoss.longestGap, farLoss.longestGap) > tolerableGap {
		s.t.Errorf("a gap is longer than %s", tolerableGap)
	}
	s.web.waitPage(s.db.addresses[0], webPort, s.db)
}

func (s *story) doctor() {
	s.control.wait("plaitctl doctor", "No fault found on 2 nodes")
	restarts := s.control.run("kubectl -n kube-system get pods -o jsonpath={..restartCount}")
	if restarts != "0 0 0 0" {
		s.t.Errorf("Plait's containers were restarted: %s", restarts)
	}
}

func (s *story) uninstall() {
	s.control.run("kubectl delete pods web cache db; kubectl apply -f deploy/uninstall.yaml")
	s.control.run("kubectl -n kube-system rollout status daemonset/plait")
	s.control.run("kubectl delete -f deploy/plait.yaml --cascade=foreground")
	if annotations := s.control.run("kubectl get nodes -o jsonpath={..annotations}"); strings.Contains(annotations, "plait") {
		s.t.Errorf("the Nodes still have: %s", annotations)
	}
	for _, g := range s.guests() {
		left := g.run(`{ ip -br link; ip route; ip -6 route; ip rule; nft list ruleset 2>&1
			find /etc /opt/cni /var/lib/cni/networks /var/lib/plait /run/plait ! -type d; } |
			grep -e plait -e ovs- -e _sys_ || true`)
		if left != "" {
			s.t.Errorf("%s still has:\n%s", g.name, left)
		}
		lab.Must(s.t, lab.Holds(g.run("nft list set inet host admins"), "198.51.100.0/24"))
	}
}
