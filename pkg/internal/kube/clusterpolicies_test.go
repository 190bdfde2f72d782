package kube

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"github.com/plait-net/plait/pkg/internal/policy"
)

// listCounter is a sink that counts its lists.
type listCounter struct {
	policy.Sink[*policy.ClusterPolicy]
	lists  int
	onList func()
}

func (c *listCounter) Replace([]*policy.ClusterPolicy) {
	c.lists++
	if c.onList != nil {
		c.onList()
	}
}

func markCurrent(all ...*health) {
	for _, h := range all {
		h.watchOpened(true)
		h.listArrived()
	}
}

// clientWithoutCRD asks a server that has only a Node.
func clientWithoutCRD(t *testing.T) *Client {
	return clientOf(t, func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != nodesPath {
			http.NotFound(w, r)
			return
		}
		nodes, _ := (&corev1.NodeList{Items: []corev1.Node{{}}}).Marshal()
		envelope, _ := (&runtime.Unknown{Raw: nodes}).Marshal()
		_, _ = w.Write(append([]byte(magic), envelope...))
	})
}

func TestDiscoveryThatLacksTheCRDForLongEndsThePolicies(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	counter := &listCounter{onList: cancel}
	s := &definitionSink{watch: &clusterPolicyWatch{client: clientWithoutCRD(t)}, ctx: ctx, policies: counter}
	s.watch.policies.Store(&policiesHealth{})
	s.missedAt = time.Now()
	s.missingSince = s.missedAt.Add(-missingLater)
	if err := s.discover(ctx); counter.lists != 1 {
		t.Errorf("it gives %d empty lists and %v", counter.lists, err)
	}
}

func TestDiscoveryThatLacksTheCRDForAMomentEndsNoPolicy(t *testing.T) {
	client := clientWithoutCRD(t)
	working := &policiesHealth{}
	markCurrent(&working.health)
	for what, c := range map[string]struct {
		policies *policiesHealth
		missing  time.Duration
	}{
		"at a start":                 {nil, 0},
		"while their watch fails":    {&policiesHealth{}, missingLater / 2},
		"while their watch is right": {working, 2 * missingLater},
	} {
		counter := &listCounter{}
		s := &definitionSink{watch: &clusterPolicyWatch{client: client}, ctx: t.Context(), policies: counter}
		s.watch.policies.Store(c.policies)
		s.missedAt = time.Now()
		s.missingSince = s.missedAt.Add(-c.missing)
		if err := s.discover(t.Context()); err != nil || counter.lists > 0 {
			t.Errorf("%s, it gives %d empty lists and %v", what, counter.lists, err)
		}
	}
}

func TestJSONThatIsNoListIsNotAnEmptyOne(t *testing.T) {
	r := resource[*policy.ClusterPolicy]{decodeJSON: decodeClusterPolicy}
	for _, text := range []string{"", "{}", "null", "<html>", `{"kind": "Status"}`, `{"kind": "AList", "items": [`} {
		if _, err := r.readJSONList(strings.NewReader(text)); err == nil {
			t.Errorf("%q is read as a list", text)
		}
	}
}

func TestNewPodsWaitForTheNamespacesOnlyWhereClusterPoliciesMayExist(t *testing.T) {
	w := (&Client{}).NewPolicyWatch("east")
	markCurrent(&w.policies, &w.cluster.definition)
	w.namespaces.setRequestErr(errors.New("throttled"))
	withoutCRD := w.current()
	policies := &policiesHealth{}
	markCurrent(&policies.health)
	w.cluster.policies.Store(policies)
	if !withoutCRD || w.current() {
		t.Errorf("the store counts as current without the CRD: %t, and with it: %t", withoutCRD, w.current())
	}
}
