package cluster

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/gaissmai/bart"

	"github.com/plait-net/plait/pkg/internal/nearest"
)

// Member is a node, and the verdict on it.
type Member struct {
	Node
	// Problem says why the node is left out of the overlay.
	Problem error
	// holds is true while its subnets are its own, reachable from here or not.
	holds bool
	// contested is true if another node's leaving could change the verdict or the index.
	contested bool
}

// Route leads a subnet to a node's address. Without an address, it withdraws the subnet.
type Route struct {
	Subnet netip.Prefix
	Via    netip.Addr
}

// Update is the effect of the events since the last one.
type Update struct {
	// Routes are to be applied in order.
	Routes []Route
	// Refused has the nodes whose problem is new.
	Refused []Member
	// Since is when the first of the events arrived.
	Since time.Time
	// Version rises whenever a node may have changed.
	Version int
}

// View is one node's picture of the cluster. A source records events in it, which
// take effect at the next Settle. The result never depends on their order.
type View struct {
	self    string
	changed func()

	mu      sync.Mutex
	loaded  bool
	pending map[string]*Member // nil for a node that left
	since   time.Time

	rules     Rules
	members   map[string]*Member
	subnets   *bart.Table[*Member] // of the members that hold theirs
	addresses *bart.Table[*Member] // of all members
	contested int
	version   int
}

// NewView returns the empty view of the node named self. It calls changed, which
// must not block, when there is something to settle.
func NewView(self string, changed func()) *View {
	return &View{self: self, changed: changed, pending: map[string]*Member{}, members: map[string]*Member{}}
}

// Put records that a node exists.
func (v *View) Put(n Node) { v.record(func() { v.put(n) }) }

// Delete records that a node has left.
func (v *View) Delete(name string) {
	v.record(func() {
		if v.members[name] == nil {
			delete(v.pending, name)
		} else {
			v.pending[name] = nil
		}
	})
}

// Replace records the whole list of nodes.
func (v *View) Replace(nodes []Node) {
	v.record(func() {
		v.loaded = true
		v.pending = make(map[string]*Member, len(nodes))
		for name := range v.members {
			v.pending[name] = nil
		}
		for _, n := range nodes {
			v.put(n)
		}
	})
}

func (v *View) put(n Node) {
	if m := v.members[n.Name]; m != nil && m.equal(n) {
		delete(v.pending, n.Name)
	} else {
		v.pending[n.Name] = &Member{Node: n}
	}
}

func (v *View) record(event func()) {
	v.mu.Lock()
	first := !v.loaded
	event()
	due := first || len(v.pending) > 0
	if due && v.since.IsZero() {
		v.since = time.Now()
	}
	v.mu.Unlock()
	if due {
		v.changed()
	}
}

// Settle applies the recorded events. It reports false until the first whole
// list has arrived, since a partial one says nothing about the other nodes.
func (v *View) Settle(rules Rules) (Update, bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if !v.loaded {
		return Update{}, false
	}
	u := Update{Since: v.since, Routes: make([]Route, 0, len(v.pending))}
	_, selfChanged := v.pending[v.self]
	// Most events touch nobody else's claim, and cost the same in any size of cluster.
	simple := v.subnets != nil && !selfChanged && rules.equal(v.rules)
	v.rules = rules
	for name, m := range v.pending {
		if old := v.members[name]; old != nil {
			simple = simple && v.contested == 0
			v.withdraw(old, &u)
			delete(v.members, name)
			if m != nil {
				m.Problem = old.Problem // so that it is not reported again
			}
		}
	}
	for name, m := range v.pending {
		if m == nil {
			continue
		}
		v.members[name] = m
		if simple = simple && !v.touchesOthers(m); simple {
			v.judge(m, &u)
		}
	}
	if !simple {
		v.judgeAll(&u)
	}
	if !simple || len(v.pending) > 0 {
		v.version++
	}
	u.Version = v.version
	v.pending, v.since = map[string]*Member{}, time.Time{}
	return u, true
}

func (v *View) touchesOthers(m *Member) bool {
	for _, subnet := range m.Subnets {
		if v.subnets.OverlapsPrefix(subnet) || v.addresses.OverlapsPrefix(subnet) {
			return true
		}
	}
	for host := range m.hosts {
		if v.subnets.Contains(host.Addr()) || v.addresses.Contains(host.Addr()) {
			return true
		}
	}
	return false
}

func (v *View) judgeAll(u *Update) {
	members := slices.AppendSeq(make([]*Member, 0, len(v.members)), maps.Values(v.members))
	for _, m := range members {
		v.withdrawRoutes(m, u)
	}
	v.subnets, v.addresses, v.contested = new(bart.Table[*Member]), new(bart.Table[*Member]), 0
	slices.SortFunc(members, func(a, b *Member) int { return byAge(a.Node, b.Node) })
	for _, m := range members {
		v.judge(m, u)
	}
}

