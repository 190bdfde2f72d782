package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

const stockBridge = `{"cniVersion": "1.0.0", "name": "stock", "plugins": [{"type": "bridge", "bridge": "cni0",
	"isDefaultGateway": true, "mtu": 1450,
	"ipam": {"type": "host-local", "ranges": [[{"subnet": "10.99.0.0/24"}]]}}]}`

// pods compares ADD with the reference plugins'. Both keep their leases on a real disk.
func (b *bench) pods() {
	l := lab.New(b, lab.Spec{})
	n := l.AddNode("east")
	n.Run("mkdir -p /var/lib/cni/networks; mount --bind %s /var/lib/cni/networks", lab.DiskDir(b))
	n.InstallPlugins("bridge", "host-local")
	l.Register(n.Member)
	n.StartAgent()
	n.WaitReady()
	b.add(n, stockBridge, 1) // its first ADD makes the bridge
	for _, target := range []struct {
		count int
		ratio float64
	}{{1, 0.8}, {110, 1}} {
		count := target.count
		var stock, plait samples
		for range max(b.rounds/2, 3*b.rounds/count) {
			stock, plait = append(stock, b.add(n, stockBridge, count)), append(plait, b.add(n, "", count))
		}
		name := fmt.Sprintf("ADD of %d at once", count)
		ours := show(name+": Plait", "ms", plait)
		theirs := show(name+": bridge with host-local", "ms", stock)
		b.report.ratioAtMost(name+", ms, over bridge with host-local", ours, theirs, target.ratio)
	}
}

// crowd measures what one more pod costs the agent, on a node with 50 pods and on one with 500.
func (b *bench) crowd() {
	l := lab.New(b, lab.Spec{Kubernetes: true})
	few, many := l.AddNode("east"), l.AddNode("west")
	many.Member.Subnets = []netip.Prefix{netip.MustParsePrefix("10.244.4.0/22")}
	l.Register(few.Member, many.Member)
	for n, count := range map[*lab.Node]int{few: 50, many: 500} {
		n.StartAgent()
		n.WaitPeers(1)
		var calls errgroup.Group
		calls.SetLimit(25)
		for i := range count {
			calls.Go(n.Sandbox(fmt.Sprint("resident-", i)).Add)
		}
		lab.Must(b, calls.Wait())
	}
	var amongFew, amongMany samples
	for range 3 * b.rounds {
		amongFew = append(amongFew, b.visit(few))
		amongMany = append(amongMany, b.visit(many))
	}
	show("ADD and DEL among 50 pods: the agent's processor time", "ms", amongFew)
	show("ADD and DEL among 500 pods: the agent's processor time", "ms", amongMany)
	// A median would leave out the rounds that pay for collecting the others' garbage.
	b.report.ratioAtMost("mean processor time for ADD and DEL, ms, 500 pods over 50", amongMany.mean(), amongFew.mean(), 1.5)
}

// visit adds a pod and deletes it, and returns the milliseconds of processor time that the agent needs for all that follows.
func (b *bench) visit(n *lab.Node) float64 {
	pod := n.Sandbox("visitor")
	defer pod.Destroy()
	settle := func() {
		lab.Eventually(b, "ovs-vswitchd has followed its database", func() error {
			numbers := strings.Fields(n.Vsctl("get Open_vSwitch . next_cfg cur_cfg"))
			return lab.Expect(numbers[0] == numbers[1], "it has %v", numbers)
		})
		b.awaitIdle(n.Agent)
	}
	settle()
	before := b.busy(n.Agent)
	lab.Must(b, pod.Add())
	settle()
	lab.Must(b, pod.Del())
	settle()
	return b.busy(n.Agent) - before
}

func (b *bench) add(n *lab.Node, conf string, count int) float64 {
	pods := make([]*lab.Pod, count)
	for i := range pods {
		pods[i] = n.Sandbox(fmt.Sprint("pod-", i))
		pods[i].Conf = conf
	}
	all := func(f func(*lab.Pod) error) {
		var calls sync.WaitGroup
		failures := make([]error, count)
		for i, pod := range pods {
			calls.Go(func() { failures[i] = f(pod) })
		}
		calls.Wait()
		lab.Must(b, errors.Join(failures...))
	}
	b.quiet(n)
	took := timed(func() { all((*lab.Pod).Add) })
	all(func(p *lab.Pod) error { defer p.Destroy(); return p.Del() })
	return took
}

