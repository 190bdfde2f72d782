package kube

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/apimachinery/pkg/fields"

	"github.com/plait-net/plait/pkg/internal/policy"
)

const (
	definitionsPath     = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
	definitionName      = "clusternetworkpolicies.policy.networking.k8s.io"
	clusterPolicyAPI    = "/apis/policy.networking.k8s.io/v1beta1"
	clusterPoliciesPath = clusterPolicyAPI + "/clusternetworkpolicies"
	definitionKind      = "the CRD of ClusterNetworkPolicies"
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
	return policy.DecodeCluster(o.Metadata.Name, o.Spec)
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
	policies atomic.Pointer[policiesHealth]
}

type policiesHealth struct {
	health
	began time.Time
}

// follow feeds a sink until ctx ends.
func (w *clusterPolicyWatch) follow(ctx context.Context, sink policy.Sink[*policy.ClusterPolicy]) {
	s := &definitionSink{watch: w, ctx: ctx, policies: sink}
	defer s.stopPolicies()
	crd := vouchedResource(w.client, w.node, &w.definition, definitionKind, definitionsPath, decodeDefinition)
	crd.selector = fields.OneTermEqualSelector("metadata.name", definitionName).String()
	crd.mustBeCurrent = always
	crd.whileForbidden = s.discover
	crd.follow(ctx, s)
}

func (w *clusterPolicyWatch) trouble() error {
	// The API server refuses the objects of a new CRD for a moment, which is no cause for a warning.
	const warmUp = 5 * time.Second
	if h := w.policies.Load(); h != nil && time.Since(h.began) > warmUp {
		return cmp.Or(h.trouble(), w.definition.trouble())
	}
	return w.definition.trouble()
}

// isServed reports whether the cluster may have policies.
func (w *clusterPolicyWatch) isServed() bool { return w.policies.Load() != nil }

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
	// Discovery has lacked the CRD from missingSince to missedAt.
	missingSince, missedAt time.Time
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
	h := &policiesHealth{began: time.Now()}
	s.watch.policies.Store(h)
	const kind = "ClusterNetworkPolicies of version v1beta1"
	policies := vouchedResource[*policy.ClusterPolicy](s.watch.client, s.watch.node, &h.health, kind, clusterPoliciesPath, nil)
	policies.decodeJSON = decodeClusterPolicy
	policies.mustBeCurrent = always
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
