package e2e

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// startConfigured starts a cluster whose agents follow a settings file, with the same text on each node.
func startConfigured(t *testing.T, spec lab.Spec, settings string, names ...string) *lab.Lab {
	t.Helper()
	spec.Flags = append(spec.Flags, "--config", settingsFile)
	l := lab.New(t, spec)
	for _, name := range names {
		n := l.AddNode(name)
		l.Register(n.Member)
		configure(n, settings)
	}
	for _, n := range l.Nodes {
		n.StartAgent()
	}
	for _, n := range l.Nodes {
		n.WaitPeers((len(names) - 1) * len(n.Member.Subnets))
	}
	return l
}

func waitTunnels(n *lab.Node, tunnels ...string) {
	n.WaitStatus(fmt.Sprint("has the tunnels ", tunnels), func(s api.Status) error {
		return lab.Expect(slices.Equal(slices.Sorted(slices.Values(s.Tunnels)), tunnels), "it has %s", s.Tunnels)
	})
}

// traffic is pings and TCP streams that go on while something changes.
type traffic struct {
	t       *testing.T
	floods  map[string]*lab.Flood
	streams []*lab.Stream
}

func newTraffic(t *testing.T) *traffic { return &traffic{t: t, floods: map[string]*lab.Flood{}} }

func (tr *traffic) between(from *lab.Pod, to netip.Addr, services ...netip.AddrPort) {
	tr.t.Helper()
	tr.floods[fmt.Sprint(from.Name, " to ", to)] = from.Flood(to)
	for _, target := range append(services, lab.Echo(to)) {
		from.Call(target)
		tr.streams = append(tr.streams, from.Stream(target))
	}
}

// mustHaveSurvived stops it. The userspace datapath may lose a tunnel packet whenever a link or a route changes.
func (tr *traffic) mustHaveSurvived() {
	tr.t.Helper()
	for _, stream := range tr.streams {
		if err := stream.Stop(); err != nil {
			tr.t.Error(err)
		}
	}
	for name, flood := range tr.floods {
		loss := flood.Stop()
		tr.t.Logf("%s: %+v", name, loss)
		if loss.Lost > 0 && lab.KernelDatapath() {
			tr.t.Errorf("%s lost pings", name)
		}
	}
}

// way is the settings that decide a path.
type way struct {
	tunnel          string
	port            int
	encrypt, direct bool
}

func (w way) settings() string {
	encryption := "none"
	if w.encrypt {
		encryption = "wireguard"
	}
	return fmt.Sprintf("{tunnel: %s, tunnelPort: %d, encryption: %s, directRouting: %t}", w.tunnel, w.port, encryption, w.direct)
}

func (w way) tunnelName() string { return fmt.Sprintf("%s:%d", w.tunnel, w.port) }

// via is the path between two nodes that both have these settings. The userspace datapath refuses to encrypt.
func (w way) via() (via, change string) {
	via = w.tunnelName()
	if w.direct {
		via = api.PathDirect
	}
	switch {
	case w.encrypt && lab.KernelDatapath():
		return api.PathWireGuard, ""
	case w.encrypt:
		return via, "this node cannot encrypt"
	}
	return via, ""
}

// walk returns ways that each change the tunnel, and encryption or direct routing. Every such pair of settings comes up.
func walk(random *rand.Rand, from way) (ways []way) {
	tunnels := []way{
		{tunnel: "gre"},
		{tunnel: "geneve", port: 6081},
		{tunnel: "vxlan", port: 7000},
		{tunnel: "geneve", port: 7001},
	}
	random.Shuffle(len(tunnels), func(i, j int) { tunnels[i], tunnels[j] = tunnels[j], tunnels[i] })
	encryptionFirst := random.IntN(2) == 0
	for i, next := range append(tunnels, from) {
		next.encrypt, next.direct = from.encrypt, from.direct
		switch {
		case i == len(tunnels):
			// The last step changes the tunnel alone, with nothing to hide a fault.
		case (i%2 == 0) == encryptionFirst:
			next.encrypt = !next.encrypt
		default:
			next.direct = !next.direct
		}
		ways = append(ways, next)
		from = next
	}
	return ways
}

