package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

const (
	runtimeCheck = "runtime"
	// runtimeCheckTimeout keeps a dead API server from holding up the report on a node.
	runtimeCheckTimeout = 10 * time.Second
)

// pluginNotFound is the error of the CNI library, which containerd and CRI-O pass on to the kubelet.
var pluginNotFound = regexp.MustCompile(`failed to find plugin \\?"([^"\\]+)\\?" in path \[([^\]]+)\]`)

// checkRuntimes names the nodes whose container runtime does not find the CNI plugins. An agent cannot
// see that, since the runtime never calls it, but the kubelet reports it in an Event for each pod.
// It covers the nodes of the checks that were already made, and needs a kubeconfig.
func (o *options) checkRuntimes(ctx context.Context, made []inspect.Check) []inspect.Check {
	var nodes []string
	for _, check := range made {
		nodes = append(nodes, check.Node)
	}
	nodes = slices.Compact(nodes)

	c, err := o.cluster()
	if errors.Is(err, errNoCluster) {
		return nil
	}
	if err != nil {
		return notChecked(runtimeCheck, nodes, err)
	}

	ctx, cancel := context.WithTimeout(ctx, runtimeCheckTimeout)
	defer cancel()
	events, err := get[corev1.EventList](ctx, c, "/api/v1/events", query{"fieldSelector": "reason=FailedCreatePodSandBox"})
	if err != nil {
		return notChecked(runtimeCheck, nodes, fmt.Errorf("list Events: %w", err))
	}
	if len(events.Items) == 0 {
		return nil
	}
	pending, err := get[corev1.PodList](ctx, c, "/api/v1/pods", query{"fieldSelector": "status.phase=Pending"})
	if err != nil {
		return notChecked(runtimeCheck, nodes, fmt.Errorf("list Pods: %w", err))
	}
	return missingPlugins(nodes, events.Items, pending.Items)
}

// missingPlugins returns at most one failure for each of the nodes. Events outlast their cause,
// so only the latest Event of a pod counts, and only while that pod has no address.
func missingPlugins(nodes []string, events []corev1.Event, pending []corev1.Pod) []inspect.Check {
	latest := latestEventByPod(events)
	failures := map[string]inspect.Check{}
	for _, pod := range pending {
		node := pod.Spec.NodeName
		if pod.Status.PodIP != "" || !slices.Contains(nodes, node) {
			continue
		}
		match := pluginNotFound.FindStringSubmatch(latest[pod.UID].Message)
		if match == nil {
			continue
		}
		plugin := match[1]
		directories := match[2]
		failures[node] = missingPluginFailure(pod, plugin, directories)
	}
	var checks []inspect.Check
	for _, node := range slices.Sorted(maps.Keys(failures)) {
		checks = append(checks, failures[node])
	}
	return checks
}

func latestEventByPod(events []corev1.Event) map[types.UID]corev1.Event {
	latest := map[types.UID]corev1.Event{}
	for _, event := range events {
		pod := event.InvolvedObject.UID
		if !event.LastTimestamp.Time.Before(latest[pod].LastTimestamp.Time) {
			latest[pod] = event
		}
	}
	return latest
}

// missingPluginFailure takes the runtime's search path as the CNI library prints it, with spaces between directories.
func missingPluginFailure(pod corev1.Pod, plugin, directories string) inspect.Check {
	firstDirectory, _, _ := strings.Cut(directories, " ")
	return inspect.Check{
		Node:   pod.Spec.NodeName,
		Name:   runtimeCheck,
		Result: inspect.Fail,
		Detail: fmt.Sprintf("pod %s/%s cannot start: the container runtime looks for the CNI plugin %q in %q, "+
			"and does not find it", pod.Namespace, pod.Name, plugin, directories),
		Remedy: fmt.Sprintf("if Plait brings that plugin, set the chart's cni.binDir=%s, or point the runtime at "+
			"Plait's directory (bin_dir in containerd's config.toml); otherwise install it there", firstDirectory),
	}
}
