package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/streaming/pkg/httpstream"

	"github.com/plait-net/plait/pkg/internal/inspect"
	"github.com/plait-net/plait/pkg/internal/nearest"
)

var errNoCluster = errors.New("reaching another node needs a kubeconfig, or --via")

// cluster is the user's own way into Kubernetes, so its access rules apply.
type cluster struct {
	config    *rest.Config
	rest      *rest.RESTClient
	namespace string

	mu     sync.Mutex
	byNode map[string]plaitPods
}

// plaitPods are Plait's pods on one node, by component.
type plaitPods map[string]corev1.Pod

func (o *options) connect() (*cluster, error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath, rules.MigrationRules = o.kubeconfig, nil
	raw, err := rules.Load()
	if err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	if len(raw.Clusters) == 0 { // a pod's service account is not the user's
		return nil, errNoCluster
	}
	loader := clientcmd.NewNonInteractiveClientConfig(*raw, o.context, &clientcmd.ConfigOverrides{}, rules)
	c := &cluster{}
	if c.config, err = loader.ClientConfig(); err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	c.namespace, _, _ = loader.Namespace()
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, corev1.SchemeGroupVersion)
	c.config.GroupVersion, c.config.QPS, c.config.UserAgent = &corev1.SchemeGroupVersion, -1, "plaitctl"
	c.config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	c.rest, err = rest.RESTClientFor(c.config)
	return c, err
}

// fetch returns the body at a path. params are pairs of a name and a value.
func (c *cluster) fetch(ctx context.Context, path string, params ...string) ([]byte, error) {
	ctx, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	request := c.rest.Get().AbsPath(path)
	for pair := range slices.Chunk(params, 2) {
		request.Param(pair[0], pair[1])
	}
	result := request.Do(ctx)
	body, _ := result.Raw()
	return body, result.Error()
}

func get[T any](ctx context.Context, c *cluster, path string, params ...string) (object T, err error) {
	body, err := c.fetch(ctx, path, params...)
	if err == nil {
		err = json.Unmarshal(body, &object)
	}
	return object, err
}

// agents returns Plait's pods by node.
func (c *cluster) agents(ctx context.Context) (map[string]plaitPods, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Anyone can give a pod Plait's labels, so the usual namespace is believed first.
	for _, path := range []string{"/api/v1/namespaces/kube-system/pods", "/api/v1/pods"} {
		if len(c.byNode) > 0 {
			break
		}
		list, err := get[corev1.PodList](ctx, c, path, "labelSelector", "app.kubernetes.io/name=plait")
		if err != nil {
			return nil, fmt.Errorf("find Plait's pods: %w", err)
		}
		c.byNode = map[string]plaitPods{}
		for _, pod := range list.Items {
			if node := pod.Spec.NodeName; node != "" && pod.Spec.HostNetwork {
				if c.byNode[node] == nil {
					c.byNode[node] = plaitPods{}
				}
				if component := pod.Labels["app.kubernetes.io/component"]; !running(c.byNode[node][component]) {
					c.byNode[node][component] = pod
				}
			}
		}
	}
	if len(c.byNode) == 0 {
		return nil, errors.New("this cluster has no pod of Plait's")
	}
	return c.byNode, nil
}

func running(pod corev1.Pod) bool {
	return len(pod.Status.ContainerStatuses) > 0 && pod.Status.ContainerStatuses[0].State.Running != nil
}

// anyAgent returns a node whose agent is ready, if there is one.
func (c *cluster) anyAgent(ctx context.Context) (best string, err error) {
	agents, err := c.agents(ctx)
	for _, node := range slices.Sorted(maps.Keys(agents)) {
		if pod := agents[node]["agent"]; running(pod) && pod.Status.ContainerStatuses[0].Ready {
			return node, nil
		} else if best == "" || running(pod) {
			best = node
		}
	}
	return best, err
}

// exec runs a request in a node's agent pod, or in its OVS pod if that one is not running.
func (c *cluster) exec(ctx context.Context, node string, request inspect.Request, stdout, stderr io.Writer) error {
	agents, err := c.agents(ctx)
	if err != nil {
		return err
	}
	pod := agents[node]["agent"]
	if request.SwitchOnly = !running(pod); request.SwitchOnly {
		pod = agents[node]["ovs"]
	}
	switch {
	case agents[node] == nil:
		return fmt.Errorf("no node of that name has a pod of Plait's; the closest names are %s", nearest.Names(node, slices.Collect(maps.Keys(agents)), 3))
	case !running(pod):
		return errors.New("neither the agent's pod nor the switch's is running there")
	}
	url := c.rest.Post().AbsPath("/api/v1/namespaces", pod.Namespace, "pods", pod.Name, "exec").Param("container", pod.Spec.Containers[0].Name).
		Param("command", "plaitctl").Param("command", "answer").Param("stdin", "true").Param("stdout", "true").Param("stderr", "true").URL()
	websocket, websocketErr := remotecommand.NewWebSocketExecutor(c.config, http.MethodGet, url.String())
	spdy, spdyErr := remotecommand.NewSPDYExecutor(c.config, http.MethodPost, url)
	if err := cmp.Or(websocketErr, spdyErr); err != nil {
		return err
	}
	executor, err := remotecommand.NewFallbackExecutor(websocket, spdy, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	})
	if err != nil {
		return err
	}
	return executor.StreamWithContext(ctx, remotecommand.StreamOptions{Stdin: encoded(request), Stdout: stdout, Stderr: stderr})
}