// a ── east ═╗
// b ── west ═╬═ each pod calls the next, directly and through a Service
// c ── north ╝
func TestTrafficSurvivesAWalkOverTunnelsEncryptionAndDirectRouting(t *testing.T) {
	t.Parallel()
	random := lab.Random(t)
	first := way{tunnel: "vxlan", port: 4789}
	l := startConfigured(t, lab.Spec{Kubernetes: true, Families: lab.DualStack}, first.settings(), "east", "west", "north")
	pods := []*lab.Pod{l.Nodes[0].Pod("a"), l.Nodes[1].Pod("b"), l.Nodes[2].Pod("c")}
	tr := newTraffic(t)
	for i, pod := range pods {
		next, family := pods[(i+1)%len(pods)], i%2
		service := l.API.Expose(next.Name, "Cluster", next.Node, next.Addresses)
		pod.Node.WaitService(next.Name, hasEndpoints)
		tr.between(pod, next.Addresses[family], service.ClusterIPs[1-family])
	}

	for _, w := range walk(random, first) {
		t.Log("moving to", w.settings())
		for _, i := range random.Perm(len(l.Nodes)) {
			n, other := l.Nodes[i], l.Nodes[random.IntN(len(l.Nodes))]
			switch random.IntN(4) {
			case 0:
				t.Log(n.Name, "changes, and the next does at once")
				configure(n, w.settings())
			case 1:
				t.Log(n.Name, "changes, and", other.Name, "is killed as it does")
				configure(n, w.settings())
				other.RestartAgent(syscall.SIGKILL)
			case 2:
				t.Log(n.Name, "changes while", other.Name, "has no agent")
				other.Agent.Stop(syscall.SIGTERM)
				configure(n, w.settings())
				if other != n {
					waitOwnTunnel(l, n, w)
				}
				other.StartAgent()
				other.WaitReady()
			default:
				t.Log(n.Name, "changes, and the others follow as far as they can")
				configure(n, w.settings())
				waitOwnTunnel(l, n, w)
			}
		}
		via, change := w.via()
		for i, n := range l.Nodes {
			waitTunnels(n, w.tunnelName())
			n.WaitPath(l.Nodes[(i+1)%3].Name, via, change)
			n.WaitPath(l.Nodes[(i+2)%3].Name, via, change)
		}
	}
	tr.mustHaveSurvived()

	t.Log("nothing is left of the ways that are no longer used")
	for _, n := range l.Nodes {
		lab.Eventually(t, n.Name+" is as it began", func() error {
			return errors.Join(
				lacks(n.Run("ip -br link"), api.Direct, api.Encrypted, api.WireGuard, "genev_sys", "vxlan_sys_7000"),
				lacks(n.Run("ip route; ip -6 route"), " mtu "),
				lacks(n.Run("nft list tables; ls /var/lib/plait"), "netdev plait", "wireguard"),
				lacks(fmt.Sprint(l.API.Node(n.Name).Annotations), api.AnnotationPaths))
		})
	}
}

func hasEndpoints(s api.Service) error {
	empty := slices.ContainsFunc(s.Frontends, func(f api.Frontend) bool { return len(f.Backends.Endpoints) == 0 })
	return lab.Expect(len(s.Frontends) > 0 && !empty, "it has the frontends %v", s.Frontends)
}

func waitOwnTunnel(l *lab.Lab, n *lab.Node, w way) {
	n.WaitStatus("announces its tunnel", func(api.Status) error {
		announced := l.API.Node(n.Name).Annotations[api.AnnotationTunnel]
		return lab.Expect(announced == w.tunnelName(), "it announces %s", announced)
	})
}

