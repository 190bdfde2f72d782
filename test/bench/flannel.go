package main

import (
	"fmt"
	"net/netip"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// lateJoins is how many Nodes join while a daemon is held still.
const lateJoins = 1000

// contender is Plait or flannel, on a node of its own.
type contender struct {
	name string
	node *lab.Node
	// start does not wait for anything. clear removes what the daemon has left.
	start func() *lab.Process
	clear func()

	cold, busy, catchUp, memory samples
	// switchMemory is that of OVS's two daemons, on Plait's node.
	switchMemory samples
}

// flannel runs the agent and a real flanneld in turn, among the same Nodes. Both are timed from
// outside, until the kernel has a route for each peer. That is the last step of either.
func (b *bench) flannel() {
	if !lab.HasFlanneld() {
		fmt.Println("Not measured: set FLANNELD to the path of a flanneld.")
		return
	}
	l := lab.New(b, lab.Spec{Kubernetes: true})
	east, west := l.AddNode("east"), l.AddBareNode("west")
	west.Address()
	linkToAPI(l, east)
	// The phantoms' subnets lie in the same network, which flannel needs to be told.
	config := lab.FlannelConfig{Network: netip.MustParsePrefix("10.0.0.0/8")}
	plait := &contender{name: "Plait", node: east}
	plait.start = func() *lab.Process {
		east.StartAgent()
		return east.Agent
	}
	plait.clear = func() { uninstall(east) }
	flannel := &contender{name: "flannel", node: west}
	flannel.start = func() *lab.Process { return west.StartFlanneld(config) }
	flannel.clear = func() { west.Run("ip link delete flannel.1") }

	l.Register(east.Member, west.Member)
	b.create(l, lab.Phantoms(0, peers), announceBoth)
	for range max(b.rounds/2, 1) {
		b.contend(l, plait)
		b.contend(l, flannel)
	}

	compare := func(measure, unit string, ours, theirs samples) (float64, float64) {
		c := contest{measure: measure, unit: unit, rival: "flannel"}
		c.plait = show(measure+": Plait", unit, ours)
		c.other = show(measure+": flannel", unit, theirs)
		b.report.contests = append(b.report.contests, c)
		return c.plait, c.other
	}
	const aim = 0.1
	ours, theirs := compare("Cold start among 5,000 Nodes", "ms", plait.cold, flannel.cold)
	b.report.ratioAtMost("cold start, ms, over flannel's", ours, theirs, aim)
	ours, theirs = compare("Processor time for that start", "ms", plait.busy, flannel.busy)
	b.report.ratio("processor time for that, ms, over flannel's", ours, theirs)
	ours, theirs = compare("Catching up on 1,000 joins", "ms", plait.catchUp, flannel.catchUp)
	b.report.ratioAtMost("catching up on 1,000 joins, ms, over flannel's", ours, theirs, aim)
	ours, theirs = compare("The daemon's peak memory among 6,000 Nodes, without OVS", "MiB", plait.memory, flannel.memory)
	b.report.ratio("peak memory, MiB, over flannel's", ours, theirs)
	withSwitch := ours + show("OVS's peak memory beside Plait", "MiB", plait.switchMemory)
	b.report.ratio("the same with OVS", withSwitch, theirs)
}

// announceBoth gives a Node what flannel and Plait each announce.
func announceBoth(m lab.Member, node *corev1.Node) {
	const prefix = "flannel.alpha.coreos.com/"
	octets := m.Address.As4()
	node.Annotations[prefix+"backend-type"] = "vxlan"
	node.Annotations[prefix+"backend-data"] = fmt.Sprintf(`{"VNI":1,"VtepMAC":"02:f1:00:00:%02x:%02x"}`, octets[2], octets[3])
	node.Annotations[prefix+"public-ip"] = m.Address.String()
	node.Annotations[prefix+"kube-subnet-manager"] = "true"
	node.Annotations[api.AnnotationTunnel] = "vxlan:4789"
	node.Annotations[api.AnnotationMTU] = "1450"
	node.Annotations[api.AnnotationSettings] = "phantom"
}

// contend runs one round. The processor time is the daemon's, and that of OVS where there is one.
func (b *bench) contend(l *lab.Lab, c *contender) {
	n := c.node
	b.quiet(n, l.API.Server)
	routes, switchBusy := b.routeCount(n), b.busy(n.Vswitchd, n.Database)
	var daemon *lab.Process
	c.cold = append(c.cold, timed(func() {
		daemon = c.start()
		b.awaitRoutes(n, routes+peers)
	}))
	b.quiet(n, daemon)
	c.busy = append(c.busy, b.busy(daemon, n.Vswitchd, n.Database)-switchBusy)

	// The API server makes Nodes more slowly than either follows them, so the daemon meets them all at once.
	joining := lab.Phantoms(peers, lateJoins)
	routes = b.routeCount(n)
	daemon.Signal(syscall.SIGSTOP)
	b.create(l, joining, announceBoth)
	b.quiet(n, l.API.Server)
	c.catchUp = append(c.catchUp, timed(func() {
		daemon.Signal(syscall.SIGCONT)
		b.awaitRoutes(n, routes+lateJoins)
	}))
	c.memory = append(c.memory, b.peakOf(daemon))
	if daemon == n.Agent {
		c.switchMemory = append(c.switchMemory, b.peakOf(n.Vswitchd)+b.peakOf(n.Database))
		b.verifyWire(n, flows.WireTunnel, peers+lateJoins+1)
	}

	daemon.Stop(syscall.SIGTERM)
	c.clear()
	for _, m := range joining {
		l.Unregister(m.Name)
	}
}

// routeCount is cheap enough to be polled.
func (b *bench) routeCount(n *lab.Node) int {
	text, err := n.ReadFile("/proc/thread-self/net/fib_triestat")
	lab.Must(b, err)
	return int(b.number(text, `(?s)Main:.*?Prefixes:\s+(\d+)`))
}

func (b *bench) awaitRoutes(n *lab.Node, count int) {
	const pollEvery = 5 * time.Millisecond
	deadline := time.Now().Add(lab.Patience())
	for b.routeCount(n) < count {
		lab.Must(b, lab.Expect(time.Now().Before(deadline), "%s has %d routes of %d", n.Name, b.routeCount(n), count))
		time.Sleep(pollEvery)
	}
}
