package kube

import (
	"context"
	"net/netip"
	"slices"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
)

// Self is what an agent reads from its own Node beyond what it reads from all.
type Self struct {
	UID    string
	Labels map[string]string
	// Annotations has Plait's alone.
	Annotations map[string]string
	// NetworkAvailable is true if the NetworkUnavailable condition is False.
	NetworkAvailable bool
	HasSubnet        bool
}

const (
	nodesPath = "/api/v1/nodes"
	labelOS   = "kubernetes.io/os"
)

type node struct {
	cluster.Node
	self *Self
	// otherOS is true if its label names a system that Plait does not run on. Such a Node is no peer.
	otherOS bool
}

// Self returns the latest version of the Node that FollowNodes takes for its own, or nil before the first.
// It must not be changed.
func (c *Client) Self() *Self { return c.self.Load() }

// FollowNodes keeps view up to date until ctx ends. It calls selfChanged, which must
// not block, with each version of the Node named self.
func (c *Client) FollowNodes(ctx context.Context, self string, view *cluster.View, selfChanged func()) {
	sink := &nodeSink{
		self: self,
		view: view,
		own: func(node *Self) {
			c.self.Store(node)
			selfChanged()
		},
		// In a pod, the agent calls only the API server's Service address. A subnet must not cover its real one either.
		listed:     func() { _, _ = c.Advertised(ctx) },
		setTrouble: c.nodes.setContentErr,
	}
	decode := func(d *decoder, b []byte) node { return decodeNode(d, b, self) }
	resource[node]{client: c, node: self, kind: "Nodes", path: nodesPath, decode: decode, health: &c.nodes}.follow(ctx, sink)
}

// listNode returns an up-to-date list with the Node of that name, or with none. h takes the errors.
func (c *Client) listNode(ctx context.Context, name string, h *health) (*list, error) {
	one := resource[struct{}]{
		client:   c,
		kind:     "Nodes",
		path:     nodesPath,
		selector: fields.OneTermEqualSelector("metadata.name", name).String(),
		decode:   func(*decoder, []byte) struct{} { return struct{}{} },
		health:   h,
	}
	found, err := one.list(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	return found.(*list), nil
}

// NodesTrouble returns why the view that FollowNodes keeps may be out of date, or nil.
func (c *Client) NodesTrouble() error { return c.nodes.trouble() }

func decodeNode(d *decoder, b []byte, self string) (n node) {
	meta, spec, status := d.parts(b)
	var announced annotations
	for number, value := range d.fields(meta) {
		switch number {
		case metaName:
			n.Name = string(value)
		case metaCreationTimestamp:
			n.Created = d.seconds(value)
		case metaLabels:
			if key, value := d.pair(value); string(key) == labelOS {
				n.otherOS = string(value) != "linux"
			}
		case metaAnnotations:
			key, value := d.pair(value)
			announced.read(&n.Node, key, value)
		}
	}
	announced.finish(&n.Node)
	n.Subnets = decodeSubnets(d, spec)
	n.Addresses = decodeAddresses(d, status)
	if !n.Underlay.IsValid() && len(n.Addresses) > 0 {
		n.Underlay = n.Addresses[0]
	}
	if n.Name == self {
		n.self = decodeSelf(d, meta, status)
		n.self.HasSubnet = len(n.Subnets) > 0
	}
	return n
}

func decodeSubnets(d *decoder, spec []byte) (subnets []netip.Prefix) {
	for number, value := range d.fields(spec) {
		if number != nodeSpecPodCIDR && number != nodeSpecPodCIDRs {
			continue
		}
		// podCIDR repeats the first of podCIDRs.
		subnet, err := netip.ParsePrefix(string(value))
		if err == nil && !slices.Contains(subnets, subnet.Masked()) {
			subnets = append(subnets, subnet.Masked())
		}
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return subnets
}

// decodeAddresses returns the internal addresses, and then the external ones.
func decodeAddresses(d *decoder, status []byte) (addresses []netip.Addr) {
	var external []netip.Addr
	for number, value := range d.fields(status) {
		if number != nodeStatusAddresses {
			continue
		}
		switch kind, text := d.pair(value); string(kind) {
		case "InternalIP":
			addresses = appendNew(addresses, parseAddress(text))
		case "ExternalIP":
			external = append(external, parseAddress(text))
		}
	}
	for _, addr := range external {
		addresses = appendNew(addresses, addr)
	}
	return addresses
}

// appendNew leaves out an address that is invalid or there already.
func appendNew(addresses []netip.Addr, addr netip.Addr) []netip.Addr {
	if !addr.IsValid() || slices.Contains(addresses, addr) {
		return addresses
	}
	return append(addresses, addr)
}

func parseAddress(text []byte) netip.Addr {
	addr, _ := netip.ParseAddr(string(text))
	return addr.Unmap().WithZone("")
}

func decodeSelf(d *decoder, meta, status []byte) *Self {
	self := &Self{Labels: map[string]string{}, Annotations: map[string]string{}}
	for number, value := range d.fields(meta) {
		switch number {
		case metaUID:
			self.UID = string(value)
		case metaLabels:
			key, value := d.pair(value)
			self.Labels[string(key)] = string(value)
		case metaAnnotations:
			if key, value := d.pair(value); strings.HasPrefix(string(key), api.AnnotationPrefix) {
				self.Annotations[string(key)] = string(value)
			}
		}
	}
	for number, value := range d.fields(status) {
		if number != nodeStatusConditions {
			continue
		}
		if kind, state := d.pair(value); string(kind) == conditionUnavailable {
			self.NetworkAvailable = string(state) == "False"
		}
	}
	return self
}
