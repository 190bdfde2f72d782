package policy

import (
	"cmp"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/plait-net/plait/pkg/internal/keep"
)

// ErrNotLoaded means that a list has yet to arrive.
var ErrNotLoaded = keep.Pending("waiting for the NetworkPolicies and ClusterNetworkPolicies, and for what they select")

// Store holds the objects that policies depend on. Watches write to it, and
// Compile reads it. Its methods may be called concurrently.
type Store struct {
	changed func()
	// These are the constants of those names, but in tests.
	mostPeers, mostComparisons int

	mu              sync.Mutex
	policies        *collection[*Policy]
	clusterPolicies *collection[*ClusterPolicy]
	namespaces      *collection[Namespace]
	// nodes has all while they are watched.
	nodes *collection[LabelledNode]
	// own has the Pods of this node, and all those of the cluster while they are watched.
	own, all *collection[*Pod]

	// These index all.
	claims      claims
	ports       portIndex
	inNamespace map[string]map[*Pod]struct{}

	// What has changed since the last Compile, and since when.
	rulesStale, membersStale bool
	staleAddresses           map[netip.Addr]staleness
	since                    time.Time

	compiled compiled
	// members has the rules that each single address is a peer of, and peerCount is their sum.
	members   map[netip.Addr]*ruleSet
	peerCount int
	// hostVersion rises whenever ForHost may give another result.
	hostVersion int
	// refused has the policies that this node cannot take, and why.
	refused map[*Policy]error

	tiers tiers

	// neededPods has the names of the policies that have needed the list of all Pods, and neededNodes the same for Nodes.
	neededPods, neededNodes map[string]bool
}

// NewStore returns an empty store, which calls changed when there is something
// to compile. changed must not block.
func NewStore(changed func()) *Store {
	s := &Store{
		changed:         changed,
		mostPeers:       mostPeers,
		mostComparisons: mostComparisons,
		staleAddresses:  map[netip.Addr]staleness{},
		members:         map[netip.Addr]*ruleSet{},
		refused:         map[*Policy]error{},
		tiers:           newTiers(),
		neededPods:      map[string]bool{},
		neededNodes:     map[string]bool{},
	}
	s.policies = &collection[*Policy]{
		store: s,
		key:   func(p *Policy) string { return p.name },
		equal: func(a, b *Policy) bool { return a.version == b.version },
		swap:  s.swapPolicy,
	}
	s.clusterPolicies = &collection[*ClusterPolicy]{
		store: s,
		key:   func(p *ClusterPolicy) string { return p.name },
		equal: func(a, b *ClusterPolicy) bool { return a.version == b.version },
		swap:  s.swapClusterPolicy,
	}
	s.namespaces = &collection[Namespace]{
		store: s,
		key:   func(n Namespace) string { return n.Name },
		equal: func(a, b Namespace) bool { return a == b },
		swap:  func(old, next Namespace) { s.touchNamespace(cmp.Or(old.Name, next.Name)) },
	}
	s.own = &collection[*Pod]{
		store: s,
		key:   podKey,
		equal: func(a, b *Pod) bool { return a.UID == b.UID && a.Labels == b.Labels && slices.Equal(a.Ports, b.Ports) },
		swap:  func(_, _ *Pod) { s.rulesStale = true },
	}
	s.emptyAllPods()
	s.emptyNodes()
	return s
}

func podKey(p *Pod) string { return p.Name }

// Policies returns the sink for all NetworkPolicies.
func (s *Store) Policies() Sink[*Policy] { return s.policies }

// ClusterPolicies returns the sink for all ClusterNetworkPolicies. Without their CRD, it needs an empty list.
func (s *Store) ClusterPolicies() Sink[*ClusterPolicy] { return s.clusterPolicies }

// Namespaces returns the sink for all Namespaces.
func (s *Store) Namespaces() Sink[Namespace] { return s.namespaces }

// OwnPods returns the sink for the Pods of this node.
func (s *Store) OwnPods() Sink[*Pod] { return s.own }

// AllPods returns the sink for the Pods of the cluster. It serves until ForgetAllPods.
func (s *Store) AllPods() Sink[*Pod] {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.all
}

// ForgetAllPods is for when their watch ends.
func (s *Store) ForgetAllPods() {
	s.record(func() bool {
		s.all.closed = true
		s.touchAllIdentities()
		s.emptyAllPods()
		s.rulesStale = true
		s.membersStale = true
		return true
	})
}

func (s *Store) emptyAllPods() {
	s.all = &collection[*Pod]{store: s, key: podKey, equal: (*Pod).equal, swap: s.swapPod}
	s.claims = newClaims()
	s.ports = portIndex{}
	s.inNamespace = map[string]map[*Pod]struct{}{}
}

// Nodes returns the sink for the Nodes of the cluster. It serves until ForgetNodes.
func (s *Store) Nodes() Sink[LabelledNode] {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.nodes
}

// ForgetNodes is for when their watch ends.
func (s *Store) ForgetNodes() {
	s.record(func() bool {
		s.nodes.closed = true
		s.emptyNodes()
		return true
	})
}

func (s *Store) emptyNodes() {
	s.nodes = &collection[LabelledNode]{
		store: s,
		key:   func(n LabelledNode) string { return n.Name },
		equal: func(a, b LabelledNode) bool { return a.Labels == b.Labels && slices.Equal(a.Addresses, b.Addresses) },
		swap:  func(_, _ LabelledNode) { s.tiers.nodesStale = true },
	}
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

func (s *Store) swapPolicy(old, next *Policy) {
	// A pod that comes to this node has the rules made anew in any case.
	if s.compiled.namespaces[cmp.Or(old, next).namespace] {
		s.rulesStale = true
	}
	if old == nil {
		return
	}
	if next == nil {
		delete(s.neededPods, old.name)
	}
	delete(s.refused, old)
	if s.compiled.expanded[old] {
		s.reconsider() // it may have made room
	}
}

func (s *Store) swapClusterPolicy(old, next *ClusterPolicy) {
	name := cmp.Or(old, next).name
	s.tiers.stalePolicies[name] = true
	if next == nil {
		delete(s.neededPods, name)
		delete(s.neededNodes, name)
	}
	if s.tiers.levels.byName[name] != nil {
		s.tiers.reconsider() // it may make room
	}
}

func (s *Store) swapPod(old, next *Pod) {
	// The new version comes first, so that a named port which both have never seems to go.
	if next != nil {
		s.index(next)
	}
	if old != nil {
		s.unindex(old)
	}
}

func (s *Store) index(pod *Pod) {
	s.countPorts(pod, +1)
	if s.inNamespace[pod.Namespace] == nil {
		s.inNamespace[pod.Namespace] = map[*Pod]struct{}{}
	}
	s.inNamespace[pod.Namespace][pod] = struct{}{}
	for _, addr := range pod.Addresses {
		s.claims.add(addr, pod)
	}
	s.touch(pod.Addresses...)
}

func (s *Store) unindex(pod *Pod) {
	s.countPorts(pod, -1)
	delete(s.inNamespace[pod.Namespace], pod)
	if len(s.inNamespace[pod.Namespace]) == 0 {
		delete(s.inNamespace, pod.Namespace)
	}
	for _, addr := range pod.Addresses {
		s.claims.remove(addr, pod)
	}
	s.touch(pod.Addresses...)
}

// countPorts has the rules made anew when a port's name gains or loses a number that they may need.
func (s *Store) countPorts(pod *Pod, by int) {
	if s.ports.count(pod, by) && s.compiled.namesEgressPorts {
		s.rulesStale = true
	}
}
