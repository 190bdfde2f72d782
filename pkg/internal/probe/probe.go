// Package probe finds peers that cannot be reached through the tunnel, at a cost that does not grow with the cluster.
//
// The nodes form a ring by name. In each round a node pings the peer that is some places further on. The distance
// follows from the clock and is the same on all nodes, so each round probes every node once. A peer that does not
// answer becomes a suspect, and each round also tries one suspect again.
package probe

import (
	"cmp"
	"context"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/plait-net/plait/flows"
)

const (
	// Interval is the time between rounds.
	Interval = 3 * time.Second
	// failuresNeeded is how many probes in a row an unreachable peer has left unanswered.
	failuresNeeded = 3
	// maxSuspects bounds the time that it takes to try all suspects again, and the labels of the metrics.
	maxSuspects = 16
)

// Peer is another node.
type Peer struct {
	Name string
	// Gateway is an address of that node which is reached through the tunnel.
	Gateway netip.Addr
}

// Gateway returns a peer's gateway address in a family that this node has too, or else the zero Addr.
func Gateway(ownSubnets, peerSubnets []netip.Prefix) netip.Addr {
	for _, subnet := range peerSubnets {
		for _, own := range ownSubnets {
			if own.Addr().Is4() == subnet.Addr().Is4() {
				return flows.Gateway(subnet)
			}
		}
	}
	return netip.Addr{}
}

// Ping reports whether an address answers. An error means that it could not be asked.
type Ping func(context.Context, netip.Addr) (bool, error)

// Prober probes the peers of one node. Its rounds must not overlap.
type Prober struct {
	ping Ping

	mu sync.Mutex
	// suspects has the peers that have not answered their last probe, the one that has waited longest first.
	suspects []suspect
	probes   map[result]uint64
}

type suspect struct {
	Peer
	failures int
}

func (s suspect) unreachable() bool { return s.failures >= failuresNeeded }

// result is what has become of one probe.
type result string

const (
	answered   result = "answered"
	unanswered result = "unanswered"
	notSent    result = "not_sent"
)

// New returns a prober that has no suspects.
func New(ping Ping) *Prober {
	// A series that starts at zero lets a rate see its first increase.
	return &Prober{ping: ping, probes: map[result]uint64{answered: 0, unanswered: 0, notSent: 0}}
}

// Ring puts the peers of the node named self into the order that Round takes.
func Ring(self string, peers []Peer) []Peer {
	ring := slices.SortedFunc(slices.Values(peers), func(a, b Peer) int { return cmp.Compare(a.Name, b.Name) })
	next := slices.IndexFunc(ring, func(peer Peer) bool { return peer.Name > self })
	if next < 0 {
		return ring
	}
	return slices.Concat(ring[next:], ring[:next])
}

// Round probes two peers at most. It forgets the suspects that are no longer in the ring.
func (p *Prober) Round(ctx context.Context, now time.Time, ring []Peer) {
	var probes sync.WaitGroup
	for _, peer := range p.choose(now, ring) {
		probes.Go(func() { p.record(peer, p.probe(ctx, peer)) })
	}
	probes.Wait()
}

func (p *Prober) choose(now time.Time, ring []Peer) []Peer {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.suspects = slices.DeleteFunc(p.suspects, func(s suspect) bool { return !slices.Contains(ring, s.Peer) })
	if len(ring) == 0 {
		return nil
	}
	round := uint64(now.UnixNano() / int64(Interval))
	inTurn := ring[round%uint64(len(ring))]
	if len(p.suspects) == 0 {
		return []Peer{inTurn}
	}
	// A new suspect goes first, so that old outages do not delay the news of another.
	undecided := slices.IndexFunc(p.suspects, func(s suspect) bool { return !s.unreachable() })
	again := p.suspects[max(undecided, 0)].Peer
	return slices.Compact([]Peer{inTurn, again})
}

func (p *Prober) probe(ctx context.Context, peer Peer) result {
	switch ok, err := p.ping(ctx, peer.Gateway); {
	case err != nil:
		return notSent
	case ok:
		return answered
	}
	return unanswered
}

func (p *Prober) record(peer Peer, r result) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.probes[r]++
	if r == notSent {
		return // that says nothing about the peer
	}
	failures := 0
	if i := slices.IndexFunc(p.suspects, func(s suspect) bool { return s.Peer == peer }); i >= 0 {
		failures = p.suspects[i].failures
		p.suspects = slices.Delete(p.suspects, i, i+1)
	}
	if r == unanswered && len(p.suspects) < maxSuspects {
		p.suspects = append(p.suspects, suspect{Peer: peer, failures: failures + 1})
	}
}
