package main

import (
	"fmt"
	"strings"
	"syscall"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// limits measures one policy at a usual size, at ten times that and at its limit, and then some past any use.
// Beside it stand another tenant's pod and policy, and 1,000 remote pods.
func (b *bench) limits() {
	const remotePods = 1000
	l := lab.Start(b, lab.Spec{Kubernetes: true, Families: lab.DualStack, Flags: debug}, "east")
	n := l.Nodes[0]
	for i := range namespaces {
		l.API.Namespace(namespaceOf(i), nil)
	}
	l.API.StorePods(0, remotePods, remotePod)
	l.API.Namespace("big", nil)
	l.API.Policy("default/small", `{podSelector: {}, ingress: [{from: [{podSelector: {}}]}]}`)
	n.RestartAgent(syscall.SIGTERM)
	n.Schedule("big/pod", nil)
	n.Schedule("default/pod", nil)
	lab.Must(b, l.API.PodObject("default/new", n.Name, nil))

	n.RestartAgent(syscall.SIGTERM)
	show("without it: another tenant's ADD", "ms", b.bystanderAdds(n))
	idle := show("without it: peak memory", "MiB", samples{b.peak(n)})
	for _, shape := range []struct {
		name  string
		spec  func(int) string
		sizes []int
	}{
		{"rules", withRules, []int{20, 200, 2_000}},
		{"exceptions", withExceptions, []int{490, 4_900, 49_000}},
	} {
		var took, flows []float64
		for _, size := range shape.sizes {
			t, f := b.onePolicy(l, fmt.Sprint(size, " ", shape.name), shape.spec(size))
			took = append(took, t)
			flows = append(flows, f)
		}
		b.report.atMost("ten times the "+shape.name+", times the time", took[1]/took[0], 12)
		b.report.atMost("ten times the "+shape.name+", times the flows", flows[1]/flows[0], 10)
	}

	n.RestartAgent(syscall.SIGTERM)
	for i := range 3 {
		l.API.Policy(fmt.Sprint("big/unused-", i), lab.HugeUnusedPolicy())
	}
	const name = "210,000 empty rules, and three policies of 460 kB that select no pod"
	refusal := b.commit(n, policySeconds, 0, func() { l.API.Policy("big/huge", lab.EmptyRules(210_000)) })
	show(name+": until refused and closed", "ms", samples{refusal})
	show(name+": another tenant's ADD", "ms", b.bystanderAdds(n))
	b.report.atMost(name+": peak memory, times that without", show(name+": peak memory", "MiB", samples{b.peak(n)})/idle, 1.5)
}

const policySeconds = "plait_policy_to_switch_seconds"

// withRules returns a policy whose rules each have a tenth of the cluster's pods, a block and two ports of their own.
func withRules(count int) string {
	const rule = `{from: [{namespaceSelector: {}, podSelector: {matchLabels: {app: app-%d}}}, ` +
		`{ipBlock: {cidr: 172.%d.%d.0/24}}], ports: [{port: %d}, {port: %d}]},`
	var rules strings.Builder
	for i := range count {
		fmt.Fprintf(&rules, rule, i%apps, 16+i/256, i%256, 1000+i, 10_000+i)
	}
	return `{podSelector: {}, ingress: [` + rules.String() + `]}`
}

// withExceptions returns an egress policy.
func withExceptions(count int) string {
	return `{podSelector: {}, policyTypes: [Egress], egress: [{to: [` + lab.AllExcept(count) + `]}]}`
}

// onePolicy returns the milliseconds from a policy's event until it is committed, and the flows that it adds.
func (b *bench) onePolicy(l *lab.Lab, name, spec string) (took, flows float64) {
	const rounds = 3
	n := l.Nodes[0]
	var times, memory, adds samples
	for range rounds {
		before := n.RestartAgent(syscall.SIGTERM).Flows
		times = append(times, b.commit(n, policySeconds, 0, func() { l.API.Policy("big/p", spec) }))
		status := n.Status()
		lab.Must(b, lab.Expect(len(status.Warnings) == 0, "the agent warns of %q", status.Warnings))
		flows = float64(status.Flows - before)
		adds = append(adds, b.bystanderAdds(n)...)
		memory = append(memory, b.peak(n))
		l.API.Policy("big/p", "")
		n.WaitStatus("is as before", func(s api.Status) error {
			return lab.Expect(s.Flows == before, "it has %d flows", s.Flows)
		})
	}
	show(name+": flows", "", samples{flows})
	show(name+": peak memory", "MiB", memory)
	show(name+": another tenant's ADD", "ms", adds)
	return show(name+": until committed", "ms", times), flows
}

func (b *bench) bystanderAdds(n *lab.Node) (took samples) {
	for range 3 {
		pod := n.Sandbox("default/new")
		b.quiet(n)
		took = append(took, timed(func() { lab.Must(b, pod.Add()) }))
		lab.Must(b, pod.Del())
	}
	return took
}
