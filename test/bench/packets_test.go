//go:build bench

package main

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// TestPackets needs the kernel datapath. It is a test so that test/kernel/run.sh can take it into QEMU.
func TestPackets(t *testing.T) {
	b := &bench{Script: new(lab.Script), rounds: 9}
	if b.Run(b.packets) != 0 {
		t.Fail()
	}
	b.report.summarise()
}

// packets measures TCP between pods on two nodes: over Plait in five ways, and each time over a Linux bridge too.
func (b *bench) packets() {
	unit := "µs"
	if os.Getenv("PLAIT_LAB_ICOUNT") != "" {
		// The guest's clock advances by a nanosecond with each instruction.
		unit = "kinsn"
		fmt.Println("These are thousands of instructions on QEMU's emulated processor, and not times.")
	}
	baseline := b.linuxBridge()
	l := lab.Start(b, lab.Spec{Kubernetes: true}, "east", "west")
	east, west := l.Nodes[0], l.Nodes[1]
	measure := func(name string, c *circuit) {
		// The API server is never idle, and shares the processor.
		l.API.Server.Signal(syscall.SIGSTOP)
		defer l.API.Server.Signal(syscall.SIGCONT)
		b.compareCircuits(name, unit, c, baseline)
		describeDatapath(name, east, c)
	}
	between := func(name string) *circuit {
		return b.newCircuit(b.barePod(l, east, "client-"+name), b.barePod(l, west, "server-"+name))
	}

	measure(plainCase, between("plain"))

	guarded := between("policy")
	b.isolate(l, "policy")
	measure("under policy", guarded)
	l.API.Policy("default/client", "")
	l.API.Policy("default/server", "")

	served := between("service")
	served.target = l.API.Expose("server", "Cluster", west, served.server.Addresses).ClusterIPs[0]
	b.awaitFlows(east, flows.KindService, served.target.Addr())
	measure("through a Service", served)

	for _, path := range []struct{ name, flag, via string }{
		{"with direct routing", "--direct-routing", api.PathDirect},
		{"encrypted", "--encryption=wireguard", api.PathWireGuard},
	} {
		east.RestartAgent(syscall.SIGTERM, path.flag)
		west.RestartAgent(syscall.SIGTERM, path.flag)
		l.WaitPaths(path.via)
		measure(path.name, between(path.via))
	}
}

// plainCase is the one that has a target.
const plainCase = "plain"

func (b *bench) compareCircuits(name, unit string, plait, baseline *circuit) {
	for _, w := range workloads {
		var ours, theirs samples
		for range b.rounds {
			ours = append(ours, b.cost(plait, w))
			theirs = append(theirs, b.cost(baseline, w))
		}
		measure := w.name + ", " + name
		result := show(measure+": Plait", unit, ours)
		floor := show(measure+": Linux bridge", unit, theirs)
		line := fmt.Sprintf("%s, %s, over a Linux bridge", measure, unit)
		if name == plainCase {
			b.report.ratioAtMost(line, result, floor, 1.25)
		} else {
			b.report.ratio(line, result, floor)
		}
	}
}

// linuxBridge sets up two nodes as flannel does. The pods are on a bridge, the host routes
// from there into a VXLAN device, and a rule that masquerades other traffic turns conntrack on.
func (b *bench) linuxBridge() *circuit {
	const (
		conf = `{"cniVersion": "1.0.0", "name": "stock", "plugins": [{"type": "bridge", "isDefaultGateway": true, "mtu": 1450,
			"ipam": {"type": "host-local", "ranges": [[{"subnet": "%s"}]]}}]}`
		network = `sysctl -qw net.ipv4.ip_forward=1
			ip link add vxlan0 address 02:00:00:00:04:0%[1]d up \
				type vxlan id 1 dstport 4789 local %[2]s dev eth0 nolearning noudpcsum
			ip neighbour add %[5]s lladdr 02:00:00:00:04:0%[3]d dev vxlan0
			bridge fdb add 02:00:00:00:04:0%[3]d dev vxlan0 dst %[4]s
			ip route add %[6]s via %[5]s dev vxlan0 onlink
			nft 'table ip nat { chain out { type nat hook postrouting priority srcnat;
				ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 masquerade; }; }'`
	)
	l := lab.New(b, lab.Spec{})
	nodes := []*lab.Node{l.AddBareNode("north"), l.AddBareNode("south")}
	var pods []*lab.Pod
	for i, n := range nodes {
		peer := nodes[1-i].Member
		n.Address()
		n.Run(network, i, n.Member.Address, 1-i, peer.Address, peer.Subnets[0].Addr(), peer.Subnets[0])
		n.InstallPlugins("bridge", "host-local")
		pod := n.Sandbox("pod")
		pod.Conf = fmt.Sprintf(conf, n.Member.Subnets[0])
		lab.Must(b, pod.Add())
		pods = append(pods, pod)
	}
	return b.newCircuit(pods[0], pods[1])
}

// barePod starts a pod in which nothing listens. Its label "app" has its name.
func (b *bench) barePod(l *lab.Lab, n *lab.Node, name string) *lab.Pod {
	full := "default/" + name
	lab.Must(b, l.API.PodObject(full, n.Name, map[string]string{"app": name}))
	pod := n.Sandbox(full)
	lab.Must(b, pod.Add())
	lab.Must(b, l.API.PodStatus(full, pod.Addresses...))
	return pod
}

// isolate lets a client call its server alone, and that server admit this client alone.
func (b *bench) isolate(l *lab.Lab, name string) {
	const spec = `{podSelector: {matchLabels: {app: %s}}, policyTypes: [Ingress, Egress],
		%s: [{%s: [{podSelector: {matchLabels: {app: %s}}}], ports: [{port: %d}]}]}`
	client, server := "client-"+name, "server-"+name
	l.API.Policy("default/client", fmt.Sprintf(spec, client, "egress", "to", server, lab.EchoPort))
	l.API.Policy("default/server", fmt.Sprintf(spec, server, "ingress", "from", client, lab.EchoPort))
	for i, n := range l.Nodes {
		b.awaitFlows(n, flows.KindPolicy, l.Nodes[1-i].Member.Subnets[0].Addr())
	}
}

// awaitFlows waits for a flow of some kind that names an address in the same /24.
func (b *bench) awaitFlows(n *lab.Node, kind flows.Kind, addr netip.Addr) {
	network := addr.String()[:strings.LastIndex(addr.String(), ".")+1]
	lab.Eventually(b, "the switch has flows for "+network, func() error {
		for _, flow := range heldFlows(n) {
			if flows.KindOf(flow.Cookie) == kind && strings.Contains(flow.String(), network) {
				return nil
			}
		}
		return errors.New("it has none")
	})
}

var masks = regexp.MustCompile(`masks: .*`)

// describeDatapath prints the kernel's flows for the client's packets, and how many masks a lookup tries.
func describeDatapath(name string, n *lab.Node, c *circuit) {
	fmt.Printf("%s: %s\n", name, masks.FindString(n.Run("ovs-appctl dpctl/show")))
	for flow := range strings.Lines(n.Run("ovs-appctl dpctl/dump-flows --names")) {
		if strings.Contains(flow, "in_port("+c.client.Link()+")") && strings.Contains(flow, "eth_type(0x0800)") {
			fmt.Println("    " + strings.TrimSpace(flow))
		}
	}
}