// lacks returns an error if text holds any of parts.
func lacks(text string, parts ...string) (err error) {
	for _, part := range parts {
		err = errors.Join(err, lab.Expect(lab.Holds(text, part) != nil, "%q is in %q", part, text))
	}
	return err
}

func TestNoTunnelSettingSplitsTheCluster(t *testing.T) {
	t.Parallel()
	l := startConfigured(t, lab.Spec{Kubernetes: true}, "tunnelPort: 7000", "east", "west")
	east, west := l.Nodes[0], l.Nodes[1]
	web, db := east.Pod("web"), west.Pod("db")

	t.Log("a node joins with another tunnel")
	north := l.AddNode("north")
	l.Register(north.Member)
	configure(north, "tunnel: gre")
	north.StartAgent()
	north.WaitReady()
	cache := north.Pod("cache")
	east.WaitPath("north", "gre:0", "it has the tunnel gre:0")
	north.WaitPath("east", "vxlan:7000", "it has the tunnel vxlan:7000")
	cache.MustReach(web.Addresses[0], db.Addresses[0])

	t.Log("another type cannot have the port that is in use")
	configure(east, "{tunnel: geneve, tunnelPort: 7000}")
	if s := east.WaitWarning("geneve:7000 cannot be opened", "move to another port first"); !s.Ready || s.Tunnel != "vxlan" {
		t.Errorf("the tunnel is %s, and the agent says %q", s.Tunnel, s.Reason)
	}
	web.MustReach(db.Addresses[0], cache.Addresses[0])

	t.Log("a tunnel closes when the last node that needs it leaves")
	l.Unregister("north")
	waitTunnels(east, "vxlan:7000")

	t.Log("a peer that cannot open the new tunnel goes on with the old")
	west.Run("ip link add other type vxlan id 9 dstport 7001")
	configure(east, "tunnelPort: 7001")
	west.WaitWarning("vxlan:7001 cannot be opened", "device other")
	west.WaitPath("east", "vxlan:7000", "moving to its tunnel vxlan:7001")
	web.MustReach(db.Addresses[0])
	west.Run("ip link delete other")
	west.WaitPath("east", "vxlan:7001", "it has the tunnel")
	web.MustReach(db.Addresses[0])

	t.Log("once confirmed, another type gets the port by a detour")
	tr := newTraffic(t)
	tr.between(web, db.Addresses[0])
	for _, n := range l.Nodes {
		configure(n, "{tunnel: geneve, tunnelPort: 7000, confirm: [tunnel=geneve]}")
	}
	waitTunnels(east, "geneve:7000")
	waitTunnels(west, "geneve:7000")
	tr.mustHaveSurvived()
}

func TestTrafficChangesItsTunnelAsTheNodesFileSays(t *testing.T) {
	l, web, db := pair(t, lab.Spec{IPv6Underlay: true})
	tr := newTraffic(t)
	tr.between(web, db.Addresses[0])
	list := func(tunnels ...string) {
		for _, n := range l.Nodes {
			n.Member.Tunnels = tunnels
			l.Register(n.Member)
		}
	}
	list("vxlan", "gre")
	for _, n := range l.Nodes {
		lab.Eventually(t, "the new port works", func() error {
			return lab.Holds(n.Ofctl("--names dump-flows", "table=0"), api.Tunnel+"2")
		})
	}
	list("gre", "vxlan")
	l.WaitPaths("gre:0")
	list("gre")
	for _, n := range l.Nodes {
		waitTunnels(n, "gre:0")
	}
	l.Nodes[0].RestartAgent(syscall.SIGKILL)
	wire := l.Underlay.Tap(l.Nodes[0].Port("eth0"))
	tr.mustHaveSurvived()
	packets := unwrap(wire.Frames())
	if len(packets) == 0 || slices.ContainsFunc(packets, func(p tunnelled) bool { return p.kind != "gre" }) {
		t.Errorf("of %d tunnel packets, not all are GRE", len(packets))
	}
}
