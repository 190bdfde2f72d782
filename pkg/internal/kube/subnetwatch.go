package kube

import (
	"context"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
)

// Holder is a Node of any operating system, with what it holds of the address space.
type Holder struct {
	cluster.Node
	// Claim has the subnets that its agent is about to take.
	Claim []netip.Prefix
	// Version is the Node's resourceVersion.
	Version string
}

func (h Holder) holdsTheSame(other Holder) bool {
	return h.Underlay == other.Underlay &&
		slices.Equal(h.Subnets, other.Subnets) &&
		slices.Equal(h.Claim, other.Claim) &&
		slices.Equal(h.Addresses, other.Addresses)
}

// SubnetWatch follows who holds which subnets. What it shows is always the cluster as it was at one moment.
type SubnetWatch struct {
	client  *Client
	self    string
	changed func()
	health  health

	mu      sync.Mutex
	holders map[string]Holder
}

// NewSubnetWatch returns a watch that calls changed, which must not block,
// when a Node holds something else, and with each version of the Node named self.
func (c *Client) NewSubnetWatch(self string, changed func()) *SubnetWatch {
	return &SubnetWatch{client: c, self: self, changed: changed}
}

// Run follows the Nodes until ctx ends.
func (w *SubnetWatch) Run(ctx context.Context) {
	nodes := resource[Holder]{
		client: w.client,
		node:   w.self,
		kind:   "Nodes",
		path:   nodesPath,
		decode: decodeHolder,
		health: &w.health,
	}
	// In a pod, the agent calls only the API server's Service address. A subnet must not cover its real one either.
	_, _ = w.client.Advertised(ctx)
	nodes.follow(ctx, subnetSink{w})
}

// Trouble returns why the watch is failing, or nil.
func (w *SubnetWatch) Trouble() error { return w.health.trouble() }

// Version returns that of this node's Node, or "" while it is not known.
func (w *SubnetWatch) Version() string {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.holders[w.self].Version
}

// Holders returns all Nodes, in no order.
func (w *SubnetWatch) Holders() []Holder {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.Collect(maps.Values(w.holders))
}

type subnetSink struct{ *SubnetWatch }

func (s subnetSink) Put(h Holder) {
	s.mu.Lock()
	defer s.mu.Unlock()
	old := s.holders[h.Name]
	s.holders[h.Name] = h
	if h.Name == s.self || !h.holdsTheSame(old) {
		s.changed()
	}
}

func (s subnetSink) Delete(h Holder) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.holders, h.Name)
	s.changed()
}

func (s subnetSink) Replace(all []Holder) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.holders = make(map[string]Holder, len(all))
	for _, h := range all {
		s.holders[h.Name] = h
	}
	s.changed()
}

func decodeHolder(d *decoder, b []byte) Holder {
	h := Holder{Node: decodeNode(d, b, "").Node}
	meta, _, _ := d.parts(b)
	for number, value := range d.fields(meta) {
		switch number {
		case metaResourceVersion:
			h.Version = string(value)
		case metaAnnotations:
			if key, value := d.pair(value); string(key) == api.AnnotationSubnetClaim {
				h.Claim = parseClaim(string(value))
			}
		}
	}
	return h
}
