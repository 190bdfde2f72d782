package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/suggest"
)

const (
	// maxRecordedPods bounds the pods of the namespace, and maxPeerPods those of others. Calls of further ones get a note.
	maxRecordedPods = 50_000
	maxPeerPods     = 10_000
)

// podRecord remembers every pod that a namespace has had, and those that they have met. A pod may be gone by the end.
type podRecord struct {
	cluster   *cluster
	namespace string

	// peers queues the names of other namespaces' pods to read, and queued has all that were ever in it.
	peers     chan string
	queued    map[string]bool
	peersRead chan struct{}

	mu       sync.Mutex
	pods     map[string]suggest.Pod
	owners   map[ownerKey]suggest.Owner
	failures map[string]error
	// nodes has those on which the namespace's pods have run.
	nodes map[string]bool
}

func newPodRecord(c *cluster, namespace string) *podRecord {
	return &podRecord{
		cluster:   c,
		namespace: namespace,
		peers:     make(chan string, maxPeerPods),
		queued:    map[string]bool{},
		peersRead: make(chan struct{}),
		pods:      map[string]suggest.Pod{},
		owners:    map[ownerKey]suggest.Owner{},
		failures:  map[string]error{},
		nodes:     map[string]bool{},
	}
}

// listOwn records the pods that the namespace has now.
func (r *podRecord) listOwn(ctx context.Context) error {
	_, err := r.list(ctx, r.namespace, "")
	return err
}

// list records and returns the pods that fit a selector. All fit the empty one.
func (r *podRecord) list(ctx context.Context, namespace, selector string) ([]corev1.Pod, error) {
	list, err := get[corev1.PodList](ctx, r.cluster, podResource.path(namespace), query{"labelSelector": selector})
	if err != nil {
		return nil, fmt.Errorf("list the pods of %s: %w", namespace, err)
	}
	for _, pod := range list.Items {
		r.add(ctx, pod)
	}
	return list.Items, nil
}

// follow records pods in the background, until ctx ends.
func (r *podRecord) follow(ctx context.Context) {
	go func() {
		for ctx.Err() == nil {
			r.fail("watch the pods of "+r.namespace, r.watch(ctx))
			time.Sleep(shortestPause)
		}
	}()
	go func() {
		defer close(r.peersRead)
		for name := range r.peers {
			r.readPeer(ctx, name)
		}
	}()
}

// watch returns nil when the server ends the watch. Each new one begins with all pods that exist.
func (r *podRecord) watch(ctx context.Context) error {
	body, err := r.cluster.rest.Get().AbsPath(podResource.path(r.namespace)).Param("watch", "true").Stream(ctx)
	if err != nil {
		return err
	}
	defer body.Close()
	for events := json.NewDecoder(body); events.More(); {
		var event struct {
			Type   watch.EventType `json:"type"`
			Object json.RawMessage `json:"object"`
		}
		if err := events.Decode(&event); err != nil || event.Type == watch.Error {
			return err
		}
		var pod corev1.Pod
		if err := json.Unmarshal(event.Object, &pod); err != nil {
			return err
		}
		r.add(ctx, pod)
	}
	return nil
}

// remember has the pods of a call read soon, if they are of another namespace. Only one goroutine may call it.
func (r *podRecord) remember(call api.Call) {
	for _, party := range []api.Party{call.Source, call.Destination} {
		isPeer := party.Kind == api.PartyPod && party.Name != "" && party.Namespace() != r.namespace
		if isPeer && !r.queued[party.Name] && len(r.queued) < maxPeerPods {
			r.queued[party.Name] = true
			r.peers <- party.Name
		}
	}
}

func (r *podRecord) readPeer(ctx context.Context, fullName string) {
	namespace, name, _ := strings.Cut(fullName, "/")
	if unfitForPath(namespace) || unfitForPath(name) {
		return
	}
	pod, err := get[corev1.Pod](ctx, r.cluster, podResource.path(namespace)+"/"+name, nil)
	if err == nil {
		r.add(ctx, pod)
	} else if !apierrors.IsNotFound(err) {
		r.fail("read the pods of "+namespace, err)
	}
}

func (r *podRecord) add(ctx context.Context, pod corev1.Pod) {
	if pod.Spec.HostNetwork {
		return
	}
	owner := r.ownerOf(ctx, pod)
	fullName := pod.Namespace + "/" + pod.Name

	r.mu.Lock()
	defer r.mu.Unlock()
	earlier, known := r.pods[fullName]
	if !known && len(r.pods) >= maxRecordedPods+maxPeerPods {
		return
	}
	hasEnded := pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
	if pod.Namespace == r.namespace && pod.Spec.NodeName != "" && !hasEnded {
		r.nodes[pod.Spec.NodeName] = true
	}
	addresses := earlier.Addresses
	for _, ip := range pod.Status.PodIPs {
		// A pod that has ended keeps an address in its status, which may be another's by now.
		if addr, err := netip.ParseAddr(ip.IP); err == nil && !hasEnded && !slices.Contains(addresses, addr) {
			addresses = append(addresses, addr)
		}
	}
	r.pods[fullName] = suggest.Pod{
		Namespace: pod.Namespace,
		Name:      pod.Name,
		Labels:    pod.Labels,
		Addresses: addresses,
		Owner:     owner,
	}
}

// fail keeps the first error of each action. It takes nil too.
func (r *podRecord) fail(action string, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err != nil && r.failures[action] == nil {
		r.failures[action] = err
	}
}

// finish records the last pods that took part in a call. Nothing may be remembered after it.
func (r *podRecord) finish(ctx context.Context) {
	close(r.peers)
	// The watch may lag behind the calls.
	r.fail("read the pods at the end", r.listOwn(ctx))
	<-r.peersRead
}

// readOverlaps records all pods that the selectors for other namespaces' pods match.
func (r *podRecord) readOverlaps(ctx context.Context) {
	type search struct{ namespace, selector string }
	searches := map[search]bool{}
	r.mu.Lock()
	for _, pod := range r.pods {
		if selector := pod.Selector(); pod.Namespace != r.namespace && selector != "" {
			searches[search{pod.Namespace, selector}] = true
		}
	}
	r.mu.Unlock()
	for s := range searches {
		_, err := r.list(ctx, s.namespace, s.selector)
		r.fail("find what else the selectors match in "+s.namespace, err)
	}
}

// nodeNames returns the nodes on which the namespace's pods have run.
func (r *podRecord) nodeNames() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Collect(maps.Keys(r.nodes))
}

// addTo adds all pods, and what could not be read.
func (r *podRecord) addTo(found *suggest.Cluster) {
	r.mu.Lock()
	defer r.mu.Unlock()
	found.Pods = slices.Collect(maps.Values(r.pods))
	for action, err := range r.failures {
		found.Failures = append(found.Failures, fmt.Sprintf("%s: %v", action, err))
	}
}
