package hook

import (
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
)

type change func(*corev1.Pod)

func pod(component, node string, changes ...change) corev1.Pod {
	var p corev1.Pod
	p.Labels = map[string]string{componentLabel: component}
	p.Spec.NodeName = node
	for _, change := range changes {
		change(&p)
	}
	return p
}

func isReady(p *corev1.Pod) {
	p.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
	p.Status.PodIPs = []corev1.PodIP{{IP: "10.244.0.2"}}
}

func isDeleted(p *corev1.Pod) { p.DeletionTimestamp = ptr.To(metav1.Now()) }

// isPending leaves the node's name where the DaemonSet controller puts it.
func isPending(p *corev1.Pod) {
	field := corev1.NodeSelectorRequirement{Key: "metadata.name", Operator: "In", Values: []string{p.Spec.NodeName}}
	terms := []corev1.NodeSelectorTerm{{MatchFields: []corev1.NodeSelectorRequirement{field}}}
	p.Spec.NodeName = ""
	p.Spec.Affinity = &corev1.Affinity{NodeAffinity: &corev1.NodeAffinity{
		RequiredDuringSchedulingIgnoredDuringExecution: &corev1.NodeSelector{NodeSelectorTerms: terms},
	}}
	p.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodScheduled, Status: corev1.ConditionFalse, Message: "no room"}}
}

func crashes(p *corev1.Pod) {
	ended := &corev1.ContainerStateTerminated{ExitCode: 1, Message: "no\nOVS\n"}
	p.Status.InitContainerStatuses = []corev1.ContainerStatus{{
		State:                corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: "CrashLoopBackOff"}},
		LastTerminationState: corev1.ContainerState{Terminated: ended},
	}}
}

func ownedBy(uid types.UID) change {
	return func(p *corev1.Pod) { p.OwnerReferences = []metav1.OwnerReference{{UID: uid, Controller: ptr.To(true)}} }
}

func cleanersFor(nodes int32) appsv1.DaemonSet {
	return appsv1.DaemonSet{
		ObjectMeta: metav1.ObjectMeta{UID: "now"},
		Status:     appsv1.DaemonSetStatus{ObservedGeneration: 1, DesiredNumberScheduled: nodes},
	}
}

func TestEachUncleanNodeIsNamedWithItsCause(t *testing.T) {
	now := ownedBy("now")
	found, err := uncleanNodes(map[string]bool{"clean": true, "tainted": true, "retried": true}, cleanersFor(5), []corev1.Pod{
		pod("cleaner", "clean", now, isReady),
		pod("cleaner", "down", now, isPending),
		pod(componentAgent, "down", isDeleted),
		pod("cleaner", "full", now, isPending),
		pod("cleaner", "retried", now, crashes),
		pod("cleaner", "retried", ownedBy("earlier"), isReady),
		pod("cleaner", "silent", now),
	})
	const unfinished = "the pod that cleans it has not finished: "
	want := faults{
		"tainted": "no pod was made to clean it; it may have a taint that the chart's tolerations lack",
		"down":    "its agent's pod has not stopped, so the node may be down",
		"full":    unfinished + "it cannot be scheduled: no room",
		"retried": unfinished + "no OVS",
		"silent":  unfinished + "its kubelet does not report on it, so the node may be down",
	}
	if diff := cmp.Diff(want, found); diff != "" || err != nil {
		t.Errorf("%v\n%s", err, diff)
	}
}

func TestNodesAreNotCleanBeforeAllCleanersAreMade(t *testing.T) {
	pods := []corev1.Pod{pod("cleaner", "east", ownedBy("now"), isReady)}
	for name, cleaners := range map[string]appsv1.DaemonSet{"not counted yet": {}, "one is missing": cleanersFor(2)} {
		if _, err := uncleanNodes(nil, cleaners, pods); err == nil {
			t.Errorf("%s: the nodes count as clean", name)
		}
	}
	if found, err := uncleanNodes(nil, cleanersFor(1), pods); len(found) > 0 || err != nil {
		t.Errorf("with all cleaners ready: %v, %v", found, err)
	}
}

