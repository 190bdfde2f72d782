package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/plait-net/plait/pkg/internal/inspect"
	"github.com/plait-net/plait/pkg/internal/nearest"
	"github.com/plait-net/plait/pkg/internal/podname"
)

const (
	// maxSearchedNodes bounds the nodes that are asked for their pods, since they are asked one after another.
	maxSearchedNodes = 50
	// maxListedPods bounds the Pods that are read for completion and for suggestions.
	maxListedPods = 2000
)

// noSuchPodError means that a search has ended without finding the pod.
type noSuchPodError struct{ error }

// qualify returns namespace/name. A bare name gets the namespace of --namespace, or else that of the kubeconfig.
func (o *options) qualify(name string) (string, error) {
	if strings.Contains(name, "/") {
		return name, nil
	}
	if o.namespace != "" {
		return o.namespace + "/" + name, nil
	}
	c, err := o.cluster()
	if errors.Is(err, errNoCluster) {
		return corev1.NamespaceDefault + "/" + name, nil
	}
	if err != nil {
		return "", fmt.Errorf("find the namespace of %q: %w", name, err)
	}
	return c.namespace + "/" + name, nil
}

// findPod is searchPod, with suggestions if there is no such pod.
func (o *options) findPod(ctx context.Context, fullName string) (endpoint, error) {
	pod, err := o.searchPod(ctx, fullName)
	if errors.Is(err, errNoPod) {
		return endpoint{}, o.noSuchPod(ctx, fullName)
	}
	return pod, err
}

var errNoPod = errors.New("there is no such pod")

// searchPod looks for the pod namespace/name: first on the nodes that can be asked directly, and then in Kubernetes.
func (o *options) searchPod(ctx context.Context, fullName string) (endpoint, error) {
	namespace, name, _ := strings.Cut(fullName, "/")
	nameOnNode := podname.Of(namespace, name)
	var searchErr error
	for pod, err := range o.podsOnNodes(ctx) {
		if err != nil {
			// Keep the first error, and go on: the pod may be on another node.
			searchErr = cmp.Or(searchErr, err)
			continue
		}
		if name != "" && pod.name == nameOnNode {
			return pod, nil
		}
	}

	c, err := o.cluster()
	switch {
	case errors.Is(err, errNoCluster):
		if searchErr != nil {
			return endpoint{}, fmt.Errorf("look for pod %s: %w", fullName, searchErr)
		}
	case err != nil:
		return endpoint{}, fmt.Errorf("look for pod %s: %w", fullName, err)
	case canBePod(namespace, name):
		pod, err := get[corev1.Pod](ctx, c, "/api/v1/namespaces/"+namespace+"/pods/"+name, nil)
		if err == nil {
			return podEndpoint(pod)
		}
		if !apierrors.IsNotFound(err) {
			return endpoint{}, fmt.Errorf("read pod %s: %w", fullName, err)
		}
	}
	return endpoint{}, errNoPod
}

// canBePod reports whether a namespace and a name are fit to go into a Pod's URL.
func canBePod(namespace, name string) bool {
	if namespace == "" || name == "" {
		return false
	}
	return !strings.ContainsAny(name, "/%")
}

// noSuchPod returns the error for a pod that was not found. It says how far the search went, and suggests names.
func (o *options) noSuchPod(ctx context.Context, fullName string) error {
	// The suggestions are a courtesy, so an incomplete list will do.
	names, _ := o.podNames(ctx)
	closest := cmp.Or(nearest.Names(fullName, names, maxSuggestions), "none")
	return noSuchPodError{fmt.Errorf("no pod%s is named %q; the closest names are %s", o.searchScope(ctx), fullName, closest)}
}

// searchScope says where findPod has looked, or returns "" if that was the whole cluster.
func (o *options) searchScope(ctx context.Context) string {
	if _, err := o.cluster(); err == nil {
		return ""
	}
	if o.via == "" {
		return " on this node (a kubeconfig would let others be found)"
	}
	if nodes, _ := o.nodeNames(ctx); len(nodes) > maxSearchedNodes {
		return fmt.Sprintf(" on the first %d nodes (give its address to find one elsewhere)", maxSearchedNodes)
	}
	return ""
}

// podsOnNodes yields the pods of this node, and with --via those of other nodes. It asks a node only when its turn comes.
// It yields an error for each request that fails, and then goes on.
func (o *options) podsOnNodes(ctx context.Context) iter.Seq2[endpoint, error] {
	return func(yield func(endpoint, error) bool) {
		nodes, err := o.nodesToSearch(ctx)
		if err != nil && !yield(endpoint{}, err) {
			return
		}
		for _, node := range nodes {
			reply, err := o.ask(ctx, node, inspect.Request{Operation: inspect.OpPods})
			if err != nil && !yield(endpoint{}, err) {
				return
			}
			for _, pod := range reply.Pods {
				if !yield(endpoint{name: pod.Name, kind: endpointPod, node: node, addresses: pod.Addresses}, nil) {
					return
				}
			}
		}
	}
}

// nodesToSearch returns the nodes that podsOnNodes asks. With an error, it still returns those that it knows.
func (o *options) nodesToSearch(ctx context.Context) ([]string, error) {
	var nodes []string
	if o.isLocal() {
		nodes = append(nodes, thisNode)
	}
	if o.via == "" {
		return nodes, nil
	}
	names, err := o.nodeNames(ctx)
	if err != nil {
		return nodes, fmt.Errorf("list the nodes: %w", err)
	}
	return append(nodes, firstN(names, maxSearchedNodes)...), nil
}

// podNames lists the pods that findPod could find. With an error, it still returns those that it has.
func (o *options) podNames(ctx context.Context) (names []string, err error) {
	for pod, nodeErr := range o.podsOnNodes(ctx) {
		if nodeErr == nil {
			names = append(names, pod.name)
		}
	}
	if c, clusterErr := o.cluster(); clusterErr == nil {
		var list corev1.PodList
		list, err = get[corev1.PodList](ctx, c, "/api/v1/pods", query{"limit": strconv.Itoa(maxListedPods)})
		for _, pod := range list.Items {
			names = append(names, pod.Namespace+"/"+pod.Name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names), err
}

func podEndpoint(pod corev1.Pod) (endpoint, error) {
	e := endpoint{name: pod.Namespace + "/" + pod.Name, kind: endpointPod, node: pod.Spec.NodeName}
	if pod.Spec.HostNetwork {
		e.kind = endpointNode
	}
	for _, ip := range pod.Status.PodIPs {
		if addr, err := netip.ParseAddr(ip.IP); err == nil {
			e.addresses = append(e.addresses, addr)
		}
	}
	if len(e.addresses) == 0 {
		return e, fmt.Errorf("pod %s has no address yet: it is %s", e.name, pod.Status.Phase)
	}
	return e, nil
}
