package policy

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/podname"
)

// Store holds the objects that policies depend on. Watches write to it, and
// Compile reads it. Its methods may be called concurrently.
type Store struct {
	changed func()

	mu         sync.Mutex
	policies   collection[*Policy]
	namespaces collection[Namespace]
	// own has the Pods of this node, and all those of the cluster, while any rule needs them.
	own, all collection[*Pod]

	// claims has the pods that report each address, and numbers how many have each named port.
	claims      map[netip.Addr][]*Pod
	numbers     map[PortName]map[uint16]int
	inNamespace map[string]map[*Pod]struct{}

	// What has changed since the last Compile, and since when. A stale address is
	// true if its flows may differ even under the same rules' ids.
	rulesStale, membersStale bool
	staleAddresses           map[netip.Addr]bool
	since                    time.Time

	compiled compiled
	// members has the ids of the rules that each single address is a peer of.
	members map[netip.Addr][]uint32
}

// collection is the objects of one kind. It is a sink for their watch.
type collection[T any] struct {
	store   *Store
	objects map[string]T // nil until the first list
	key     func(T) string
	equal   func(a, b T) bool
	// swap is told of each change. An object that does not exist is zero.
	swap func(old, next T)
}

// Sink receives the objects of one kind.
type Sink[T any] interface {
	Put(T)
	Delete(T)
	Replace([]T)
}

// NewStore returns an empty store, which calls changed when there is something
// to compile. changed must not block.
func NewStore(changed func()) *Store {
	s := &Store{changed: changed, staleAddresses: map[netip.Addr]bool{}, members: map[netip.Addr][]uint32{}}
	s.emptyIndexes()
	podKey := func(p *Pod) string { return p.Name }
	s.policies = collection[*Policy]{s, nil, func(p *Policy) string { return p.name }, func(a, b *Policy) bool { return a.version == b.version },
		func(_, _ *Policy) { s.rulesStale = true }}
	s.namespaces = collection[Namespace]{s, nil, func(n Namespace) string { return n.Name }, func(a, b Namespace) bool { return a == b },
		func(old, next Namespace) { s.touchNamespace(cmp.Or(old.Name, next.Name)) }}
	s.own = collection[*Pod]{s, nil, podKey, func(a, b *Pod) bool { return a.UID == b.UID && a.Labels == b.Labels && slices.Equal(a.Ports, b.Ports) },
		func(_, _ *Pod) { s.rulesStale = true }}
	s.all = collection[*Pod]{s, nil, podKey, (*Pod).equal, s.swapPod}
	return s
}

// Policies returns the sink for all NetworkPolicies.
func (s *Store) Policies() Sink[*Policy] { return &s.policies }

// Namespaces returns the sink for all Namespaces.
func (s *Store) Namespaces() Sink[Namespace] { return &s.namespaces }

// OwnPods returns the sink for the Pods of this node.
func (s *Store) OwnPods() Sink[*Pod] { return &s.own }

// AllPods returns the sink for the Pods of the cluster.
func (s *Store) AllPods() Sink[*Pod] { return &s.all }

// ForgetAllPods is for when their watch has ended.
func (s *Store) ForgetAllPods() {
	s.record(func() bool {
		s.emptyIndexes()
		s.all.objects, s.rulesStale, s.membersStale = nil, true, true
		return true
	})
}

func (s *Store) emptyIndexes() {
	s.claims, s.numbers, s.inNamespace = map[netip.Addr][]*Pod{}, map[PortName]map[uint16]int{}, map[string]map[*Pod]struct{}{}
}

func (s *Store) record(event func() (changed bool)) {
	s.mu.Lock()
	changed := event()
	if changed && s.since.IsZero() {
		s.since = time.Now()
	}
	s.mu.Unlock()
	if changed {
		s.changed()
	}
}

func (c *collection[T]) put(next T) bool {
	old, exists := c.objects[c.key(next)]
	if exists && c.equal(old, next) {
		return false
	}
	c.objects[c.key(next)] = next
	c.swap(old, next)
	return true
}

func (c *collection[T]) remove(key string) bool {
	old, exists := c.objects[key]
	if delete(c.objects, key); exists {
		c.swap(old, *new(T))
	}
	return exists
}

func (c *collection[T]) Put(next T) { c.store.record(func() bool { return c.put(next) }) }

func (c *collection[T]) Delete(old T) { c.store.record(func() bool { return c.remove(c.key(old)) }) }

func (c *collection[T]) Replace(all []T) {
	c.store.record(func() bool {
		if c.objects == nil {
			c.objects, c.store.rulesStale, c.store.membersStale = make(map[string]T, len(all)), true, true
		}
		listed := make(map[string]bool, len(all))
		for _, next := range all {
			listed[c.key(next)] = true
			c.put(next)
		}
		for key := range c.objects {
			if !listed[key] {
				c.remove(key)
			}
		}
		return true
	})
}

func (s *Store) swapPod(old, next *Pod) {
	if next != nil {
		s.countPorts(next, +1)
		if s.inNamespace[next.Namespace] == nil {
			s.inNamespace[next.Namespace] = map[*Pod]struct{}{}
		}
		s.inNamespace[next.Namespace][next] = struct{}{}
		for _, addr := range next.Addresses {
			s.claims[addr] = append(s.claims[addr], next)
			s.touch(addr)
		}
	}
	if old != nil {
		s.countPorts(old, -1)
		if delete(s.inNamespace[old.Namespace], old); len(s.inNamespace[old.Namespace]) == 0 {
			delete(s.inNamespace, old.Namespace)
		}
		for _, addr := range old.Addresses {
			if s.claims[addr] = slices.DeleteFunc(s.claims[addr], func(p *Pod) bool { return p == old }); len(s.claims[addr]) == 0 {
				delete(s.claims, addr)
			}
			s.touch(addr)
		}
	}
}

// countPorts has the rules made anew when a port's name gains or loses a number.
func (s *Store) countPorts(pod *Pod, by int) {
	for _, port := range pod.Ports {
		if s.numbers[port.PortName] == nil {
			s.numbers[port.PortName] = map[uint16]int{}
		}
		counts := s.numbers[port.PortName]
		counts[port.Number] += by
		s.rulesStale = s.rulesStale || counts[port.Number] == max(by, 0)
		if counts[port.Number] == 0 {
			delete(counts, port.Number)
		}
		if len(counts) == 0 {
			delete(s.numbers, port.PortName)
		}
	}
}

// ErrNotLoaded means that a list has yet to arrive.
var ErrNotLoaded = keep.Pending("waiting for the NetworkPolicies, and the Pods and Namespaces that they select")

// Knows returns an error unless it can be said which of the known policies select
// a new pod. In a namespace without any, that needs no Pod object.
func (s *Store) Knows(namespace, name, uid string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.policies.objects == nil {
		return ErrNotLoaded
	}
	full := podname.Of(namespace, name)
	if pod := s.own.objects[full]; pod != nil && (uid == "" || uid == pod.UID) {
		return nil
	}
	for _, p := range s.policies.objects {
		if p.namespace == namespace {
			return fmt.Errorf("namespace %s has NetworkPolicies, and the labels of pod %s have not arrived from the API server", namespace, full)
		}
	}
	return nil
}
