package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/nearest"
)

type endpointKind int

const (
	endpointPod endpointKind = iota
	// endpointNode is a node, or a pod on the host network.
	endpointNode
	// endpointOutside is any other address, including a Service's.
	endpointOutside
)

// endpoint is the source or the destination of a connection.
type endpoint struct {
	name string
	kind endpointKind
	// node is where the endpoint is, and may be thisNode. It is empty for an endpoint outside.
	node      string
	addresses []netip.Addr
}

// resolve finds what the user means by an address, a node's name, or a name that findPods takes, tried in that order.
// It returns several endpoints for the pods of a workload or a Service, and never none.
func (t *tracer) resolve(ctx context.Context, text string) ([]endpoint, error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return []endpoint{t.locate(ctx, addr.Unmap().WithZone(""))}, nil
	}
	if node, err := t.findNode(text); err == nil {
		return node, nil
	}
	ref, err := parseReference(text)
	if err != nil {
		return nil, err
	}
	if ref.resource == nodeResource {
		return t.unlessPod(ctx, ref, func() ([]endpoint, error) { return t.findNode(ref.name) })
	}

	pods, err := t.findPods(ctx, text)
	mayMeanNode := ref.name == text
	if mayMeanNode && errors.As(err, new(noSuchPodError)) {
		if t.nodesErr != nil {
			return nil, fmt.Errorf("%w. It may be a node: %w", err, t.nodesErr)
		}
		return nil, fmt.Errorf("%w. Nor is a node; the closest are %s", err, t.closestNodes(text))
	}
	return pods, err
}

// findNode returns a list of one, as resolve does.
func (t *tracer) findNode(name string) ([]endpoint, error) {
	if t.nodesErr != nil {
		return nil, fmt.Errorf("look for node %s: %w", name, t.nodesErr)
	}
	i := slices.IndexFunc(t.nodes, func(node api.Node) bool { return node.Name == name })
	if i < 0 {
		return nil, fmt.Errorf("no node is named %q; the closest names are %s", name, t.closestNodes(name))
	}
	return []endpoint{nodeEndpoint(t.nodes[i])}, nil
}

func (t *tracer) closestNodes(name string) string {
	return cmp.Or(nearest.Names(name, namesOf(t.nodes), maxSuggestions), "none")
}

// pick returns the first of a name's endpoints that is preferred, or else the first. It notes a choice among several.
func (t *tracer) pick(text string, endpoints []endpoint, preferred func(endpoint) bool) endpoint {
	picked := endpoints[max(slices.IndexFunc(endpoints, preferred), 0)]
	if len(endpoints) > 1 {
		t.choices = append(t.choices, fmt.Sprintf("%s has %d pods, and %s was traced.", text, len(endpoints), picked.name))
	}
	return picked
}

// nodeEndpoint lists the node's own address first, and then those of its gateway.
func nodeEndpoint(node api.Node) endpoint {
	addresses := []netip.Addr{node.Address}
	for _, subnet := range node.Subnets {
		addresses = append(addresses, flows.Gateway(subnet))
	}
	return endpoint{name: node.Name, kind: endpointNode, node: node.Name, addresses: addresses}
}

// locate says whether an address is a node's, lies in a node's pod subnet, or is outside the cluster.
func (t *tracer) locate(ctx context.Context, addr netip.Addr) endpoint {
	found := endpoint{name: addr.String(), kind: endpointOutside, addresses: []netip.Addr{addr}}
	for _, node := range t.nodes {
		inOverlay := node.Problem == ""
		switch {
		case slices.Contains(nodeEndpoint(node).addresses, addr):
			found.kind = endpointNode
			found.node = node.Name
		case inOverlay && subnetsContain(node.Subnets, addr):
			found.kind = endpointPod
			found.node = node.Name
		}
	}
	if len(t.nodes) > 0 {
		return found
	}

	// The agent is down, but a node can list its pods without it. If that
	// fails too, trace reports nodesErr wherever the verdict depends on the answer.
	for pod, err := range t.podsOnNodes(ctx) {
		if err == nil && slices.Contains(pod.addresses, addr) {
			found.kind = endpointPod
			found.node = pod.node
			break
		}
	}
	return found
}

// inPodSubnet reports whether an address lies in a pod subnet of any node.
func (t *tracer) inPodSubnet(addr netip.Addr) bool {
	return slices.ContainsFunc(t.nodes, func(node api.Node) bool { return subnetsContain(node.Subnets, addr) })
}

func subnetsContain(subnets []netip.Prefix, addr netip.Addr) bool {
	return slices.ContainsFunc(subnets, func(subnet netip.Prefix) bool { return subnet.Contains(addr) })
}
