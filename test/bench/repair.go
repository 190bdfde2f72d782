package main

import (
	"strings"
	"syscall"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// repair measures how long each fault lasts, under a ping across nodes every millisecond.
func (b *bench) repair() {
	l := lab.Start(b, lab.Spec{Families: lab.DualStack}, "east", "west")
	east := l.Nodes[0]
	web, db := east.Pod("web"), l.Nodes[1].Pod("db")
	measure := func(name string, limit float64, disturb func() time.Time, logged string) {
		var took, gaps samples
		for range 3 {
			east.RestartAgent(syscall.SIGTERM) // or the same fault again would count as a fight
			ping := web.Flood(db.Addresses[0])
			offset := len(east.Agent.Log())
			began := disturb()
			repaired := b.logged(east, offset, "(?:repaired|the switch has restarted).*"+logged)
			took = append(took, max(milliseconds(repaired.Sub(began)), 0))
			east.WaitReady()
			gaps = append(gaps, milliseconds(ping.Stop().Gap))
		}
		b.report.atMost(name+", ms", show(name+": until repaired", "ms", took), limit)
		show(name+": pings lost for", "ms", gaps)
	}
	for _, fault := range lab.Faults(web) {
		limit := 1000.0
		if fault.Polled {
			limit = 10000
		} else if strings.HasPrefix(fault.Command, "nft ") {
			limit = 300 // the node's boundary is open meanwhile
		}
		measure(fault.Name, limit, func() time.Time {
			began := time.Now()
			east.Run("%s", fault.Command)
			return began
		}, fault.Logged)
	}
	restart := func() time.Time {
		east.Vswitchd.Stop(syscall.SIGKILL)
		east.WaitStatus("has noticed", func(s api.Status) error { return lab.Expect(s.SwitchDown, "not yet") })
		began := time.Now()
		east.StartVswitchd()
		return began
	}
	measure("ovs-vswitchd killed and started", 1000, restart, "empty switch")
	l.Register(lab.Phantoms(0, peers)...)
	measure("the same with 5,000 peers", 1000, restart, "empty switch")
	measure("a flow added among 5,000 peers", 1000, func() time.Time {
		began := time.Now()
		east.Ofctl("add-flow", "priority=999,actions=drop")
		return began
	}, "removed")
}

// repairRuleset measures how long a flush of all rules, as by a firewall's reload, leaves the host without them.
func (b *bench) repairRuleset() {
	const name, limit = "the ruleset flushed under replaceKubeProxy", 300
	l := lab.Start(b, lab.Spec{Kubernetes: true, Flags: []string{"--replace-kube-proxy"}}, "east")
	east := l.Nodes[0]
	var took samples
	for range 3 {
		east.RestartAgent(syscall.SIGTERM)
		offset := len(east.Agent.Log())
		began := time.Now()
		east.Run("nft flush ruleset inet")
		firewall := b.logged(east, offset, "repaired the firewall").Sub(began)
		services := b.logged(east, offset, "repaired the Services' table").Sub(began)
		took = append(took, milliseconds(max(firewall, services)))
	}
	b.report.atMost(name+", ms", show(name+": until repaired", "ms", took), limit)
}