func (v *View) withdraw(m *Member, u *Update) {
	if m.holds {
		for _, subnet := range m.Subnets {
			v.subnets.Delete(subnet)
		}
	}
	for host := range m.hosts {
		v.addresses.Delete(host)
	}
	v.withdrawRoutes(m, u)
}

func (v *View) withdrawRoutes(m *Member, u *Update) {
	if m.holds && m.Problem == nil && m.Name != v.self {
		for _, subnet := range m.Subnets {
			u.Routes = append(u.Routes, Route{Subnet: subnet})
		}
	}
}

// judge decides on a member that is younger than all those it could conflict with.
func (v *View) judge(m *Member, u *Update) {
	var self Node
	if s := v.members[v.self]; s != nil {
		self = s.Node
	}
	problem := v.rules.check(m.Node, self)
	m.contested = false
	if problem == nil {
		problem = v.conflict(m)
		m.contested = problem != nil
	}
	if m.holds = problem == nil; m.holds {
		for _, subnet := range m.Subnets {
			v.subnets.Insert(subnet, m)
		}
	}
	for host := range m.hosts {
		if v.addresses.Contains(host.Addr()) {
			m.contested = true
		} else {
			v.addresses.Insert(host, m)
		}
	}
	if m.contested {
		v.contested++
	}
	if m.holds && m.Name != v.self {
		if problem = reach(m.Node, self); problem == nil {
			for _, subnet := range m.Subnets {
				u.Routes = append(u.Routes, Route{subnet, m.Underlay})
			}
		}
	}
	news := problem != nil && (m.Problem == nil || m.Problem.Error() != problem.Error())
	if m.Problem = problem; news {
		u.Refused = append(u.Refused, *m)
	}
}

func (v *View) conflict(m *Member) error {
	for _, subnet := range m.Subnets {
		if held, owner := overlap(v.subnets, subnet); owner != nil {
			return fmt.Errorf("its subnet %s overlaps %s of the older node %q", subnet, held, owner.Name)
		}
		if host, owner := overlap(v.addresses, subnet); owner != nil {
			return fmt.Errorf("its subnet %s covers the address %s of the older node %q", subnet, host.Addr(), owner.Name)
		}
	}
	if owner, ok := v.subnets.Lookup(m.Underlay); ok {
		return fmt.Errorf("its address %s lies in the subnet of the older node %q", m.Underlay, owner.Name)
	}
	return nil
}

func overlap(table *bart.Table[*Member], prefix netip.Prefix) (netip.Prefix, *Member) {
	if !table.OverlapsPrefix(prefix) {
		return netip.Prefix{}, nil
	}
	for held, owner := range table.Subnets(prefix) {
		return held, owner
	}
	held, owner, _ := table.LookupPrefixLPM(prefix)
	return held, owner
}

// Self returns this node as of the last Settle, or why it cannot serve pods.
func (v *View) Self() (Node, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	switch m := v.members[v.self]; {
	case len(v.members) == 0:
		return Node{}, fmt.Errorf("no node is named %q: the cluster has none", v.self)
	case m == nil:
		return Node{}, fmt.Errorf("no node is named %q; the closest names are %s", v.self, nearest.Names(v.self, slices.Collect(maps.Keys(v.members)), 3))
	case m.Problem != nil:
		return m.Node, fmt.Errorf("node %q cannot serve pods: %w", v.self, m.Problem)
	default:
		return m.Node, nil
	}
}

// Routed returns the subnets that lead to peers as of the last Settle, and its version.
func (v *View) Routed() (subnets []netip.Prefix, version int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	subnets = make([]netip.Prefix, 0, len(v.members))
	for _, m := range v.members {
		if m.Problem == nil && m.Name != v.self {
			subnets = append(subnets, m.Subnets...)
		}
	}
	return subnets, v.version
}

// Addresses returns the addresses of all nodes as of the last Settle, in order.
func (v *View) Addresses() (addrs []netip.Addr) {
	v.mu.Lock()
	for _, m := range v.members {
		for host := range m.hosts {
			addrs = append(addrs, host.Addr())
		}
	}
	v.mu.Unlock()
	slices.SortFunc(addrs, netip.Addr.Compare)
	return addrs
}

// HasNodeIn reports whether a prefix holds the address of a node, as of the last Settle.
func (v *View) HasNodeIn(prefix netip.Prefix) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.addresses != nil && v.addresses.OverlapsPrefix(prefix)
}

// Members returns all nodes as of the last Settle, by name.
func (v *View) Members() []Member {
	v.mu.Lock()
	members := make([]Member, 0, len(v.members))
	for _, m := range v.members {
		members = append(members, *m)
	}
	v.mu.Unlock()
	slices.SortFunc(members, func(a, b Member) int { return cmp.Compare(a.Name, b.Name) })
	return members
}

// Refused counts the nodes that have a subnet, and are left out all the same.
func (v *View) Refused() (n int) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, m := range v.members {
		if m.Problem != nil && len(m.Subnets) > 0 {
			n++
		}
	}
	return n
}
