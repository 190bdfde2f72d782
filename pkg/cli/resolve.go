package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
	"github.com/plait-net/plait/pkg/internal/nearest"
	"github.com/plait-net/plait/pkg/internal/podname"
)

type endKind int

const (
	endPod endKind = iota
	endNode
	endOutside
)

// end is one end of a connection.
type end struct {
	name string
	kind endKind
	// node is "" for this one, and for an end outside.
	node      string
	addresses []netip.Addr
}

func (o *options) qualify(pod string) string {
	if strings.Contains(pod, "/") {
		return pod
	}
	namespace := "default"
	if c, err := o.cluster(); err == nil {
		namespace = c.namespace
	}
	return cmp.Or(o.namespace, namespace) + "/" + pod
}

// mostSearched bounds the nodes that are asked for their pods, one after another.
const mostSearched = 50

// knownPods returns the pods of this node, and with --via those of a bounded number of others.
func (o *options) knownPods(ctx context.Context, enough func(end) bool) (pods []end) {
	var nodes []string
	if o.onNode() && o.context == "" {
		nodes = []string{""}
	}
	if o.via != "" {
		names, _ := o.nodeNames(ctx)
		nodes = append(nodes, names[:min(len(names), mostSearched)]...)
	}
	for _, node := range nodes {
		reply, _ := o.ask(ctx, node, inspect.Request{Operation: inspect.OpPods})
		for _, p := range reply.Pods {
			if pods = append(pods, end{p.Name, endPod, node, p.Addresses}); enough(pods[len(pods)-1]) {
				return pods
			}
		}
	}
	return pods
}

func (o *options) podNames(ctx context.Context) (names []string, err error) {
	for _, pod := range o.knownPods(ctx, func(end) bool { return false }) {
		names = append(names, pod.name)
	}
	if c, missing := o.cluster(); missing == nil {
		var list corev1.PodList
		list, err = get[corev1.PodList](ctx, c, "/api/v1/pods", "limit", "2000")
		for _, pod := range list.Items {
			names = append(names, pod.Namespace+"/"+pod.Name)
		}
	}
	slices.Sort(names)
	return slices.Compact(names), err
}

type unknownError struct{ error }

// findPod takes namespace/name.
func (o *options) findPod(ctx context.Context, full string) (end, error) {
	namespace, name, _ := strings.Cut(full, "/")
	wanted := func(e end) bool { return e.name == podname.Of(namespace, name) && name != "" }
	if pods := o.knownPods(ctx, wanted); len(pods) > 0 && wanted(pods[len(pods)-1]) {
		return pods[len(pods)-1], nil
	}
	c, missing := o.cluster()
	if missing == nil && namespace != "" && name != "" && !strings.ContainsAny(name, "/%") {
		pod, err := get[corev1.Pod](ctx, c, "/api/v1/namespaces/"+namespace+"/pods/"+name)
		if err == nil {
			return podEnd(pod)
		} else if !apierrors.IsNotFound(err) {
			return end{}, fmt.Errorf("read pod %s: %w", full, err)
		}
	}
	names, _ := o.podNames(ctx)
	where := map[bool]string{false: " on this node (a kubeconfig would let others be found)"}[o.everywhere()]
	if nodes, _ := o.nodeNames(ctx); missing != nil && o.via != "" && len(nodes) > mostSearched {
		where = fmt.Sprintf(" on the first %d nodes (give its address to find one elsewhere)", mostSearched)
	}
	return end{}, unknownError{fmt.Errorf("no pod%s is named %q; the closest names are %s", where, full, cmp.Or(nearest.Names(full, names, 3), "none"))}
}

func podEnd(pod corev1.Pod) (end, error) {
	e := end{name: pod.Namespace + "/" + pod.Name, node: pod.Spec.NodeName}
	for _, ip := range pod.Status.PodIPs {
		if addr, err := netip.ParseAddr(ip.IP); err == nil {
			e.addresses = append(e.addresses, addr)
		}
	}
	if pod.Spec.HostNetwork {
		e.kind = endNode
	}
	if len(e.addresses) == 0 {
		return e, fmt.Errorf("pod %s has no address yet: it is %s", e.name, pod.Status.Phase)
	}
	return e, nil
}

// resolve takes a pod, a node or an address.
func (t *tracer) resolve(ctx context.Context, text string) (end, error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return t.locate(ctx, addr.Unmap().WithZone("")), nil
	}
	if i := slices.IndexFunc(t.nodes, func(n api.Node) bool { return n.Name == text }); i >= 0 {
		return nodeEnd(t.nodes[i]), nil
	}
	e, err := t.findPod(ctx, t.qualify(text))
	if errors.As(err, new(unknownError)) && !strings.Contains(text, "/") {
		var names []string
		for _, n := range t.nodes {
			names = append(names, n.Name)
		}
		err = fmt.Errorf("%w. Nor is a node; the closest are %s", err, cmp.Or(nearest.Names(text, names, 3), "none"))
	}
	return e, err
}

// nodeEnd has the node's own address first, and then its gateways.
func nodeEnd(n api.Node) end {
	e := end{name: n.Name, kind: endNode, node: n.Name, addresses: []netip.Addr{n.Address}}
	for _, subnet := range n.Subnets {
		e.addresses = append(e.addresses, subnet.Addr().Next())
	}
	return e
}

// locate says what has an address.
func (t *tracer) locate(ctx context.Context, addr netip.Addr) end {
	e := end{name: addr.String(), kind: endOutside, addresses: []netip.Addr{addr}}
	for _, n := range t.nodes {
		if slices.Contains(nodeEnd(n).addresses, addr) {
			e.kind, e.node = endNode, n.Name
		} else if n.Problem == "" && slices.ContainsFunc(n.Subnets, func(p netip.Prefix) bool { return p.Contains(addr) }) {
			e.kind, e.node = endPod, n.Name
		}
	}
	if len(t.nodes) == 0 { // the agent is down
		has := func(pod end) bool { return slices.Contains(pod.addresses, addr) }
		if pods := t.knownPods(ctx, has); len(pods) > 0 && has(pods[len(pods)-1]) {
			e.kind, e.node = endPod, pods[len(pods)-1].node
		}
	}
	return e
}
