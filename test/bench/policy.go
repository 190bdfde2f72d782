package main

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/test/lab"
)

// The cluster has 100 namespaces in 10 teams, and in each 10 apps with a policy of their own.
// An app admits the next one from its whole team, and may call the one after that in its
// namespace. The local pods are spread so that every pod is a peer of some rule here.
const (
	namespaces, teams, apps = 100, 10, 10
	localPods               = 110
	// localPod is the one whose label changes.
	localPod = 50

	policySpec = `{podSelector: {matchLabels: {app: app-%d}}, ` +
		`ingress: [{from: [{namespaceSelector: {matchLabels: {team: team-%d}}, ` +
		`podSelector: {matchLabels: {app: app-%d}}}], ports: [{port: http}, {port: 9090}]}], ` +
		`egress: [{to: [{podSelector: {matchLabels: {app: app-%d}}}], ports: [{port: 5432}]}, ` +
		`{to: [{ipBlock: {cidr: 198.51.100.0/24}}], ports: [{protocol: UDP, port: 53}]}]}`
)

var httpPort = corev1.ContainerPort{Name: "http", Protocol: corev1.ProtocolTCP, ContainerPort: lab.EchoPort}

func namespaceOf(pod int) string { return fmt.Sprint("ns-", pod%namespaces) }
func nameOf(pod int) string      { return fmt.Sprintf("%s/pod-%d", namespaceOf(pod), pod) }

func labelsOf(pod int) map[string]string {
	app := (pod/namespaces + pod/teams) % apps
	hash := fmt.Sprintf("%05x%05x", pod%namespaces, app)
	return map[string]string{"app": fmt.Sprint("app-", app), "pod-template-hash": hash, "tier": "backend"}
}

// farNode returns the i-th of the nodes that have the remote pods.
func farNode(i int) lab.Member {
	subnet := netip.PrefixFrom(netip.AddrFrom4([4]byte{10, byte(64 + i>>8), byte(i), 0}), 24)
	return lab.Member{Name: fmt.Sprint("far-", i), Address: lab.Phantom(i).Address, Subnets: []netip.Prefix{subnet}}
}

// remotePod returns a running Pod of about 2 kB.
func remotePod(i int) *corev1.Pod {
	node := farNode(i / localPods)
	octets := node.Subnets[0].Addr().As4()
	octets[3] = byte(2 + i%localPods)
	address := netip.AddrFrom4(octets).String()
	container := corev1.Container{
		Name: "main", Image: "registry.example/team/image:v1.2.3", Ports: []corev1.ContainerPort{httpPort},
	}
	for k := range 30 {
		const value = "https://service.example/a/path/of/usual/length"
		container.Env = append(container.Env, corev1.EnvVar{Name: fmt.Sprint("SETTING_NUMBER_", k), Value: value})
	}
	return &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: namespaceOf(i), Name: fmt.Sprint("pod-", i), UID: types.UID(fmt.Sprintf("%036d", i)),
			CreationTimestamp: metav1.Now(), Labels: labelsOf(i),
		},
		Spec:   corev1.PodSpec{NodeName: node.Name, Containers: []corev1.Container{container}},
		Status: corev1.PodStatus{Phase: corev1.PodRunning, PodIP: address, PodIPs: []corev1.PodIP{{IP: address}}},
	}
}

// policy has the agent enforce its share of 1,000 policies, over 10,000 pods and then 100,000.
// Between the two, it has 100 cluster policies too.
func (b *bench) policy() {
	l := lab.Start(b, lab.Spec{Kubernetes: true, Flags: debug}, "east")
	n := l.Nodes[0]
	linkToAPI(l, n)
	for i := range namespaces {
		l.API.Namespace(namespaceOf(i), map[string]string{"team": fmt.Sprint("team-", i%teams)})
	}
	for i := range localPods {
		n.Schedule(nameOf(i), labelsOf(i), httpPort)
	}
	n.Agent.Stop(syscall.SIGTERM)
	for i := range namespaces * apps {
		app := i / namespaces
		spec := fmt.Sprintf(policySpec, app, i%teams, (app+1)%apps, (app+2)%apps)
		l.API.Policy(fmt.Sprintf("%s/app-%d", namespaceOf(i), app), spec)
	}
	const some, many = 10_000, 100_000
	l.API.StorePods(localPods, some, remotePod)
	alone := b.enforce(l, "10,000 pods", some, b.rounds)
	b.report.atMost("10,000 pods under policies, peak memory, MiB", alone.peak, 100)
	b.report.ratioAtMost("a remote pod's label, ms, over a one-peer bundle", alone.remote, alone.floor, 10)
	b.report.ratioAtMost("a local pod's label, ms, over a one-peer bundle", alone.local, alone.floor, 10)

	b.clusterPolicies(l, some)

	l.API.StorePods(some, many, remotePod)
	large := b.enforce(l, "100,000 pods", many, 3)
	b.policyStarts(l, many)
	b.report.atMost("100,000 pods under policies, peak memory, MiB", large.peak, 110)
	b.report.ratio("a local pod's label there, ms, over a one-peer bundle", large.local, large.floor)
	b.report.ratioAtMost("the same, over a bundle of the flows that must change", large.local, b.relabelFloor(l), 1.5)
}

