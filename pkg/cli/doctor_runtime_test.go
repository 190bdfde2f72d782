package cli

import (
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

const wrongDirectory = `Failed to create pod sandbox: rpc error: code = Unknown desc = ` +
	`failed to setup network for sandbox "1f": ` +
	`plugin type="plait-cni" failed (add): failed to find plugin "plait-cni" in path [/usr/lib/cni]`

func sandboxFailure(pod types.UID, second int64, message string) corev1.Event {
	return corev1.Event{
		InvolvedObject: corev1.ObjectReference{UID: pod},
		LastTimestamp:  metav1.NewTime(time.Unix(second, 0)),
		Message:        message,
	}
}

func pendingPod(name, node, address string) corev1.Pod {
	return corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: name, UID: types.UID(name)},
		Spec:       corev1.PodSpec{NodeName: node},
		Status:     corev1.PodStatus{PodIP: address},
	}
}

func TestRuntimeThatMissesThePluginIsNamedOnceForItsNode(t *testing.T) {
	events := []corev1.Event{sandboxFailure("web", 1, wrongDirectory), sandboxFailure("db", 1, wrongDirectory)}
	pods := []corev1.Pod{pendingPod("web", "west", ""), pendingPod("db", "west", "")}
	checks := missingPlugins([]string{"east", "west"}, events, pods)
	if len(checks) != 1 || checks[0].Node != "west" || !failed(checks[0]) {
		t.Fatalf("got %+v, want one failure of west", checks)
	}
	if !strings.Contains(checks[0].Remedy, "cni.binDir=/usr/lib/cni,") {
		t.Errorf("the remedy lacks the value: %s", checks[0].Remedy)
	}
}

func TestEventThatOutlastsItsCauseIsNoFault(t *testing.T) {
	old := sandboxFailure("web", 1, wrongDirectory)
	newer := sandboxFailure("web", 2, "no address is free")
	for name, c := range map[string]struct {
		events []corev1.Event
		pod    corev1.Pod
	}{
		"the pod is gone":              {[]corev1.Event{old}, pendingPod("db", "west", "")},
		"the pod has its network":      {[]corev1.Event{old}, pendingPod("web", "west", "10.244.1.2")},
		"the pod fails in another way": {[]corev1.Event{newer, old}, pendingPod("web", "west", "")},
		"the node was not asked about": {[]corev1.Event{old}, pendingPod("web", "north", "")},
	} {
		checks := missingPlugins([]string{"west"}, c.events, []corev1.Pod{c.pod})
		if len(checks) > 0 {
			t.Errorf("%s, but doctor reports %+v", name, checks)
		}
	}
}
