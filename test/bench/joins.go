package main

import (
	"fmt"
	"slices"
	"syscall"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

const peers = 5000

// debug makes the agent log the time of each commit.
var debug = []string{"--log-level=debug"}

// joins feeds the agent from a nodes file, so that all peers become known at one moment.
func (b *bench) joins() {
	l := lab.Start(b, lab.Spec{Flags: debug}, "east")
	n, members := l.Nodes[0], lab.Phantoms(0, peers)
	n.Agent.Stop(syscall.SIGTERM)
	massJoin := func(members []lab.Member) (took, memory float64) {
		l.Replace(n.Member)
		n.StartAgent()
		n.WaitPeers(0)
		took = b.join(n, len(members), func() { l.Replace(append(slices.Clone(members), n.Member)...) })
		b.verify(n, members, true)
		memory = b.peak(n)
		n.Agent.Stop(syscall.SIGTERM)
		return took, memory
	}
	floorOnce := b.floorOf(n, members)
	var floor, plait, each, memory samples
	for range b.rounds {
		floor = append(floor, floorOnce())
		each = append(each, b.bundlePerNode(n, members))
		took, peak := massJoin(members)
		plait, memory = append(plait, took), append(memory, peak)
	}
	floorTime := show("5,000 peers: the floor, one pre-encoded bundle", "ms", floor)
	plaitTime := show("5,000 peers: Plait, from known until committed", "ms", plait)
	eachTime := show("5,000 peers: a bundle per node on a kept connection", "ms", each)
	b.report.ratioAtMost("5,000 joins, ms, over the floor", plaitTime, floorTime, 1.1)
	b.report.atLeast("5,000 joins, times faster than a bundle per node", eachTime/plaitTime, 4)

	members = lab.Phantoms(0, 10*peers)
	floorOnce, floor = b.floorOf(n, members), nil
	var large, largeMemory samples
	for range 3 {
		floor = append(floor, floorOnce())
		took, peak := massJoin(members)
		large, largeMemory = append(large, took), append(largeMemory, peak)
	}
	show("50,000 peers: the floor", "ms", floor)
	largeTime := show("50,000 peers: Plait, from known until committed", "ms", large)
	b.report.ratioAtMost("50,000 joins, ms, over 5,000", largeTime, plaitTime, 12)
	show("5,000 peers from a nodes file: peak memory", "MiB", memory)
	largePeak := show("50,000 peers from a nodes file: peak memory", "MiB", largeMemory)
	b.report.atMost("50,000 peers, peak memory, MiB", largePeak, 100)
}

// scripts measures the ways that start a process for each node or flow.
func (b *bench) scripts() {
	n := lab.Start(b, lab.Spec{}, "east").Nodes[0]
	n.Agent.Stop(syscall.SIGTERM)
	few := lab.Phantoms(0, 200)
	var perNode, perFlow samples
	for range 3 {
		const bundle = "ovs-ofctl -O OpenFlow13 bundle plait0 - <<E\nflow add %s\nflow add %s\nE\n"
		perNode = append(perNode, b.processes(n, few, 2, bundle))
		perFlow = append(perFlow, b.processes(n, few, 1, "ovs-ofctl -O OpenFlow13 add-flow plait0 '%s'\n"))
	}
	show("200 peers: an ovs-ofctl bundle process per node", "ms", perNode)
	show("200 peers: an ovs-ofctl process per flow", "ms", perFlow)
}

func (b *bench) bundlePerNode(n *lab.Node, members []lab.Member) float64 {
	n.Ofctl("del-flows", peersOnly)
	conn, err := n.OpenFlow(api.Bridge)
	lab.Must(b, err)
	defer conn.Close()
	all := peerFlows(members)
	b.quiet(n)
	defer b.verify(n, members, false)
	ctx := lab.Context(b)
	return timed(func() {
		for pair := range slices.Chunk(all, 2) {
			lab.Must(b, conn.Commit(ctx, openflow.Changes{Add: pair}))
		}
	})
}

// processes runs a command for each group of so many flows, from one shell.
func (b *bench) processes(n *lab.Node, members []lab.Member, group int, command string) float64 {
	n.Ofctl("del-flows", peersOnly)
	var script []byte
	for flows := range slices.Chunk(peerFlows(members), group) {
		var args []any
		for _, f := range flows {
			args = append(args, f)
		}
		script = fmt.Appendf(script, command, args...)
	}
	b.quiet(n)
	defer b.verify(n, members, false)
	return timed(func() {
		_, err := n.Feed(string(script), "sh", "-e")
		lab.Must(b, err)
	})
}
