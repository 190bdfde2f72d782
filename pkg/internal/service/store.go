package service

import (
	"cmp"
	"maps"
	"net/netip"
	"reflect"
	"slices"
	"sync"
	"time"

	"github.com/plait-net/plait/flows"
)

// Store holds Services and EndpointSlices, and what one node makes of them. The result follows from
// the present objects alone, and a change costs only its own Service's work. It is safe for concurrent use.
type Store struct {
	changed func()

	mu                           sync.Mutex
	servicesListed, slicesListed bool
	entries                      map[string]*entry
	// slices is by the slice's own name.
	slices map[string]*Slice
	// dirty has the names of the Services whose objects have changed, the first of them at since.
	dirty map[string]bool
	since time.Time

	// The rest is as of the last Compile.
	node           Node
	subnetsVersion int
	claims         claims
}

// entry is all that is known under one Service's name.
type entry struct {
	// service is nil while only slices name it.
	service *Service
	// slices is in the order of their names.
	slices []*Slice
	// These are as of the last Compile. wish and served are nil for a Service without a cluster IP.
	wish     *wish
	served   *Served
	unusable []netip.Addr
}

// NewStore returns an empty store. It calls changed, which must not block, when Compile has work.
func NewStore(changed func()) *Store {
	return &Store{
		changed: changed,
		entries: map[string]*entry{},
		slices:  map[string]*Slice{},
		dirty:   map[string]bool{},
		claims:  claims{},
	}
}

// record runs an event under the lock.
func (s *Store) record(event func()) {
	s.mu.Lock()
	wasLoading := !s.loaded()
	event()
	hasWork := wasLoading || len(s.dirty) > 0
	if hasWork && s.since.IsZero() {
		s.since = time.Now()
	}
	s.mu.Unlock()
	if hasWork {
		s.changed()
	}
}

func (s *Store) loaded() bool { return s.servicesListed && s.slicesListed }

// touch returns the entry for a name, which the next Compile looks at.
func (s *Store) touch(name string) *entry {
	s.dirty[name] = true
	if s.entries[name] == nil {
		s.entries[name] = &entry{}
	}
	return s.entries[name]
}

// Update is what has changed since the last Compile.
type Update struct {
	Changes []Change
	// Since is when the first of the events arrived.
	Since time.Time
}

// Subnets knows the pod subnets of the cluster.
type Subnets struct {
	Contain func(netip.Addr) bool
	// Version rises whenever they may have changed.
	Version int
}

// Compile applies the events so far. It returns false until both lists have arrived.
func (s *Store) Compile(node Node, subnets Subnets) (Update, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.loaded() {
		return Update{}, false
	}
	n := server{Node: node, isPod: subnets.Contain}
	s.noteSurroundings(n, subnets.Version)

	before := winners{}
	for name := range s.dirty {
		s.wishAnew(n, s.entries[name], before)
	}
	for name := range s.claims.affected(before) {
		s.dirty[name] = true
	}
	update := Update{Since: s.since}
	for name := range s.dirty {
		if change, differs := s.grantAnew(name); differs {
			update.Changes = append(update.Changes, change)
		}
	}
	s.dirty = map[string]bool{}
	s.since = time.Time{}
	return update, true
}

// noteSurroundings marks the Services that a change of the node or the subnets bears on.
func (s *Store) noteSurroundings(n server, subnetsVersion int) {
	nodeChanged := !n.equal(s.node)
	if !nodeChanged && subnetsVersion == s.subnetsVersion {
		return
	}
	s.node = n.Node
	s.subnetsVersion = subnetsVersion
	for name, e := range s.entries {
		if nodeChanged || e.wish != nil && e.service != nil && !slices.Equal(e.unusable, n.unusable(e.service)) {
			s.dirty[name] = true
		}
	}
}

func (s *Store) wishAnew(n server, e *entry, before winners) {
	if e.wish != nil {
		s.claims.remove(e.wish, before)
		e.wish = nil
	}
	if e.service == nil || len(e.service.clusterIPs) == 0 && e.service.malformed == "" {
		return
	}
	e.wish = &wish{Served: n.serve(e.service, e.slices), service: e.service}
	e.unusable = n.unusable(e.service)
	s.claims.add(e.wish, before)
}

func (s *Store) grantAnew(name string) (change Change, differs bool) {
	e := s.entries[name]
	change.Old = e.served
	if e.wish != nil {
		change.New = s.claims.grant(e.wish)
	}
	e.served = change.New
	if e.service == nil && len(e.slices) == 0 {
		delete(s.entries, name)
	}
	return change, !reflect.DeepEqual(change.Old, change.New)
}

// At returns the name of the Service that has a frontend as of the last Compile, or "".
func (s *Store) At(frontend netip.AddrPort, protocol flows.Protocol) string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.claims.winner(Key{Address: frontend, Protocol: protocol}).service
}

// Behind returns the endpoints of all frontends that have a port, as of the last Compile.
func (s *Store) Behind(port uint16) map[netip.AddrPort]bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	endpoints := map[netip.AddrPort]bool{}
	for _, e := range s.entries {
		if e.served == nil {
			continue
		}
		for _, frontend := range e.served.Frontends {
			if frontend.Address.Port() != port {
				continue
			}
			for _, endpoint := range frontend.Backends.Endpoints {
				endpoints[endpoint] = true
			}
		}
	}
	return endpoints
}

// Served returns the Services as of the last Compile, by name.
func (s *Store) Served() []*Served {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := make([]*Served, 0, len(s.entries))
	for e := range maps.Values(s.entries) {
		if e.served != nil {
			all = append(all, e.served)
		}
	}
	slices.SortFunc(all, func(a, b *Served) int { return cmp.Compare(a.Name, b.Name) })
	return all
}
