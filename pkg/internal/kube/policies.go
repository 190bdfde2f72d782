package kube

import (
	"context"
	"errors"
	"net/http"
	"sync"
	"time"
	"unique"

	"google.golang.org/protobuf/encoding/protowire"
	networkingv1 "k8s.io/api/networking/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/plait-net/plait/pkg/internal/podname"
	"github.com/plait-net/plait/pkg/internal/policy"
)

const policiesPath = "/apis/networking.k8s.io/v1/networkpolicies"

// FollowPolicies feeds a store with NetworkPolicies, Namespaces and the Pods of one node, until ctx ends.
func (c *Client) FollowPolicies(ctx context.Context, node string, store *policy.Store) {
	var watches sync.WaitGroup
	watches.Go(func() {
		policies := resource[*policy.Policy]{
			client: c, kind: "NetworkPolicies", path: policiesPath, decode: decodePolicy, progress: &c.policies,
		}
		policies.follow(ctx, store.Policies())
	})
	watches.Go(func() {
		resource[policy.Namespace]{client: c, kind: "Namespaces", path: "/api/v1/namespaces", decode: decodeNamespace}.follow(ctx, store.Namespaces())
	})
	own := fields.OneTermEqualSelector("spec.nodeName", node).String()
	resource[*policy.Pod]{client: c, kind: "Pods", path: "/api/v1/pods", selector: own, decode: decodePod}.follow(ctx, store.OwnPods())
	watches.Wait()
}

// PoliciesBehind reports whether the API server may have policies that the store lacks.
// Unless the server is down, it waits for their watch to catch up until ctx ends.
func (c *Client) PoliciesBehind(ctx context.Context) bool {
	if c.policies.current() {
		return false
	}
	// The first probe may fail only because it went over a connection from before an outage.
	const probes = 2
	for range probes {
		if !c.isDown(ctx) {
			caughtUp := func(context.Context) (bool, error) { return c.policies.current(), nil }
			return wait.PollUntilContextCancel(ctx, 10*time.Millisecond, true, caughtUp) != nil
		}
	}
	return false
}

// isDown reports whether the API server cannot take new policies from anyone.
// One that throttles or refuses this agent, or is slow to answer, is not down.
func (c *Client) isDown(ctx context.Context) bool {
	err := c.rest.Get().AbsPath(policiesPath).Param("limit", "1").MaxRetries(0).Do(ctx).Error()
	var refusal apierrors.APIStatus
	if errors.As(err, &refusal) {
		return refusal.Status().Code >= http.StatusInternalServerError
	}
	return err != nil && ctx.Err() == nil
}

// FollowAllPods feeds a store with the cluster's Pods until ctx ends, and then has it forget them.
func (c *Client) FollowAllPods(ctx context.Context, store *policy.Store) {
	defer store.ForgetAllPods()
	resource[*policy.Pod]{client: c, kind: "Pods", path: "/api/v1/pods", decode: func(d *decoder, b []byte) *policy.Pod {
		pod := decodePod(d, b)
		pod.UID = ""
		return pod
	}}.follow(ctx, store.AllPods())
}

func decodePolicy(d *decoder, b []byte) *policy.Policy {
	var o networkingv1.NetworkPolicy
	if o.Unmarshal(b) != nil {
		d.err = errMalformed
	}
	return policy.Parse(&o)
}

// metadata is the part of an object's that policies need.
type metadata struct {
	namespace, name, uid string
	labels               policy.Labels
	created              int64
	leaving              bool
}

func decodeMetadata(d *decoder, b []byte) (m metadata) {
	var labels []string
	for number, value := range d.fields(b) {
		switch number {
		case 1:
			m.name = string(value)
		case 3:
			m.namespace = shared(value)
		case 5:
			m.uid = string(value)
		case 8:
			seconds, _ := d.pair(value)
			m.created = int64(varint(seconds))
		case 9:
			m.leaving = true
		case 11:
			key, value := d.pair(value)
			labels = append(labels, string(key)+"="+string(value))
		case 12: // a static pod runs under this id, and not under that of its mirror in the API
			if key, value := d.pair(value); string(key) == "kubernetes.io/config.mirror" {
				m.uid = string(value)
			}
		}
	}
	m.labels = policy.MakeLabels(labels)
	return m
}

func shared(text []byte) string { return unique.Make(string(text)).Value() }

func varint(b []byte) uint64 {
	value, _ := protowire.ConsumeVarint(b)
	return value
}

func decodeNamespace(d *decoder, b []byte) policy.Namespace {
	meta, _ := d.pair(b)
	m := decodeMetadata(d, meta)
	return policy.Namespace{Name: m.name, Labels: m.labels}
}

func decodePod(d *decoder, b []byte) *policy.Pod {
	meta, spec, status := d.parts(b)
	m := decodeMetadata(d, meta)
	pod := &policy.Pod{Namespace: m.namespace, Name: podname.Of(m.namespace, m.name), UID: m.uid, Labels: m.labels, Created: m.created, Leaving: m.leaving}
	ownAddresses := true
	for number, value := range d.fields(spec) {
		switch number {
		case 2, 20:
			pod.Ports = append(pod.Ports, decodePorts(d, value, number == 20)...)
		case 11:
			ownAddresses = varint(value) == 0
		}
	}
	for number, value := range d.fields(status) {
		switch number {
		case 1:
			ownAddresses = ownAddresses && string(value) != "Succeeded" && string(value) != "Failed"
		case 12:
			text, _ := d.pair(value)
			if addr := parseAddress(text); addr.IsValid() && ownAddresses {
				pod.Addresses = append(pod.Addresses, addr)
			}
		}
	}
	return pod
}

// decodePorts returns a container's named ports. Those of an init container count only if it is a sidecar.
func decodePorts(d *decoder, container []byte, init bool) (ports []policy.NamedPort) {
	for number, value := range d.fields(container) {
		switch number {
		case 6:
			port := policy.NamedPort{PortName: policy.PortName{Protocol: policy.ParseProtocol("")}}
			for number, value := range d.fields(value) {
				switch number {
				case 1:
					port.Name = shared(value)
				case 3:
					port.Number = uint16(varint(value))
				case 4:
					port.Protocol = policy.ParseProtocol(string(value))
				}
			}
			if port.Name != "" && port.Number != 0 {
				ports = append(ports, port)
			}
		case 24:
			init = init && string(value) != "Always"
		}
	}
	if init {
		return nil
	}
	return ports
}
