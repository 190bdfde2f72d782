package main

import (
	"fmt"
	"net/netip"
	"syscall"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/test/lab"
)

// The cluster has 100 namespaces in 10 teams, and in each 10 apps with a policy of their own.
// An app admits the next one from its whole team, and may call the one after that in its
// namespace. The local pods are spread so that every pod is a peer of some rule here.
const (
	namespaces, teams, apps = 100, 10, 10
	localPods               = 110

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

// remotePod returns a running Pod of about 2 kB.
func remotePod(i int) *corev1.Pod {
	address := netip.AddrFrom4([4]byte{10, byte(64 + i>>16), byte(i >> 8), byte(i)}).String()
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
		Spec:   corev1.PodSpec{NodeName: fmt.Sprint("far-", i/localPods), Containers: []corev1.Container{container}},
		Status: corev1.PodStatus{Phase: corev1.PodRunning, PodIP: address, PodIPs: []corev1.PodIP{{IP: address}}},
	}
}

// policy has the agent enforce its share of 1,000 policies, over 10,000 pods and then 100,000.
func (b *bench) policy() {
	l := lab.Start(b, lab.Spec{Kubernetes: true, Flags: debug}, "east")
	n := l.Nodes[0]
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
	present := localPods
	for _, size := range []struct {
		name         string
		pods, rounds int
	}{{"10,000 pods", 10_000, b.rounds}, {"100,000 pods", 100_000, 3}} {
		l.API.StorePods(present, size.pods, remotePod)
		present = size.pods
		memory, far, near := b.enforce(l, size.name, size.pods, size.rounds)
		floor := show(size.name+": a one-peer bundle, pre-encoded", "ms", b.onePeerBundles(n))
		if size.pods == 10_000 {
			b.report.atMost(size.name+" under policies, peak memory, MiB", memory, 100)
			b.report.atMost("a remote pod's label, times a one-peer bundle", far/floor, 10)
			b.report.atMost("a local pod's label, times a one-peer bundle", near/floor, 10)
		}
	}
}

// enforce returns the agent's peak memory, and the time for a change to a remote and a local pod's label.
func (b *bench) enforce(l *lab.Lab, name string, pods, rounds int) (peak, far, near float64) {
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
			local = append(local, b.relabel(l, 50)...)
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
	return show(name+": peak memory", "MiB", memory),
		show(name+": a remote pod's label, until committed", "ms", remote),
		show(name+": a local pod's label, until committed", "ms", local)
}

// relabel takes a pod out of its app and puts it back, and returns the milliseconds of each change.
func (b *bench) relabel(l *lab.Lab, pod int) (took samples) {
	for _, app := range []string{"none", labelsOf(pod)["app"]} {
		took = append(took, b.commit(l.Nodes[0], policySeconds, 0, func() {
			l.API.Patch(lab.PodPath(nameOf(pod)), `{"metadata": {"labels": {"app": %q}}}`, app)
		}))
	}
	return took
}