// policyStarts compares the agent's start with reading its objects in the same way and committing its flows.
func (b *bench) policyStarts(l *lab.Lab, pods int) {
	n := l.Nodes[0]
	bundle := b.encode(n, openflow.Changes{Add: heldFlows(n)})
	var floor samples
	var start, memory, reading [2]samples
	for range max(b.rounds/2, 1) {
		rest := b.list(l, "/api/v1/namespaces", namespaces)
		rest += b.list(l, "/apis/networking.k8s.io/v1/networkpolicies", namespaces*apps)
		reading[0] = append(reading[0], rest+b.list(l, "/api/v1/pods", 2000*int64(pods)))
		reading[1] = append(reading[1], rest+b.stream(l, "/api/v1/pods", pods))
		n.Ofctl("del-flows")
		floor = append(floor, b.replay(n, bundle))
		for i, method := range readingMethods {
			n.Ofctl("del-flows")
			start[i] = append(start[i], b.start(l, "pods", method.watchList, "ready")[0])
			memory[i] = append(memory[i], b.peak(n))
			lab.Must(b, lab.Expect(n.Status().Flows > pods, "the agent is ready without the policies' flows"))
			n.Agent.Stop(syscall.SIGTERM)
		}
	}
	floorTime := show("100,000 pods: the floor", "ms", floor)
	for i, method := range readingMethods {
		how := method.name
		show("100,000 pods: peak memory of a start "+how, "MiB", memory[i])
		baseline := show("100,000 pods: reading them "+how, "ms", reading[i]) + floorTime
		took := show("100,000 pods: from exec until ready, "+how, "ms", start[i])
		b.report.ratioAtMost("start under 100,000 pods "+how+", ms, over reading + floor", took, baseline, 1.5)
		if method.watchList {
			b.report.ratioAtMost("the same, over a plain list + floor", took, reading[0].median()+floorTime, 1.5)
		}
	}
}

// relabelFloor returns the milliseconds of a bundle with the flows that a local pod's label changes.
func (b *bench) relabelFloor(l *lab.Lab) float64 {
	n := l.Nodes[0]
	n.StartAgent()
	n.WaitReady()
	with := heldFlows(n)
	b.label(l, localPod, "none")
	without := heldFlows(n)
	n.Agent.Stop(syscall.SIGTERM)
	changes := difference(without, with)
	// The pod's policy has 1,100 remote peers at most, and each needs a flow. The rest is for the pod and its rules.
	const mostNeeded = 1150
	lab.Must(b, lab.Expect(changes.Len() <= mostNeeded, "the label changes %d flows", changes.Len()))
	join, leave := b.encode(n, changes), b.encode(n, difference(with, without))
	var took samples
	for range b.rounds {
		took = append(took, b.replay(n, join), b.replay(n, leave))
	}
	return show(fmt.Sprintf("100,000 pods: a bundle of the %d flows that the label changes", changes.Len()), "ms", took)
}

// difference returns the changes that turn some flows into others.
func difference(from, to []openflow.Flow) (changes openflow.Changes) {
	left := map[openflow.Key]openflow.Flow{}
	for _, flow := range from {
		left[flow.Key()] = flow
	}
	for _, flow := range to {
		if left[flow.Key()] != flow {
			changes.Add = append(changes.Add, flow)
		}
		delete(left, flow.Key())
	}
	changes.Delete = slices.Collect(maps.Values(left))
	return changes
}

// enforcement has the medians of the agent's peak memory, of the time for a change to a remote and
// a local pod's label, and of a one-peer bundle in the same switch.
type enforcement struct{ peak, remote, local, floor float64 }

// enforce starts an agent in each round, and ends the round with the measures in more.
func (b *bench) enforce(l *lab.Lab, name string, pods, rounds int, more ...func()) enforcement {
	n := l.Nodes[0]
	var start, memory, remote, local samples
	for range rounds {
		n.Agent.Stop(syscall.SIGTERM)
		n.Ofctl("del-flows")
		b.quiet(n, l.API.Server)
		began := time.Now()
		n.StartAgent()
		start = append(start, milliseconds(b.logged(n, 0, "ready").Sub(began)))
		for range 2 {
			remote = append(remote, b.relabel(l, pods-1)...)
			local = append(local, b.relabel(l, localPod)...)
		}
		for _, measure := range more {
			measure()
		}
		memory = append(memory, b.peak(n))
	}
	held := 0
	for _, e := range n.Entries() {
		if flows.OfPolicies(e.Flow) {
			held++
		}
	}
	lab.Must(b, lab.Expect(held > pods && len(n.Entries()) == n.Status().Flows, "the switch holds %d flows for policies", held))
	n.Agent.Stop(syscall.SIGTERM)
	show(name+": flows for policies", "", samples{float64(held)})
	show(name+": from exec until ready, with an empty switch", "ms", start)
	return enforcement{
		peak:   show(name+": peak memory", "MiB", memory),
		remote: show(name+": a remote pod's label, until committed", "ms", remote),
		local:  show(name+": a local pod's label, until committed", "ms", local),
		floor:  show(name+": a one-peer bundle, pre-encoded", "ms", b.onePeerBundles(n)),
	}
}

// policyChange returns the milliseconds from the event of a change until it is committed.
func (b *bench) policyChange(n *lab.Node, change func()) float64 {
	return b.commit(n, policySeconds, n.Status().Peers, change)
}

// relabel takes a pod out of its app and puts it back, and returns the milliseconds of each change.
func (b *bench) relabel(l *lab.Lab, pod int) samples {
	return samples{b.label(l, pod, "none"), b.label(l, pod, labelsOf(pod)["app"])}
}

func (b *bench) label(l *lab.Lab, pod int, app string) float64 {
	return b.policyChange(l.Nodes[0], func() {
		l.API.Patch(lab.PodPath(nameOf(pod)), `{"metadata": {"labels": {"app": %q}}}`, app)
	})
}
