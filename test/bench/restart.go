package main

import (
	"syscall"
	"time"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// restart kills ovs-vswitchd among 5,000 peers. It counts from the moment when the next one first answers, since no agent
// can shorten the time before. The switch still has work of its own then, so the floor is taken both at once and after that.
func (b *bench) restart() {
	l := lab.Start(b, lab.Spec{Flags: debug}, "east")
	n, members := l.Nodes[0], lab.Phantoms(0, peers)
	l.Register(members...)
	n.WaitPeers(peers)
	n.Agent.Stop(syscall.SIGTERM)
	bundle := b.encode(n, openflow.Changes{Add: peerFlows(members)})
	// startSwitch returns when it first answers, and adds how long that took to some samples.
	startSwitch := func(took *samples) time.Time {
		n.StartVswitchd()
		began := time.Now()
		answered := b.awaitSwitch(n)
		*took = append(*took, milliseconds(answered.Sub(began)))
		return answered
	}

	var floor, idleFloor, plait, startAlone, startWithAgent samples
	for range b.rounds {
		n.Vswitchd.Stop(syscall.SIGKILL)
		answered := startSwitch(&startAlone)
		b.replayAfter(n, bundle, func() {})
		floor = append(floor, milliseconds(time.Since(answered)))

		n.Vswitchd.Stop(syscall.SIGKILL)
		startSwitch(&startAlone)
		idleFloor = append(idleFloor, b.replay(n, bundle))

		n.StartAgent()
		n.WaitPeers(peers)
		n.Vswitchd.Stop(syscall.SIGKILL)
		n.WaitStatus("has noticed", func(s api.Status) error { return lab.Expect(s.SwitchDown, "not yet") })
		b.quiet(n)
		offset := len(n.Agent.Log())
		answered = startSwitch(&startWithAgent)
		plait = append(plait, milliseconds(b.logged(n, offset, peersCommitted(peers)).Sub(answered)))
		b.verify(n, members, true)
		n.Agent.Stop(syscall.SIGTERM)
	}
	alone := show("ovs-vswitchd, from exec until it answers", "ms", startAlone)
	withAgent := show("the same beside an agent", "ms", startWithAgent)
	floorTime := show("all flows of 5,000 peers: the floor, sent at once", "ms", floor)
	idleFloorTime := show("all flows of 5,000 peers: the floor, once the switch is idle", "ms", idleFloor)
	plaitTime := show("all flows of 5,000 peers: Plait, until they are back", "ms", plait)
	b.report.ratioAtMost("flows back after a restart of OVS, ms, over the floor", plaitTime, floorTime, 1.3)
	b.report.ratio("the same, over the floor of an idle switch", plaitTime, idleFloorTime)
	b.report.ratio("the same, both from exec", withAgent+plaitTime, alone+floorTime)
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