// traffic compares the pipeline with flows that only forward.
func (b *bench) traffic() {
	l := lab.Start(b, lab.Spec{}, "east", "west")
	pods := []*lab.Pod{l.Nodes[0].Pod("web"), l.Nodes[1].Pod("db")}
	for _, pod := range pods {
		pod.Run("ip neighbour replace %s lladdr %s dev eth0", pod.Node.Gateways()[0], flows.GatewayMAC())
	}
	withPeers := func(count int) float64 {
		l.Replace(append(lab.Phantoms(0, count-1), l.Nodes[0].Member, l.Nodes[1].Member)...)
		for _, n := range l.Nodes {
			n.RestartAgent(syscall.SIGTERM)
			n.WaitPeers(count)
		}
		return b.throughput(pods[0], pods[1])
	}
	var bare, few, many samples
	for range b.rounds {
		many, few = append(many, withPeers(peers)), append(few, withPeers(2))
		for i, pod := range pods {
			pod.Node.Agent.Stop(syscall.SIGTERM)
			const forward = `in_port=%[1]s,actions=set_field:%[2]s->tun_dst,set_field:1->tun_id,output:%[3]s
				in_port=%[3]s,actions=set_field:%[4]s->eth_dst,output:%[1]s`
			text := fmt.Sprintf(forward, pod.Link(), l.Nodes[1-i].Member.Address, api.Tunnel, flows.PodMAC(pod.Addresses[0]))
			_, err := pod.Node.Feed(text, "ovs-ofctl", "-O", "OpenFlow13", "replace-flows", api.Bridge, "-")
			lab.Must(b, err)
		}
		bare = append(bare, b.throughput(pods[0], pods[1]))
	}
	plait := show("TCP between nodes: Plait with 2 peers", "Mbit/s", few)
	ceiling := show("TCP between nodes: bare forwarding flows", "Mbit/s", bare)
	b.report.atLeast("TCP, times bare forwarding flows", plait/ceiling, 0.8)
	crowded := show("TCP between nodes: Plait with 5,000 peers", "Mbit/s", many)
	b.report.atLeast("TCP with 5,000 peers, times the same with 2", crowded/plait, 1)

	withPeers(2)
	first, last := lab.CachedFlows(pods[0], pods[1], 10), lab.CachedFlows(pods[0], pods[1], 1000)
	show("datapath flows after 10 connections", "", samples{float64(first)})
	show("datapath flows after 1,000 more", "", samples{float64(last)})
	b.report.atMost("datapath flows that 1,000 connections add", float64(max(last-first, 0)), 0)
}

// throughput sends for two seconds, and returns the megabits per second that arrive.
func (b *bench) throughput(from, to *lab.Pod) float64 {
	from.WaitPing(to.Addresses[0])
	b.quiet(from.Node, to.Node.Agent, to.Node.Vswitchd)
	var listener net.Listener
	lab.Must(b, to.Do(func() (err error) {
		listener, err = net.Listen("tcp4", ":0")
		return err
	}))
	defer listener.Close()
	sender, err := from.Dial("tcp", 0, netip.AddrPortFrom(to.Addresses[0], listener.Addr().(*net.TCPAddr).AddrPort().Port()))
	lab.Must(b, err)
	defer sender.Close()
	receiver, err := lab.Accept(listener)
	lab.Must(b, err)
	defer receiver.Close()
	go func() {
		for block, err := strings.Repeat("x", 128<<10), error(nil); err == nil; {
			_, err = io.WriteString(sender, block)
		}
	}()
	const span = 2 * time.Second
	lab.Must(b, receiver.SetDeadline(time.Now().Add(span)))
	size, _ := io.Copy(io.Discard, receiver)
	return float64(size) * 8 / 1e6 / span.Seconds()
}
