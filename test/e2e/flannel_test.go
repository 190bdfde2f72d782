package e2e

import (
	"errors"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

const fromFlannel = "--migrate-from=flannel"

// flannelState lists all of a node that flannel has a part in.
func flannelState(n *lab.Node) string {
	return n.Run(`ip -brief link | cut -d' ' -f1; ip -4 route; ip -6 route | grep -v ^fe80; ls /etc/cni/net.d; nft list tables
		for program in iptables-nft ip6tables-nft iptables-legacy ip6tables-legacy; do
			$program-save | grep -v '^#' | sed 's/ \[.*\]$//'
		done`)
}

func mustBeCleanOfFlannel(t *testing.T, n *lab.Node) {
	t.Helper()
	for line := range strings.Lines(flannelState(n)) {
		if strings.Contains(strings.ToLower(line), "flannel") || strings.Contains(line, "cni0") {
			t.Errorf("%s still has: %s", n.Name, line)
		}
	}
}

// mustTalk has two pods call each other, and each node call the other's pod, at full size and under their own addresses.
func mustTalk(t *testing.T, a, b *lab.Pod) {
	t.Helper()
	// flannel carries IPv6 over IPv6, whose header is longer.
	fullSize := []int{1450, 1430}
	for _, c := range []struct{ from, to *lab.Pod }{{a, b}, {b, a}} {
		from, host := c.from, c.from.Node
		from.MustReach(c.to.Addresses...)
		host.MustReach(c.to.Addresses...)
		for i, addr := range c.to.Addresses {
			if seen := from.Call(lab.Echo(addr)).Client; seen != from.Addresses[i] {
				t.Errorf("%s sees %s as %s", c.to.Name, from, seen)
			}
			if seen := host.Call(lab.Echo(addr)).Client; !host.Member.Subnets[i].Contains(seen) {
				t.Errorf("%s sees %s as %s, which is not in its subnet", c.to.Name, host.Name, seen)
			}
			lab.Must(t, errors.Join(from.Ping(addr, fullSize[i]), host.Ping(addr, fullSize[i])))
		}
	}
}

func waitNoWarnings(n *lab.Node) api.Status {
	return n.WaitStatus("is ready without a warning", func(s api.Status) error {
		return lab.Expect(s.Ready && len(s.Warnings) == 0, "%s %q", s.Reason, s.Warnings)
	})
}

func waitPath(t *testing.T, from, to *lab.Node, flannel bool) {
	t.Helper()
	lab.Eventually(t, from.Name+" changes its path to "+to.Name, func() error {
		nodes, err := from.Client.Nodes(lab.Context(t))
		for _, node := range nodes {
			if node.Name == to.Name && len(node.Paths) > 0 && (node.Paths[0].Via == api.PathFlannel) == flannel {
				return nil
			}
		}
		return errors.Join(err, errors.New("it has the old one"))
	})
}

// east moves, then west, and then east goes back. flannel uses iptables on east, and nftables on west.
//
//	web ── east ══ flannel's VXLAN, or Plait's ══ west ── db
func TestTrafficGoesOnWhileNodesMoveFromFlannel(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true, Families: lab.DualStack, ProbePeers: true, Flags: []string{fromFlannel}})
	east, west := l.AddNode("east"), l.AddNode("west")
	l.Register(east.Member, west.Member)
	eastFlannel := east.StartFlannel(lab.FlannelConfig{})
	westFlannel := west.StartFlannel(lab.FlannelConfig{NFTables: true})
	eastFlannel.WaitRoutes(west)
	web := eastFlannel.Pod("web")

	// An older release has left rules on east, in the other backend and beside someone else's.
	east.WriteFile("/etc/cni/net.d/99-other.conf", `{"type": "bridge"}`)
	east.WriteFile("/etc/cni/net.d/05-old.conf", `{"type": "flannel"}`)
	east.Run(`iptables-legacy -t nat -A POSTROUTING ! -d 10.244.0.0/16 -m comment --comment "flanneld masq" -j MASQUERADE
		ip6tables-legacy -A FORWARD -s fd00:244::/48 -m comment --comment "flanneld forward" -j ACCEPT
		iptables-legacy -t nat -A POSTROUTING -s 172.17.0.0/16 -m comment --comment "other masq" -j MASQUERADE
		ip link add other.1 type vxlan id 7 dstport 9999; nft add table ip other`)

	t.Log("east moves while web still runs")
	eastFlannel.Stop()
	east.StartAgent()
	east.WaitReady()
	mustBeCleanOfFlannel(t, east)
	lab.Must(t, lab.Holds(flannelState(east), "99-other.conf", `"other masq"`, "other.1", "table ip other"))
	east.WaitWarning("1 pod", "recreate")
	if log := east.Agent.Log(); strings.Contains(log, "TunnelRefused") {
		t.Errorf("the agent complains of the devices that it was about to remove:\n%s", log)
	}
	east.RestartAgent(syscall.SIGKILL)
	east.WaitWarning("1 pod", "recreate")
	web.Vanish()
	waitNoWarnings(east)

	// west has no pod yet, and so no gateway.
	lab.Eventually(t, "west answers east's probe", func() error {
		return lab.Expect(!strings.Contains(metrics(east), `plait_peer_probes_total{result="answered"} 0`), "none is answered")
	})
	web = east.Pod("web")
	db := westFlannel.Pod("db")
	waitPath(t, east, west, true)
	mustTalk(t, web, db)
	var streams []*lab.Stream
	for _, addr := range db.Addresses {
		streams = append(streams, web.Stream(lab.Echo(addr)))
	}
	east.RestartAgent(syscall.SIGTERM)
	for _, stream := range streams {
		lab.Must(t, stream.Stop())
	}

	t.Log("west is drained, and moves")
	lab.Must(t, db.Del())
	westFlannel.Stop()
	west.StartAgent()
	waitNoWarnings(west)
	mustBeCleanOfFlannel(t, west)
	db = west.Pod("db")
	waitPath(t, east, west, false)
	mustTalk(t, web, db)
	for _, n := range l.Nodes {
		if repairs := n.Status().Counters.Repairs; repairs != 0 {
			t.Errorf("%s counted %d repairs where nobody interfered", n.Name, repairs)
		}
	}

	t.Log("east goes back")
	lab.Must(t, web.Del())
	east.Agent.Stop(syscall.SIGTERM)
	_, err := east.Try(lab.Program("plaitd"), "uninstall", "--node-name", east.Name, "--kubeconfig", east.Kubeconfig)
	lab.Must(t, err)
	eastFlannel = east.StartFlannel(lab.FlannelConfig{})
	waitPath(t, west, east, true)
	mustTalk(t, eastFlannel.Pod("web"), db)
}

