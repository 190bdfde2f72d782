package main

import (
	"syscall"
	"time"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// restart kills ovs-vswitchd among 5,000 peers. It counts from the moment when the next one first answers, since
// no agent can shorten the time before. The floor is a bundle of the same flows, for a switch that has just started too.
func (b *bench) restart() {
	l := lab.Start(b, lab.Spec{Flags: debug}, "east")
	n, members := l.Nodes[0], lab.Phantoms(0, peers)
	l.Register(members...)
	n.WaitPeers(peers)
	n.Agent.Stop(syscall.SIGTERM)
	all, meters := heldFlows(n), b.meters(n)
	bundle := b.encode(n, openflow.Changes{Add: all})

	var floor, plait, starting samples
	for range b.rounds {
		n.Vswitchd.Stop(syscall.SIGKILL)
		n.StartVswitchd()
		b.awaitSwitch(n)
		b.addMeters(n, meters)
		floor = append(floor, b.replay(n, bundle))

		n.StartAgent()
		n.WaitPeers(peers)
		n.Vswitchd.Stop(syscall.SIGKILL)
		n.WaitStatus("has noticed", func(s api.Status) error { return lab.Expect(s.SwitchDown, "not yet") })
		b.quiet(n)
		offset := len(n.Agent.Log())
		n.StartVswitchd()
		began := time.Now()
		answered := b.awaitSwitch(n)
		starting = append(starting, milliseconds(answered.Sub(began)))
		plait = append(plait, milliseconds(b.logged(n, offset, peersCommitted(peers)).Sub(answered)))
		b.verify(n, members, true)
		n.Agent.Stop(syscall.SIGTERM)
	}
	show("ovs-vswitchd, from exec until it answers", "ms", starting)
	floorTime := show("all flows of 5,000 peers: the floor", "ms", floor)
	plaitTime := show("all flows of 5,000 peers: Plait, until they are back", "ms", plait)
	b.report.ratioAtMost("flows back after a restart of OVS, ms, over the floor", plaitTime, floorTime, 1.3)
}

// awaitSwitch returns when the bridge first answers.
func (b *bench) awaitSwitch(n *lab.Node) time.Time {
	for deadline := time.Now().Add(lab.Patience()); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if conn, err := n.OpenFlow(api.Bridge); err == nil {
			defer conn.Close()
			return time.Now()
		}
	}
	b.Fatalf("the switch never answered")
	return time.Time{}
}

func (b *bench) meters(n *lab.Node) map[openflow.MeterID]openflow.Meter {
	conn, err := n.OpenFlow(api.Bridge)
	lab.Must(b, err)
	defer conn.Close()
	meters, err := conn.Meters(lab.Context(b))
	lab.Must(b, err)
	return meters
}

func (b *bench) addMeters(n *lab.Node, meters map[openflow.MeterID]openflow.Meter) {
	conn, err := n.OpenFlow(api.Bridge)
	lab.Must(b, err)
	defer conn.Close()
	for id, meter := range meters {
		lab.Must(b, conn.AddMeter(lab.Context(b), id, meter))
	}
}
