package kube

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/plait-net/plait/pkg/internal/policy"
)

const (
	policiesPath   = "/apis/networking.k8s.io/v1/networkpolicies"
	namespacesPath = "/api/v1/namespaces"
	podsPath       = "/api/v1/pods"
)

// PolicyWatch reads what one node's policies depend on.
type PolicyWatch struct {
	client *Client
	node   string

	policies, namespaces, ownPods health
	cluster                       clusterPolicyWatch
	// Each of these is nil while it is not watched.
	allPods, nodes atomic.Pointer[health]
}

// NewPolicyWatch returns the watch for a node. It sends nothing.
func (c *Client) NewPolicyWatch(node string) *PolicyWatch {
	return &PolicyWatch{client: c, node: node, cluster: clusterPolicyWatch{client: c, node: node}}
}

// Follow feeds a store with both kinds of policy, Namespaces and the node's own Pods, until ctx ends.
func (w *PolicyWatch) Follow(ctx context.Context, store *policy.Store) {
	policies := resourceOf(w, &w.policies, "NetworkPolicies", policiesPath, decodePolicy)
	policies.mustBeCurrent = always
	namespaces := resourceOf(w, &w.namespaces, "Namespaces", namespacesPath, decodeNamespace)
	namespaces.mustBeCurrent = w.cluster.isServed
	ownPods := resourceOf(w, &w.ownPods, "Pods", podsPath, decodePod)
	ownPods.selector = fields.OneTermEqualSelector("spec.nodeName", w.node).String()

	var watches sync.WaitGroup
	watches.Go(func() { policies.follow(ctx, store.Policies()) })
	watches.Go(func() { w.cluster.follow(ctx, store.ClusterPolicies()) })
	watches.Go(func() { namespaces.follow(ctx, store.Namespaces()) })
	watches.Go(func() { ownPods.follow(ctx, store.OwnPods()) })
	watches.Wait()
}

// FollowAllPods feeds a sink with the cluster's Pods, until ctx ends.
func (w *PolicyWatch) FollowAllPods(ctx context.Context, sink policy.Sink[*policy.Pod]) {
	h := &health{}
	w.allPods.Store(h)
	defer w.allPods.CompareAndSwap(h, nil)
	withoutUID := func(d *decoder, b []byte) *policy.Pod {
		pod := decodePod(d, b)
		pod.UID = ""
		return pod
	}
	resourceOf(w, h, "Pods", podsPath, withoutUID).follow(ctx, sink)
}

// FollowNodes feeds a sink with the labels and addresses of the cluster's Nodes, until ctx ends. It has a
// watch of its own, so that a node which needs no labels keeps none.
func (w *PolicyWatch) FollowNodes(ctx context.Context, sink policy.Sink[policy.LabelledNode]) {
	h := &health{}
	w.nodes.Store(h)
	defer w.nodes.CompareAndSwap(h, nil)
	resourceOf(w, h, "Nodes", nodesPath, decodeLabelledNode).follow(ctx, sink)
}

func resourceOf[T any](w *PolicyWatch, h *health, kind, path string, decode func(*decoder, []byte) T) resource[T] {
	return vouchedResource(w.client, w.node, h, kind, path, decode)
}

// Trouble returns why one of the watches is failing, or nil if none is.
func (w *PolicyWatch) Trouble() error {
	err := cmp.Or(w.policies.trouble(), w.namespaces.trouble(), w.ownPods.trouble(), w.cluster.trouble())
	for _, h := range []*health{w.allPods.Load(), w.nodes.Load()} {
		if err == nil && h != nil {
			err = h.trouble()
		}
	}
	return err
}

// Unsupported returns an error while the cluster may have policies of a version that cannot be read.
func (w *PolicyWatch) Unsupported() error {
	if w.cluster.alphaOnly.Load() {
		return errAlphaOnly
	}
	return nil
}

// current reports whether the store has all that says which policies select a new pod.
// For cluster policies, the labels of its namespace are a part of that.
func (w *PolicyWatch) current() bool {
	return w.policies.current() && w.cluster.current() && (!w.cluster.isServed() || w.namespaces.current())
}

// Behind reports whether the API server may have policies that the store lacks.
// Unless the server is down, it waits for their watch to catch up until ctx ends.
func (w *PolicyWatch) Behind(ctx context.Context) bool {
	const pollEvery = 10 * time.Millisecond
	if w.current() {
		return false
	}
	// The first probe may fail only because it went over a connection from before an outage.
	const probes = 2
	for range probes {
		if !w.serverIsDown(ctx) {
			caughtUp := func(context.Context) (bool, error) { return w.current(), nil }
			return wait.PollUntilContextCancel(ctx, pollEvery, true, caughtUp) != nil
		}
	}
	return false
}

// serverIsDown reports whether the API server cannot take new policies from anyone.
// One that throttles or refuses this agent, or is slow to answer, is not down.
func (w *PolicyWatch) serverIsDown(ctx context.Context) bool {
	err := w.client.rest.Get().AbsPath(policiesPath).Param("limit", "1").MaxRetries(0).Do(ctx).Error()
	var refusal apierrors.APIStatus
	if errors.As(err, &refusal) {
		return refusal.Status().Code >= http.StatusInternalServerError
	}
	return err != nil && ctx.Err() == nil
}
