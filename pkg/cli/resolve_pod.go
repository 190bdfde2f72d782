package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"net/netip"
	"slices"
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
	// maxListedObjects bounds the objects of one kind that are read for completion and for suggestions.
	maxListedObjects = 2000
)

// noSuchPodError means that a search has ended without finding the pod.
type noSuchPodError struct{ error }

// findOnePod is findPods for a command that needs one pod. Of several it takes the first.
func (o *options) findOnePod(ctx context.Context, text string) (endpoint, error) {
	pods, err := o.findPods(ctx, text)
	if err != nil {
		return endpoint{}, err
	}
	return pods[0], nil
}

// findPods returns the running pods that the name of a pod, a workload or a Service stands for, ready ones first.
// There is at least one. A pod on the host network has the kind endpointNode.
func (o *options) findPods(ctx context.Context, text string) ([]endpoint, error) {
	ref, err := parseReference(text)
	if err != nil {
		return nil, err
	}
	return o.unlessPod(ctx, ref, func() ([]endpoint, error) { return o.podsOf(ctx, ref) })
}

// findSwitchPods is findPods without the pods on the host network.
func (o *options) findSwitchPods(ctx context.Context, text string) ([]endpoint, error) {
	pods, err := o.findPods(ctx, text)
	if err != nil {
		return nil, err
	}
	return onPodNetwork(pods)
}

// unlessPod returns the pod that KIND/NAME names if KIND is read as a namespace. If there is none, it calls find.
func (o *options) unlessPod(ctx context.Context, ref reference, find func() ([]endpoint, error)) ([]endpoint, error) {
	if !ref.mayBeNamespaced() {
		return find()
	}
	pod, podErr := o.searchPod(ctx, ref.text)
	if podErr == nil {
		return []endpoint{pod}, nil
	}
	found, err := find()
	if err != nil && !errors.Is(podErr, errNoPod) {
		return nil, fmt.Errorf("%w. It may be a pod: %w", err, podErr)
	}
	return found, err
}

// podsOf is findPods for a reference whose kind is beyond doubt.
func (o *options) podsOf(ctx context.Context, ref reference) ([]endpoint, error) {
	switch ref.resource {
	case nodeResource, policyResource, clusterPolicyResource:
		return nil, ref.wrongKind("a pod, a workload or a Service")
	case nil, podResource:
		fullName, err := o.fullNameOf(ref)
		if err != nil {
			return nil, err
		}
		pod, err := o.findPod(ctx, fullName)
		if err != nil {
			return nil, err
		}
		return []endpoint{pod}, nil
	}
	return o.selectedPods(ctx, ref)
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
	wanted := nameOnNode(fullName)
	var searchErr error
	for pod, err := range o.podsOnNodes(ctx) {
		if err != nil {
			// Keep the first error, and go on: the pod may be on another node.
			searchErr = cmp.Or(searchErr, err)
			continue
		}
		if pod.name == wanted {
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
	default:
		pod, err := get[corev1.Pod](ctx, c, podResource.objectPath(fullName), nil)
		if err == nil {
			return podEndpoint(pod)
		}
		if !apierrors.IsNotFound(err) {
			return endpoint{}, fmt.Errorf("read pod %s: %w", fullName, err)
		}
	}
	return endpoint{}, errNoPod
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
		var listed []string
		listed, err = c.objectNames(ctx, podResource, "")
		names = append(names, listed...)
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
	if phase := pod.Status.Phase; phase == corev1.PodSucceeded || phase == corev1.PodFailed {
		// Its status keeps an address that may be another pod's by now.
		return e, fmt.Errorf("pod %s has ended: its phase is %s", e.name, phase)
	}
	if len(e.addresses) == 0 {
		return e, fmt.Errorf("pod %s has no address yet: it is %s", e.name, pod.Status.Phase)
	}
	return e, nil
}

// onPodNetwork leaves out the pods on the host network, and fails if that leaves none.
func onPodNetwork(pods []endpoint) ([]endpoint, error) {
	kept := filter(pods, func(pod endpoint) bool { return pod.kind == endpointPod })
	if len(kept) == 0 {
		return nil, fmt.Errorf("pod %s is on the host network, and so has no port on the switch", pods[0].name)
	}
	return kept, nil
}

// nodesOf returns the nodes of some pods, each once.
func nodesOf(pods []endpoint) []string {
	var nodes []string
	for _, pod := range pods {
		nodes = append(nodes, pod.node)
	}
	slices.Sort(nodes)
	return slices.Compact(nodes)
}

func namesOnNodes(pods []endpoint) []string {
	var names []string
	for _, pod := range pods {
		names = append(names, nameOnNode(pod.name))
	}
	return names
}

// nameOnNode returns the name under which its node lists the pod namespace/name.
func nameOnNode(fullName string) string {
	namespace, name, _ := strings.Cut(fullName, "/")
	return podname.Of(namespace, name)
}
