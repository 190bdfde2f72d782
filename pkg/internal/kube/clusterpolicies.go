package kube

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/plait-net/plait/pkg/internal/policy"
)

const (
	definitionsPath     = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
	definitionName      = "clusternetworkpolicies.policy.networking.k8s.io"
	clusterPolicyAPI    = "/apis/policy.networking.k8s.io/v1beta1"
	clusterPoliciesPath = clusterPolicyAPI + "/clusternetworkpolicies"
	definitionKind      = "the CRD of ClusterNetworkPolicies"

	// discoverEvery is how often an agent that may not watch the CRD asks whether it is there.
	discoverEvery = 10 * time.Second
)

var errAlphaOnly = errors.New("the CRD of ClusterNetworkPolicies has only alpha versions, " +
	"so its policies are not enforced; install one that serves v1beta1")

// definition is how the CRD of ClusterNetworkPolicies stands. It is 0 until the API server has answered.
type definition uint8

const (
	// definitionAbsent is also for one that is not established yet, and so has no objects.
	definitionAbsent definition = 1 + iota
	// definitionAlpha is for one that is older than v1beta1. One that is newer and lacks it is served, and its list fails.
	definitionAlpha
	definitionServed
)

func decodeDefinition(d *decoder, b []byte) definition {
	_, spec, status := d.parts(b)
	established, alphaOnly := false, true
	for number, value := range d.fields(status) {
		if number == definitionStatusConditions {
			kind, state := d.pair(value)
			established = established || string(kind) == "Established" && string(state) == "True"
		}
	}
	for number, value := range d.fields(spec) {
		if number == definitionSpecVersions {
			name, _ := d.pair(value)
			alphaOnly = alphaOnly && strings.Contains(string(name), "alpha")
		}
	}
	switch {
	case !established:
		return definitionAbsent
	case alphaOnly:
		return definitionAlpha
	}
	return definitionServed
}

func decodeClusterPolicy(o jsonObject) *policy.ClusterPolicy {
	return policy.DecodeCluster(o.Metadata.Name, fmt.Sprint(o.Metadata.UID, "/", o.Metadata.Generation), o.Spec)
}

// clusterPolicyWatch watches the CRD, and the policies while it is there. Only the CRD's absence makes their list
// empty: to a role that may not read them, the API server gives the same refusal whether they exist or not.
type clusterPolicyWatch struct {
	client *Client
	node   string

	definition health
	// discovered is true while the CRD's state is known without its watch.
	discovered atomic.Bool
	alphaOnly  atomic.Bool
	// policies is nil while they are not watched.
	policies atomic.Pointer[health]
}

// follow feeds a sink until ctx ends.
func (w *clusterPolicyWatch) follow(ctx context.Context, sink policy.Sink[*policy.ClusterPolicy]) {
	s := &definitionSink{watch: w, ctx: ctx, policies: sink}
	defer s.stopPolicies()
	crd := vouchedResource(w.client, w.node, &w.definition, definitionKind, definitionsPath, decodeDefinition)
	crd.selector = fields.OneTermEqualSelector("metadata.name", definitionName).String()
	crd.relistAfterGap = true
	crd.whileForbidden = s.discover
	crd.follow(ctx, s)
}

func (w *clusterPolicyWatch) trouble() error {
	if h := w.policies.Load(); h != nil {
		return cmp.Or(h.trouble(), w.definition.trouble())
	}
	return w.definition.trouble()
}

// current reports whether the sink has all policies that the API server has sent.
func (w *clusterPolicyWatch) current() bool {
	// This is read first, since the watch of the policies is there by the time that it is true.
	definitionIsKnown := w.definition.current() || w.discovered.Load()
	if h := w.policies.Load(); h != nil {
		return h.current()
	}
	return definitionIsKnown
}

// definitionSink starts and stops the watch of the policies.
type definitionSink struct {
	watch    *clusterPolicyWatch
	ctx      context.Context
	policies policy.Sink[*policy.ClusterPolicy]

	// The reflector may ask for a list on another goroutine than the one that delivers it.
	mu      sync.Mutex
	state   definition
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func (s *definitionSink) Delete(definition) { s.Put(definitionAbsent) }

func (s *definitionSink) Replace(all []definition) { s.Put(slices.Max(append(all, definitionAbsent))) }

func (s *definitionSink) Put(next definition) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if next == s.state || s.ctx.Err() != nil {
		return
	}
	s.state = next
	s.watch.alphaOnly.Store(next == definitionAlpha)
	if next == definitionServed {
		s.startPolicies()
		return
	}
	s.endWatch()
	s.policies.Replace(nil)
}

func (s *definitionSink) startPolicies() {
	h := &health{}
	s.watch.policies.Store(h)
	const kind = "ClusterNetworkPolicies of version v1beta1"
	policies := vouchedResource[*policy.ClusterPolicy](s.watch.client, s.watch.node, h, kind, clusterPoliciesPath, nil)
	policies.decodeJSON = decodeClusterPolicy
	policies.relistAfterGap = true
	ctx, cancel := context.WithCancel(s.ctx)
	s.cancel = cancel
	s.running.Go(func() { policies.follow(ctx, s.policies) })
}

func (s *definitionSink) stopPolicies() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.endWatch()
}

func (s *definitionSink) endWatch() {
	if s.cancel != nil {
		s.cancel()
	}
	s.running.Wait()
	s.watch.policies.Store(nil)
}

func (s *definitionSink) is(state definition) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state == state
}

// discover stands in for the CRD's watch for a while. It asks what anyone may, so that
// an agent under an older role goes on working in a cluster without the CRD.
func (s *definitionSink) discover(ctx context.Context) error {
	w := s.watch
	state := definitionServed
	err := w.client.rest.Get().AbsPath(clusterPolicyAPI).MaxRetries(0).Do(ctx).Error()
	if apierrors.IsNotFound(err) {
		state, err = definitionAbsent, nil
	}
	if err == nil && state == definitionAbsent && !s.is(state) {
		err = w.client.requireNode(ctx, w.node, definitionKind, &w.definition)
	}
	if err != nil {
		return err
	}
	w.definition.setRequestErr(nil)
	w.definition.setContentErr(nil)
	s.Put(state)

	w.discovered.Store(true)
	defer w.discovered.Store(false)
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(discoverEvery):
		return nil
	}
}
