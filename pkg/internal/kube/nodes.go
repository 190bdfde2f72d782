package kube

import (
	"context"
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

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
}

const (
	nodesPath = "/api/v1/nodes"
	labelOS   = "kubernetes.io/os"
	// fieldLabels is the number of the labels in an object's metadata.
	fieldLabels = 11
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
		setTrouble: func(err error) { c.setTrouble(self, err) },
	}
	decode := func(d *decoder, b []byte) node { return decodeNode(d, b, self) }
	resource[node]{client: c, kind: "Nodes", path: nodesPath, decode: decode}.follow(ctx, sink)
}

func decodeNode(d *decoder, b []byte, self string) (n node) {
	meta, spec, status := d.parts(b)
	for number, value := range d.fields(meta) {
		switch number {
		case 1:
			n.Name = string(value)
		case 8:
			seconds, _ := d.pair(value)
			n.Created = int64(varint(seconds))
		case fieldLabels:
			if key, value := d.pair(value); string(key) == labelOS {
				n.otherOS = string(value) != "linux"
			}
		case 12:
			switch key, value := d.pair(value); string(key) {
			case api.AnnotationUnderlay:
				n.Underlay = parseAddress(value)
			case api.AnnotationTunnel:
				n.Tunnel = string(value[:min(len(value), 20)])
			case api.AnnotationMTU:
				n.MTU, _ = strconv.Atoi(string(value))
			}
		}
	}
	n.Subnets, n.Addresses = decodeSubnets(d, spec), decodeAddresses(d, status)
	if !n.Underlay.IsValid() && len(n.Addresses) > 0 {
		n.Underlay = n.Addresses[0]
	}
	if n.Name == self {
		n.self = decodeSelf(d, meta, status)
	}
	return n
}

func decodeSubnets(d *decoder, spec []byte) (subnets []netip.Prefix) {
	for number, value := range d.fields(spec) {
		if number != 1 && number != 7 { // podCIDR repeats the first of podCIDRs
			continue
		}
		if subnet, err := netip.ParsePrefix(string(value)); err == nil && !slices.Contains(subnets, subnet.Masked()) {
			subnets = append(subnets, subnet.Masked())
		}
	}
	slices.SortFunc(subnets, netip.Prefix.Compare)
	return subnets
}

// decodeAddresses returns the internal addresses, and then the external ones.
func decodeAddresses(d *decoder, status []byte) (addresses []netip.Addr) {
	internal := 0
	for number, value := range d.fields(status) {
		if number != 5 {
			continue
		}
		kind, text := d.pair(value)
		if string(kind) != "InternalIP" && string(kind) != "ExternalIP" {
			continue
		}
		switch addr := parseAddress(text); {
		case !addr.IsValid():
		case string(kind) == "InternalIP" && !slices.Contains(addresses[:internal], addr):
			addresses = slices.Insert(slices.DeleteFunc(addresses, func(a netip.Addr) bool { return a == addr }), internal, addr)
			internal++
		case !slices.Contains(addresses, addr):
			addresses = append(addresses, addr)
		}
	}
	return addresses
}

func parseAddress(text []byte) netip.Addr {
	addr, _ := netip.ParseAddr(string(text))
	return addr.Unmap().WithZone("")
}

func decodeSelf(d *decoder, meta, status []byte) *Self {
	self := &Self{Labels: map[string]string{}, Annotations: map[string]string{}}
	for number, value := range d.fields(meta) {
		switch number {
		case 5:
			self.UID = string(value)
		case fieldLabels:
			key, value := d.pair(value)
			self.Labels[string(key)] = string(value)
		case 12:
			if key, value := d.pair(value); strings.HasPrefix(string(key), api.AnnotationPrefix) {
				self.Annotations[string(key)] = string(value)
			}
		}
	}
	for number, value := range d.fields(status) {
		if number == 4 {
			if kind, state := d.pair(value); string(kind) == "NetworkUnavailable" {
				self.NetworkAvailable = string(state) == "False"
			}
		}
	}
	return self
}

// Announce sets annotations of a Node, removing those with an empty value, and
// if asked to, marks its network as available. The status subresource takes both.
func (c *Client) Announce(ctx context.Context, name string, annotations map[string]string, available bool) error {
	type condition struct {
		Type       string      `json:"type"`
		Status     string      `json:"status"`
		Reason     string      `json:"reason"`
		Message    string      `json:"message"`
		Heartbeat  metav1.Time `json:"lastHeartbeatTime"`
		Transition metav1.Time `json:"lastTransitionTime"`
	}
	var patch struct {
		Metadata struct {
			Annotations map[string]*string `json:"annotations"`
		} `json:"metadata"`
		Status struct {
			Conditions []condition `json:"conditions,omitempty"`
		} `json:"status"`
	}
	patch.Metadata.Annotations = map[string]*string{}
	for key, value := range annotations {
		if patch.Metadata.Annotations[key] = nil; value != "" {
			patch.Metadata.Annotations[key] = &value
		}
	}
	if now := metav1.Now(); available {
		patch.Status.Conditions = []condition{{"NetworkUnavailable", "False", "PlaitIsUp", "Plait serves pods on this node", now, now}}
	}
	body, err := json.Marshal(patch)
	if err == nil {
		err = c.rest.Patch(types.StrategicMergePatchType).AbsPath(nodesPath, name, "status").Body(body).Do(ctx).Error()
	}
	if err != nil {
		return fmt.Errorf("update Node %s: %w", name, err)
	}
	return nil
}
