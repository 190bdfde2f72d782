package main

import (
	"fmt"
	"maps"
	"slices"
	"syscall"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/test/lab"
)

// plaitLimit is how long Plait may take for all its rounds before the benchmark fails.
const plaitLimit = 10 * time.Minute

// plaitServices measures the agent, with or without replaceKubeProxy.
func (b *bench) plaitServices(l *lab.Lab, name string, replace bool) proxyResult {
	setting := fmt.Sprint("--replace-kube-proxy=", replace)
	fmt.Printf("\n%s (%s)\n", name, setting)
	n := b.newServiceNode(l)
	defer n.stop()
	n.deadline = time.Now().Add(plaitLimit)
	if !replace {
		delete(n.callers, fromHost)
	}

	var loads, checks, restarts, secondChecks []cost
	for range max(b.rounds/3, 1) {
		n.forgetServices()
		loads = append(loads, n.startCost(setting))
		checks = append(checks, n.checkCost())
		n.verifyServices()
		restarts = append(restarts, n.startCost(setting))
		lab.Must(b, lab.Expect(n.Status().Counters.FlowChanges == 0, "the restart has changed flows"))
		secondChecks = append(secondChecks, n.checkCost())
	}
	result := proxyResult{name: name}
	result.loadSeconds = showCosts(name+": load", loads)
	showCosts(name+": full check", checks)
	showCosts(name+": restart", restarts)
	showCosts(name+": next check", secondChecks)

	var done int
	result.change, done = n.changes(name, n.Agent, 3*b.rounds)
	lab.Must(b, lab.Expect(done == 3*b.rounds, "a change has not taken effect"))
	peak := b.peak(n.Node)
	for _, c := range slices.Concat(checks, secondChecks) {
		peak = max(peak, c.agentPeak)
	}
	result.peak = show(name+": agent's highest peak", "MiB", samples{peak})
	show(name+": OVS's peak after one load", "MiB", samples{loads[0].switchPeak})
	show(name+": OVS's peak after all rounds", "MiB", samples{b.peakOf(n.Vswitchd)})

	b.report.atMost(name+": processor time to load, with OVS, s", result.loadSeconds, 5)
	b.report.atMost(name+": agent's peak memory, MiB", peak, 100)
	b.report.atMost(name+": upcalls for 1,000 connections", n.upcalls(name), 99)
	return result
}

// cost is what one step has taken. The times are in seconds, and the peaks in MiB since the process began.
type cost struct {
	wall, agentBusy, switchBusy float64
	agentPeak, switchPeak       float64
}

// showCosts returns the median processor time of the agent and OVS together.
func showCosts(name string, costs []cost) float64 {
	each := func(read func(cost) float64) (all samples) {
		for _, c := range costs {
			all = append(all, read(c))
		}
		return all
	}
	show(name+", until done", "s", each(func(c cost) float64 { return c.wall }))
	total := show(name+", processor time", "s", each(func(c cost) float64 { return c.agentBusy + c.switchBusy }))
	show(name+", the agent's share", "s", each(func(c cost) float64 { return c.agentBusy }))
	show(name+", agent's peak so far", "MiB", each(func(c cost) float64 { return c.agentPeak }))
	return total
}

// forgetServices leaves the node with its pod network alone.
func (n *serviceNode) forgetServices() {
	n.Agent.Stop(syscall.SIGTERM)
	n.StartAgentWithoutServices()
	n.WaitReady()
	lab.Eventually(n.bench, "the node has no Services", func() error {
		tables := n.Run("nft list tables")
		return lab.Expect(n.serviceFlows() == 0 && lab.Holds(tables, "plait-services") != nil, "some are left")
	})
	n.mustIdle()
}

// startCost replaces the agent, and counts until the new one is ready and all is idle.
func (n *serviceNode) startCost(flags ...string) cost {
	n.Agent.Stop(syscall.SIGTERM)
	return n.costOf(func() time.Time {
		n.StartAgent(flags...)
		return n.bench.logged(n.Node, 0, "ready")
	})
}

// checkCost adds a foreign flow, which has the agent read and compare all flows.
func (n *serviceNode) checkCost() cost {
	n.mustIdle()
	before := n.bench.busyWithChildren(n.Agent)
	offset := len(n.Agent.Log())
	c := n.costOf(func() time.Time {
		n.Ofctl("add-flow", "priority=999,in_port=60000,actions=drop")
		return n.bench.logged(n.Node, offset, "repaired the flows")
	})
	c.agentBusy -= before / 1000
	return c
}

// costOf runs a step, which returns when it was done. The agent's processor time counts from its start.
func (n *serviceNode) costOf(step func() time.Time) cost {
	b := n.bench
	switchBusy := func() float64 { return b.busy(n.Vswitchd) + b.busy(n.Database) }
	before := switchBusy()
	began := time.Now()
	ended := step()
	n.mustIdle()
	return cost{
		wall:       ended.Sub(began).Seconds(),
		agentBusy:  b.busyWithChildren(n.Agent) / 1000,
		switchBusy: (switchBusy() - before) / 1000,
		agentPeak:  b.peakOf(n.Agent),
		switchPeak: b.peakOf(n.Vswitchd),
	}
}

func (n *serviceNode) mustIdle() {
	lab.Must(n.bench, lab.Expect(n.untilIdle(n.Agent), "the node does not come to rest"))
}

func (n *serviceNode) serviceFlows() (count int) {
	for _, e := range n.Entries() {
		if flows.KindOf(e.Cookie) == flows.KindService {
			count++
		}
	}
	return count
}

// verifyServices checks that the switch has a flow for each frontend and endpoint, and that the probe answers.
func (n *serviceNode) verifyServices() {
	b := n.bench
	held := n.serviceFlows()
	lab.Must(b, lab.Expect(held >= b.scale.count*(1+endpointsEach), "the switch holds only %d flows for Services", held))
	for name, caller := range n.callers {
		lab.Eventually(b, name+" reaches the probe", func() error {
			_, err := callProbe(caller)
			return err
		})
	}
}

// upcalls empties the datapath's cache, and counts the misses of 1,000 connections from a pod to the probe.
func (n *serviceNode) upcalls(name string) float64 {
	b := n.bench
	missed := func() float64 { return b.number(n.Run("ovs-appctl dpctl/show"), `missed:(\d+)`) }
	n.Run("ovs-appctl revalidator/purge")
	before := missed()
	shares := map[string]float64{}
	for _, pod := range n.backends {
		shares[pod.Name] = 0
	}
	for range 1000 {
		backend, err := callProbe(n.callers[fromPod])
		lab.Must(b, err)
		shares[backend]++
	}
	count := missed() - before
	lab.Must(b, lab.Expect(len(shares) == endpointsEach, "the connections went to %v", shares))
	show(name+": 1,000 connections, per endpoint", "", slices.Collect(maps.Values(shares)))
	return show(name+": 1,000 connections, upcalls", "", samples{count})
}
