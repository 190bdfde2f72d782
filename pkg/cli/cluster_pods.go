package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/plait-net/plait/pkg/internal/nearest"
)

// The labels of Plait's own pods.
const (
	plaitSelector  = "app.kubernetes.io/name=plait"
	componentLabel = "app.kubernetes.io/component"
	componentAgent = "agent"
	componentOVS   = "ovs"
)

var errNoPlaitPods = errors.New("this cluster has no pod of Plait's")

// plaitPods are Plait's pods on one node, by component.
type plaitPods map[string]corev1.Pod

// podsByNode returns Plait's own pods. It asks the API server until it has found them once.
func (c *cluster) podsByNode(ctx context.Context) (map[string]plaitPods, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.byNode) > 0 {
		return c.byNode, nil
	}
	// Anyone can give a pod Plait's labels, so other namespaces count only if kube-system has no such pod.
	for _, path := range []string{"/api/v1/namespaces/kube-system/pods", "/api/v1/pods"} {
		list, err := get[corev1.PodList](ctx, c, path, query{"labelSelector": plaitSelector})
		if err != nil {
			return nil, fmt.Errorf("find Plait's pods: %w", err)
		}
		c.byNode = groupByNode(list.Items)
		c.byNodeAt = time.Now()
		if len(c.byNode) > 0 {
			return c.byNode, nil
		}
	}
	return nil, errNoPlaitPods
}

// doubtPods makes podsByNode ask again, unless it has just done so.
func (c *cluster) doubtPods() {
	const fresh = 5 * time.Second
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.byNodeAt) > fresh {
		c.byNode = nil
	}
}

// groupByNode keeps one host-network pod for each node and component, and prefers one that is running.
func groupByNode(pods []corev1.Pod) map[string]plaitPods {
	byNode := map[string]plaitPods{}
	for _, pod := range pods {
		node := pod.Spec.NodeName
		if node == "" || !pod.Spec.HostNetwork {
			continue
		}
		if byNode[node] == nil {
			byNode[node] = plaitPods{}
		}
		component := pod.Labels[componentLabel]
		if !running(byNode[node][component]) {
			byNode[node][component] = pod
		}
	}
	return byNode
}

func running(pod corev1.Pod) bool {
	return len(pod.Status.ContainerStatuses) > 0 && pod.Status.ContainerStatuses[0].State.Running != nil
}

// ready heeds the Pod's condition too. When a node dies, only that changes, since no kubelet reports on the container.
func ready(pod corev1.Pod) bool {
	return running(pod) && pod.Status.ContainerStatuses[0].Ready && hasReadyCondition(pod)
}

func hasReadyCondition(pod corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// healthiestNode returns a node whose agent is ready, or else one whose agent is running, or else any.
func (c *cluster) healthiestNode(ctx context.Context) (string, error) {
	byNode, err := c.podsByNode(ctx)
	if err != nil {
		return "", err
	}
	fallback := ""
	for _, node := range slices.Sorted(maps.Keys(byNode)) {
		agent := byNode[node][componentAgent]
		if ready(agent) {
			return node, nil
		}
		if fallback == "" || running(agent) {
			fallback = node
		}
	}
	return fallback, nil
}

// exec makes a call in a node's agent pod. If that is not running, it uses the node's OVS pod.
func (c *cluster) exec(ctx context.Context, node string, call remoteCall, stderr io.Writer) error {
	byNode, err := c.podsByNode(ctx)
	if err != nil {
		return err
	}
	pods, found := byNode[node]
	if !found {
		closest := nearest.Names(node, slices.Collect(maps.Keys(byNode)), maxSuggestions)
		return fmt.Errorf("no node of that name has a pod of Plait's; the closest names are %s", closest)
	}

	pod := pods[componentAgent]
	call.request.SwitchOnly = !running(pod)
	if call.request.SwitchOnly {
		pod = pods[componentOVS]
	}
	if !running(pod) {
		return errors.New("neither the agent's pod nor the switch's is running there")
	}

	executor, err := c.executor(pod, call.command)
	if err != nil {
		return err
	}
	streams := remotecommand.StreamOptions{Stdin: call.stdin(), Stdout: call.stdout, Stderr: stderr}
	return executor.StreamWithContext(ctx, streams)
}

// executor prepares to run a command of plaitctl in a pod. Like kubectl, it tries WebSocket first, and then SPDY.
func (c *cluster) executor(pod corev1.Pod, command string) (remotecommand.Executor, error) {
	url := c.rest.Post().
		AbsPath("/api/v1/namespaces", pod.Namespace, "pods", pod.Name, "exec").
		Param("container", pod.Spec.Containers[0].Name).
		Param("command", "plaitctl").
		Param("command", command).
		Param("stdin", "true").
		Param("stdout", "true").
		Param("stderr", "true").
		URL()
	websocket, err := remotecommand.NewWebSocketExecutor(c.config, http.MethodGet, url.String())
	if err != nil {
		return nil, err
	}
	spdy, err := remotecommand.NewSPDYExecutor(c.config, http.MethodPost, url)
	if err != nil {
		return nil, err
	}
	return remotecommand.NewFallbackExecutor(websocket, spdy, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	})
}
