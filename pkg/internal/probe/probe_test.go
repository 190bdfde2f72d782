package probe

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
)

func nodes(count int) []Peer {
	all := make([]Peer, count)
	for i := range all {
		all[i] = Peer{Name: fmt.Sprintf("node-%04d", i), Gateway: netip.AddrFrom4([4]byte{10, byte(i >> 8), byte(i), 1})}
	}
	return all
}

// rig is one node's prober on a made-up network and clock.
type rig struct {
	*Prober
	t    *testing.T
	ring []Peer
	now  time.Time

	mu      sync.Mutex
	down    map[netip.Addr]bool
	failure error
	pinged  []netip.Addr
}

func newRig(t *testing.T, all []Peer, self int) *rig {
	r := &rig{t: t, now: time.Unix(1_800_000_000, 0), down: map[netip.Addr]bool{}}
	r.ring = Ring(all[self].Name, slices.Delete(slices.Clone(all), self, self+1))
	r.Prober = New(func(_ context.Context, to netip.Addr) (bool, error) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.pinged = append(r.pinged, to)
		return r.failure == nil && !r.down[to], r.failure
	})
	return r
}

func (r *rig) run(rounds int) {
	for range rounds {
		r.Round(r.t.Context(), r.now, r.ring)
		r.now = r.now.Add(Interval)
	}
}

// next returns the peer whose turn is next.
func (r *rig) next() Peer { return New(nil).choose(r.now, r.ring)[0] }

// unreachable returns the peers that the metrics name.
func (r *rig) unreachable() (names []string) {
	registry := prometheus.NewRegistry()
	registry.MustRegister(r.Prober)
	families, err := registry.Gather()
	if err != nil {
		r.t.Fatal(err)
	}
	for _, family := range families {
		if family.GetName() == "plait_peer_unreachable" {
			for _, metric := range family.GetMetric() {
				names = append(names, metric.GetLabel()[0].GetValue())
			}
		}
	}
	return names
}

func (r *rig) expect(when string, names ...string) {
	r.t.Helper()
	if got := r.unreachable(); !slices.Equal(got, names) {
		r.t.Errorf("%s, the unreachable peers are %q in place of %q", when, got, names)
	}
}

func TestEachRoundProbesEveryNodeOnce(t *testing.T) {
	all := nodes(500)
	probed := map[netip.Addr]int{}
	const rounds = 3
	for self := range all {
		r := newRig(t, all, self)
		r.run(rounds)
		for _, to := range r.pinged {
			probed[to]++
		}
	}
	for _, node := range all {
		if probed[node.Gateway] != rounds {
			t.Fatalf("%s was probed %d times in %d rounds", node.Name, probed[node.Gateway], rounds)
		}
	}
}

func TestEachPeerHasItsTurn(t *testing.T) {
	r := newRig(t, nodes(8), 3)
	r.run(7)
	slices.SortFunc(r.pinged, netip.Addr.Compare)
	if distinct := slices.Compact(r.pinged); len(distinct) != 7 {
		t.Errorf("seven rounds have probed %v", distinct)
	}
}

func TestNothingIsSentWithoutPeers(t *testing.T) {
	r := newRig(t, nodes(1), 0)
	r.run(3)
	if len(r.pinged) > 0 {
		t.Errorf("it has pinged %v", r.pinged)
	}
}

func TestOutageStaysVisibleUntilItEndsOrThePeerLeaves(t *testing.T) {
	r := newRig(t, nodes(5000), 0)
	dead := r.next()
	r.down[dead.Gateway] = true
	r.run(failuresNeeded - 1)
	r.expect("after a few lost probes")
	r.run(1)
	r.expect("after enough of them", dead.Name)
	r.run(100)
	r.expect("long after its turn", dead.Name)
	clear(r.down)
	r.run(1)
	r.expect("once it answers")

	dead = r.next()
	r.down[dead.Gateway] = true
	r.run(failuresNeeded)
	r.expect("in another outage", dead.Name)
	r.ring = slices.DeleteFunc(r.ring, func(peer Peer) bool { return peer == dead })
	r.run(1)
	r.expect("once it has left")
}

func TestLossesThatAreNotInARowAreNoOutage(t *testing.T) {
	r := newRig(t, nodes(2), 0)
	for round := range 20 {
		r.down[r.ring[0].Gateway] = round%failuresNeeded != 0
		r.run(1)
		r.expect(fmt.Sprint("in round ", round))
	}
}

func TestCostAndLabelsAreBoundedWhenNoPeerAnswers(t *testing.T) {
	r := newRig(t, nodes(5000), 0)
	for _, peer := range r.ring {
		r.down[peer.Gateway] = true
	}
	const rounds = 200
	r.run(rounds)
	if named := len(r.unreachable()); named != maxSuspects || len(r.pinged) > 2*rounds {
		t.Errorf("%d peers are named after %d probes", named, len(r.pinged))
	}
	clear(r.down)
	r.run(maxSuspects)
	r.expect("once each has been tried again")
}

func TestPeerIsNotBlamedForAProbeThatWasNotSent(t *testing.T) {
	r := newRig(t, nodes(2), 0)
	r.failure = errors.New("operation not permitted")
	r.run(10)
	r.expect("without the right to ping")
	if r.probes[notSent] != 10 {
		t.Errorf("the counts are %v", r.probes)
	}
}
