package overlay

import (
	"testing"
	"time"

	"github.com/plait-net/plait/pkg/internal/hello"
)

func TestWireIsOpenWhileItIsAskedForOrMayBeInUse(t *testing.T) {
	type state struct{ wants, open, usable bool }
	var (
		wanted   = state{wants: true, open: true, usable: true}
		draining = state{open: true, usable: true}
		retrying = state{open: true}
		closed   = state{}

		on      = conditions{asked: true, possible: true, complete: true}
		off     = conditions{possible: true, complete: true}
		loading = conditions{possible: true}
	)
	type turn struct {
		after time.Duration
		conditions
		busy bool
		want state
	}
	for _, c := range []struct {
		name      string
		inherited bool
		turns     []turn
	}{
		{"never asked for", false, []turn{{0, loading, false, closed}, {tick, off, false, closed}}},
		{"not possible", true, []turn{{0, conditions{asked: true}, false, closed}}},
		{"turned off", false, []turn{
			{0, on, false, wanted}, {time.Hour, on, false, wanted},
			{drainTime - tick, off, false, draining}, {tick, off, false, closed},
		}},
		{"a peer is slow to leave", false, []turn{
			{0, on, false, wanted}, {time.Hour, off, true, draining}, {time.Hour, off, true, draining},
			{tick, off, false, draining}, {drainTime, off, false, closed},
		}},
		{"left by an earlier agent", true, []turn{
			{0, loading, false, draining}, {time.Hour, loading, false, draining},
			{drainTime, off, false, closed}, {tick, loading, false, closed},
		}},
		{"failed and repaired", false, []turn{
			{0, on, false, wanted}, {tick, conditions{asked: true, possible: true, failed: true}, true, retrying},
			{tick, on, false, wanted},
		}},
		{"failed while draining", false, []turn{
			{0, on, false, wanted}, {tick, conditions{possible: true, failed: true}, true, closed},
		}},
	} {
		n, now := newNegotiation(hello.Sending, func() {}), time.Now()
		n.inherited = c.inherited
		for i, turn := range c.turns {
			now = now.Add(turn.after)
			n.forgetPairs()
			if turn.busy {
				n.begin(nil, pairSubnet, hello.Sending)
			}
			n.decide(now, turn.conditions)
			got, keptPair := state{n.wants, n.open, n.usable}, n.pair(pairSubnet) != nil
			if got != turn.want || keptPair != (turn.busy && turn.want.usable) {
				t.Errorf("%s, turn %d: got %+v with %d pairs, want %+v", c.name, i, got, len(n.pairs), turn.want)
			}
		}
	}
}

func TestOnlyAChangeOfMindVoidsWhatPeersHaveSaid(t *testing.T) {
	n, now := newNegotiation(hello.Sending, func() {}), time.Now()
	on := conditions{asked: true, possible: true, complete: true}
	n.decide(now, on)
	n.begin(nil, pairSubnet, hello.Sending)
	p, epoch := n.pair(pairSubnet), n.epoch
	p.hear(now, n.stance, hello.Message{Wants: true, Stage: hello.Sending, Echo: epoch})
	clear(n.busy)

	n.decide(now, on)
	if n.epoch != epoch || !p.heard || len(n.busy) > 0 {
		t.Errorf("the same conditions disturbed the pair: %+v", p)
	}
	n.decide(now.Add(time.Hour), conditions{possible: true, complete: true})
	if n.epoch == epoch || p.heard || len(n.busy) != 1 || !n.open || p.stage != hello.Sending {
		t.Errorf("turning the wire off gives %+v and %+v", n, p)
	}
}