func TestANodeTakesPartOnlyWithAReadyAgentAndPod(t *testing.T) {
	pods, found := echoPods([]corev1.Pod{
		pod(componentAgent, "good", isReady), pod(componentEcho, "good", isReady), pod(componentEcho, "good", isDeleted),
		pod(componentAgent, "unready", crashes), pod(componentEcho, "unready", isReady),
		pod(componentOVS, "bare", isReady),
		pod(componentAgent, "empty", isReady),
		pod(componentAgent, "stale", isReady), pod(componentEcho, "stale", isReady, isDeleted),
		pod("runner", "elsewhere", isReady),
	})
	want := faults{
		"unready": "its agent is not ready: no OVS",
		"bare":    "it has no agent",
		"empty":   "it has no test pod",
		"stale":   "its test pod is not ready: it is being deleted",
	}
	if diff := cmp.Diff(want, found); diff != "" || len(pods) != 1 || pods[0].node != "good" {
		t.Errorf("%v take part\n%s", pods, diff)
	}
}

func TestPodsCallAllOthersUpToALimit(t *testing.T) {
	for nodes, want := range map[string]string{"c": "", "bc": "b", "abcd": "dab", "abcdefghijkl": "defghijk"} {
		var pods []echoPod
		for _, name := range nodes {
			pods = append(pods, echoPod{node: string(name)})
		}
		called := ""
		for _, peer := range peersOf(pods, strings.Index(nodes, "c")) {
			called += peer.node
		}
		if called != want {
			t.Errorf("among %s, c calls %q and not %q", nodes, called, want)
		}
	}
}

// serve starts a pod on a loopback address. The first one picks the port.
func serve(t *testing.T, port *uint16, addr string, handler func() http.Handler) echoPod {
	t.Helper()
	pod := echoPod{node: addr, addrs: []netip.Addr{netip.MustParseAddr(addr)}}
	listener, err := net.Listen("tcp", netip.AddrPortFrom(pod.addrs[0], *port).String())
	if err != nil {
		t.Fatal(err)
	}
	*port = listener.Addr().(*net.TCPAddr).AddrPort().Port()
	server := &httptest.Server{Listener: listener, Config: &http.Server{Handler: handler()}}
	server.Start()
	t.Cleanup(server.Close)
	return pod
}

func TestCallsFindWhatIsWrongWithAPod(t *testing.T) {
	var port uint16
	ours := func() http.Handler { return echo{port: port, attached: func() error { return nil }}.handler() }
	east := serve(t, &port, "127.0.0.2", ours)
	west := serve(t, &port, "127.0.0.3", ours)
	// The test's own interfaces are not Plait's.
	foreign := serve(t, &port, "127.0.0.4", echo{port: port, attached: attachedByPlait}.handler)
	mute := serve(t, &port, "127.0.0.5", func() http.Handler {
		return http.HandlerFunc(func(http.ResponseWriter, *http.Request) {})
	})
	runner := echo{port: port}

	if found := runner.callAround(t.Context(), []echoPod{east, west}); len(found) > 0 {
		t.Errorf("two good pods give:\n%v", found)
	}
	found := runner.callAround(t.Context(), []echoPod{east, foreign})
	if len(found) != 1 || !strings.Contains(found[foreign.node], "another CNI plugin") {
		t.Errorf("another plugin's pod gives:\n%v", found)
	}
	found = runner.callAround(t.Context(), []echoPod{east, mute})
	if len(found) != 1 || !strings.Contains(found[east.node], "does not reach the one on "+mute.node) {
		t.Errorf("a pod that sends nothing back gives:\n%v", found)
	}
	err := runner.ask(t.Context(), east.addrs[0], "/call/localhost")
	if err == nil || !strings.Contains(err.Error(), "must be an IP address") {
		t.Errorf("a name in place of an address gives: %v", err)
	}
}

func TestAwaitLastsWhileNodesMakeProgress(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const patience = 10 * time.Second
		start := time.Now()
		// A node gets done every eight seconds, except for the last. A request fails in between.
		err := await(context.Background(), patience, func() (faults, error) {
			if time.Since(start) == time.Second {
				return nil, errors.New("the API server is away")
			}
			found := faults{"stuck": "it is down"}
			for i := time.Since(start) / (8 * time.Second); i < 3; i++ {
				found[i.String()] = "it is busy"
			}
			return found, nil
		})
		if took := time.Since(start); err == nil || err.Error() != "  stuck: it is down" || took != 35*time.Second {
			t.Errorf("after %s: %v", took, err)
		}
	})
}
