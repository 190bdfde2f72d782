package hook

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// The chart gives these names to objects, and to pods as their nameLabel.
const (
	plaitName     = "plait"
	testName      = "plait-test"
	uninstallName = "plait-uninstall"
)

const (
	nameLabel      = "app.kubernetes.io/name"
	componentLabel = "app.kubernetes.io/component"

	componentAgent = "agent"
	componentOVS   = "ovs"
	componentEcho  = "echo"
)

// podsByNode returns the pods of a component by their node. It prefers a pod that is not being deleted.
func podsByNode(pods []corev1.Pod, component string) map[string]corev1.Pod {
	byNode := map[string]corev1.Pod{}
	for _, pod := range pods {
		if pod.Labels[componentLabel] != component {
			continue
		}
		node := nodeOf(pod)
		if _, taken := byNode[node]; !taken || pod.DeletionTimestamp == nil {
			byNode[node] = pod
		}
	}
	return byNode
}

// nodeOf returns the node that a DaemonSet's pod runs on, or is waiting for.
func nodeOf(pod corev1.Pod) string {
	affinity := pod.Spec.Affinity
	if pod.Spec.NodeName != "" || affinity == nil || affinity.NodeAffinity == nil {
		return pod.Spec.NodeName
	}
	required := cmp.Or(affinity.NodeAffinity.RequiredDuringSchedulingIgnoredDuringExecution, &corev1.NodeSelector{})
	for _, term := range required.NodeSelectorTerms {
		for _, field := range term.MatchFields {
			if field.Key == metav1.ObjectNameField && len(field.Values) == 1 {
				return field.Values[0]
			}
		}
	}
	return ""
}

func ready(pod corev1.Pod) bool {
	return pod.DeletionTimestamp == nil && slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// whyUnready returns what a pod's status says about why it is not ready.
func whyUnready(pod corev1.Pod) string {
	if pod.DeletionTimestamp != nil {
		return "it is being deleted"
	}
	for _, condition := range pod.Status.Conditions {
		if condition.Type == corev1.PodScheduled && condition.Status == corev1.ConditionFalse {
			return "it cannot be scheduled: " + condition.Message
		}
	}
	for _, container := range slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses) {
		if container.Ready {
			continue
		}
		ended := cmp.Or(container.State.Terminated, container.LastTerminationState.Terminated)
		switch {
		case ended != nil && ended.ExitCode != 0:
			return cmp.Or(strings.Join(strings.Fields(ended.Message), " "), "its container has failed")
		case container.State.Waiting != nil:
			return "its container is in " + container.State.Waiting.Reason
		default:
			return "its container runs, but is not ready"
		}
	}
	return "its kubelet does not report on it, so the node may be down"
}