// Each case has a node of its own, beside west, which runs flannel with its defaults.
func TestANodeThatCannotLeaveFlannelIsLeftAlone(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	west := l.AddNode("west")
	l.Register(west.Member)
	west.StartFlannel(lab.FlannelConfig{}).Stop()
	annotate := func(n *lab.Node, key, value string) {
		l.API.Patch("/api/v1/nodes/"+n.Name, `{"metadata": {"annotations": {"flannel.alpha.coreos.com/%s": %s}}}`, key, value)
	}
	for _, c := range []struct {
		name   string
		config lab.FlannelConfig
		// prepare follows flannel's start.
		prepare func(*lab.Node)
		flags   []string
		cause   string
	}{
		{name: "backend", config: lab.FlannelConfig{HostGateway: true}, cause: `the backend "host-gw"`},
		{name: "vni", config: lab.FlannelConfig{VNI: 2}, cause: "the VNI 2"},
		{name: "port", config: lab.FlannelConfig{Port: 4790}, cause: "UDP port 4790"},
		{name: "gbp", config: lab.FlannelConfig{GBP: true}, cause: "GBP"},
		{name: "direct", config: lab.FlannelConfig{DirectRouting: true}, cause: "DirectRouting"},
		{name: "public", prepare: func(n *lab.Node) { annotate(n, "public-ip", `"192.0.2.99"`) }, cause: "address 192.0.2.99"},
		{name: "etcd", prepare: func(n *lab.Node) { annotate(n, "backend-type", "null") }, cause: "lacks flannel's annotations"},
		{name: "underlay", flags: []string{"--underlay=missing0"}, cause: "fits the underlay setting"},
		{name: "database", flags: []string{"--ovs-run-dir=/run/nowhere"}, cause: "/run/nowhere"},
		{name: "off", flags: []string{"--migrate-from=none"}, cause: "migrateFrom: flannel"},
		{name: "peer", prepare: func(*lab.Node) { annotate(west, "backend-type", `"udp"`) }, cause: `west has the backend "udp"`},
	} {
		n := l.AddNode(c.name)
		l.Register(n.Member)
		// flannel takes no notice of a peer with another backend.
		if c.config.HostGateway {
			annotate(west, "backend-type", `"host-gw"`)
		}
		flannel := n.StartFlannel(c.config)
		flannel.WaitRoutes(west)
		flannel.Pod("web")
		flannel.Stop()
		annotate(west, "backend-type", `"vxlan"`)
		if c.prepare != nil {
			c.prepare(n)
		}
		before := flannelState(n)
		n.StartAgent(append([]string{fromFlannel}, c.flags...)...)
		n.WaitUnready(c.cause)
		// The log names a cause once it has lasted.
		n.WaitLog("not ready", strings.Split(c.cause, `"`)[0])
		n.Agent.Stop(syscall.SIGTERM)
		if diff := cmp.Diff(before, flannelState(n)); diff != "" {
			t.Errorf("%s: the node differs (-before +after):\n%s", c.name, diff)
		}
		if tunnel := l.API.Node(n.Name).Annotations[api.AnnotationTunnel]; tunnel != "" {
			t.Errorf("%s: the Node announces the tunnel %s", c.name, tunnel)
		}
		l.Unregister(n.Name)
	}
}

func TestANodeThatHasLeftFlannelOnlyWarnsOfIt(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true, Flags: []string{fromFlannel}})
	east := l.AddNode("east")
	l.Register(east.Member)
	// This cni0 is another network's.
	east.Run("ip link add cni0 type bridge; ip address add 10.85.0.1/16 dev cni0")
	east.StartAgent()
	waitNoWarnings(east)

	t.Log("a peer that runs flannel cannot reach a node which never has")
	west := l.AddNode("west")
	l.Register(west.Member)
	west.StartFlannel(lab.FlannelConfig{}).Stop()
	east.WaitWarning("lacks flannel's annotations", "west")
	east.RestartAgent(syscall.SIGKILL)
	east.WaitWarning("lacks flannel's annotations", "west")
	east.Pod("web").MustReach(l.Underlay.Addresses[0])
	l.Unregister(west.Name)
	waitNoWarnings(east)

	t.Log("flannel's device comes back, as it does while flanneld runs")
	east.Run("ip link add flannel.1 type vxlan id 1 dstport 8472")
	east.WaitWarning("flanneld", "flannel.1")
	l.API.WaitEvent(east.Name, "Repaired", "flannel.1")
	east.WaitReady()
	east.Run("test ! -e /sys/class/net/flannel.1; test -e /sys/class/net/cni0")
}
