package main

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// routing is one side of the comparison. Both sides have the same peers, which are on the node's link and offer a MAC.
type routing struct {
	flag string
	// via and wire are what the paths must come to.
	via  string
	wire flows.Wire

	reachable, settled, lone, memory samples
}

func routings() (off, on *routing) {
	off = &routing{flag: "--direct-routing=false", via: "vxlan:4789", wire: flows.WireTunnel}
	on = &routing{flag: "--direct-routing=true", via: api.PathDirect, wire: flows.WireDirect}
	return off, on
}

// direct measures joins and memory with direct routing on, beside the same with it off.
func (b *bench) direct() {
	b.directFromFile()
	b.directFromAPI()
}

// directFromFile has all peers become known at one moment. They are reachable by the tunnel after the
// first bundle, and each moves to the link once it has answered there.
func (b *bench) directFromFile() {
	l, n := b.nodeOnPhantomsLink(lab.Spec{Flags: debug})
	members := offering(lab.Phantoms(0, peers))
	off, on := routings()
	for range b.rounds {
		for _, r := range []*routing{off, on} {
			l.Replace(n.Member)
			n.StartAgent(r.flag)
			n.WaitPeers(0)
			offset := len(n.Agent.Log())
			took := b.join(n, peers, func() { l.Replace(append(slices.Clone(members), n.Member)...) })
			first := b.logged(n, offset, peersCommitted(peers))
			last := b.awaitPaths(n, r, peers)
			r.reachable = append(r.reachable, took)
			r.settled = append(r.settled, took+milliseconds(last.Sub(first)))
			r.memory = append(r.memory, b.peak(n))
			uninstall(n)
		}
	}
	compare("5,000 joins, until reachable", "ms", off.reachable, on.reachable)
	compare("5,000 joins, until on the final path", "ms", off.settled, on.settled)
	compare("5,000 from a nodes file, peak memory", "MiB", off.memory, on.memory)
}

// directFromAPI starts an agent among 5,000 Nodes, and then has one more join.
func (b *bench) directFromAPI() {
	l, n := b.nodeOnPhantomsLink(lab.Spec{Kubernetes: true, Flags: debug})
	members := offering(lab.Phantoms(0, peers+1))
	joining := members[peers]
	l.Register(n.Member)
	b.announce(l, members[:peers]...)
	off, on := routings()
	for range b.rounds {
		for _, r := range []*routing{off, on} {
			b.quiet(n, l.API.Server)
			began := time.Now()
			n.StartAgent(r.flag)
			first := b.logged(n, 0, peersCommitted(peers))
			last := b.awaitPaths(n, r, peers)
			r.reachable = append(r.reachable, milliseconds(first.Sub(began)))
			r.settled = append(r.settled, milliseconds(last.Sub(began)))
			r.memory = append(r.memory, b.peak(n))

			r.lone = append(r.lone, b.join(n, peers+1, func() { b.announce(l, joining) }))
			b.awaitPaths(n, r, peers+1)
			uninstall(n)
			l.Unregister(joining.Name)
		}
	}
	compare("cold start, until reachable", "ms", off.reachable, on.reachable)
	compare("cold start, until on the final path", "ms", off.settled, on.settled)
	compare("cold start, peak memory", "MiB", off.memory, on.memory)
	compare("one join among 5,000, until reachable", "ms", off.lone, on.lone)
}

func compare(name, unit string, off, on samples) {
	without := show(name+": direct routing off", unit, off)
	with := show(name+": direct routing on", unit, on)
	show(name+": on, times off", "", samples{with / without})
}

func peersCommitted(count int) string { return fmt.Sprintf(`committed a bundle.*"peers": %d\}`, count) }

// uninstall ends the agent, and leaves nothing for the next to take over.
func uninstall(n *lab.Node) {
	n.Agent.Stop(syscall.SIGTERM)
	n.Run("env -u KUBECONFIG %s uninstall", lab.Program("plaitd"))
}

// nodeOnPhantomsLink returns a node without an agent, whose network has the addresses of all phantoms.
func (b *bench) nodeOnPhantomsLink(spec lab.Spec) (*lab.Lab, *lab.Node) {
	l := lab.New(b, spec)
	n := l.AddNode("east")
	n.Member.Address = netip.MustParseAddr("172.16.255.254")
	n.Member.MAC = n.MAC(n.Uplink).String()
	n.Run("ip address add %s/16 dev %s", n.Member.Address, n.Uplink)
	b.answerForPhantoms(l)
	return l, n
}

// announce makes Nodes with the annotations of an agent that routes directly.
func (b *bench) announce(l *lab.Lab, members ...lab.Member) {
	b.create(l, members, func(m lab.Member, node *corev1.Node) {
		node.Annotations[api.AnnotationTunnel] = "vxlan:4789"
		node.Annotations[api.AnnotationMTU] = "1500"
		node.Annotations[api.AnnotationSettings] = "phantom"
		node.Annotations[api.AnnotationPaths] = "settings=phantom mac=" + m.MAC
	})
}

// create makes a Node for each member, after annotate has added to it.
func (b *bench) create(l *lab.Lab, members []lab.Member, annotate func(lab.Member, *corev1.Node)) {
	var requests errgroup.Group
	requests.SetLimit(16)
	for _, m := range members {
		node := m.Object()
		annotate(m, node)
		body, err := json.Marshal(node)
		lab.Must(b, err)
		requests.Go(func() error { return l.API.Try(l.API.Client.Post().AbsPath("/api/v1/nodes").Body(body), nil) })
	}
	lab.Must(b, requests.Wait())
}

var anyCommit = regexp.MustCompile(`(?m)^\S+\t\w+\tcommitted a bundle`)

// awaitPaths waits until the switch sends to all peers by one wire, and returns the time of the last bundle.
func (b *bench) awaitPaths(n *lab.Node, r *routing, count int) time.Time {
	n.WaitStatus("reaches all peers by "+r.via, func(s api.Status) error {
		return lab.Expect(s.Ready && s.PeersByPath[r.via] == count, "it has %v; %s %v", s.PeersByPath, s.Reason, s.Warnings)
	})
	b.quiet(n)
	commits := anyCommit.FindAllStringIndex(n.Agent.Log(), -1)
	b.verifyWire(n, r.wire, count)
	return b.logged(n, commits[len(commits)-1][0], "committed a bundle")
}
