package cluster

import (
	"net/netip"
	"sync"
	"time"

	"github.com/gaissmai/bart"
)

// Member is a node, and whether it is part of the overlay.
type Member struct {
	Node
	// Problem says why the node is left out of the overlay.
	Problem error
	// ownsSubnets is true if its claim to its subnets stands, whether this node can reach it or not.
	ownsSubnets bool
	// contested is true if it has lost a subnet or an address to an older node, whose leaving would change that.
	contested bool
}

// Route leads a subnet to a node's address. Without an address, it withdraws the subnet.
type Route struct {
	Subnet netip.Prefix
	Via    netip.Addr
	// Node is the one that has the subnet, or had it. It must not be changed.
	Node *Node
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

	mu sync.Mutex
	// loaded is true once a whole list of nodes has arrived.
	loaded bool
	// pending has the nodes that changed since the last Settle, with nil for one that left.
	pending map[string]*Member
	// pendingSince is when the first of those changes arrived.
	pendingSince time.Time

	// The rest is the result of the last Settle.
	rules   Rules
	members map[string]*Member
	// subnets leads to the members that own theirs. It is nil before the first Settle.
	subnets *bart.Table[*Member]
	// addresses leads from each node address to the oldest member that has it.
	addresses *bart.Table[*Member]
	// contested counts the members that are contested.
	contested int
	version   int
}

// NewView returns the empty view of the node named self. It calls changed, which
// must not block, when there is something to settle.
func NewView(self string, changed func()) *View {
	return &View{
		self:    self,
		changed: changed,
		pending: map[string]*Member{},
		members: map[string]*Member{},
	}
}

// Put records that a node exists.
func (v *View) Put(n Node) {
	v.record(func() { v.put(n) })
}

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

// put needs the lock. A node that is as it was at the last Settle is no change.
func (v *View) put(n Node) {
	current := v.members[n.Name]
	if current != nil && current.equal(n) {
		delete(v.pending, n.Name)
		return
	}
	v.pending[n.Name] = &Member{Node: n}
}

// record runs an event under the lock, and calls changed if that leaves something to settle.
func (v *View) record(event func()) {
	v.mu.Lock()
	wasLoading := !v.loaded
	event()
	needsSettle := wasLoading || len(v.pending) > 0
	if needsSettle && v.pendingSince.IsZero() {
		v.pendingSince = time.Now()
	}
	v.mu.Unlock()
	if needsSettle {
		v.changed()
	}
}
