package ovs

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	of "github.com/plait-net/plait/ovs/openflow"
)

// model applies bundles to a map. The lab's tests run the table against a real switch.
type model struct {
	flows map[of.Key]of.Flow
	fail  bool
	waste int
}

func (m *model) Commit(_ context.Context, changes of.Changes) error {
	if m.fail {
		return errors.New("refused")
	}
	for _, f := range changes.Delete {
		delete(m.flows, f.Key())
	}
	for _, f := range changes.Add {
		if m.flows[f.Key()] == f {
			m.waste++
		}
		m.flows[f.Key()] = f
	}
	return nil
}

func TestSwitchHoldsTheWantedFlowsWhateverCameBefore(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var table FlowTable[int]
	held := &model{flows: map[of.Key]of.Flow{}}
	for step := range 5000 {
		for range random.IntN(4) {
			owner, flows := random.IntN(8), []of.Flow{}
			for i := range random.IntN(4) {
				flows = append(flows, of.Flow{Table: of.Table(owner), Priority: uint16(i), Cookie: of.Cookie(1 + random.IntN(2))})
			}
			table.Set(owner, flows)
		}
		held.fail = random.IntN(5) == 0
		var err error
		if random.IntN(5) > 0 {
			_, err = table.Commit(t.Context(), held)
		} else {
			foreign := of.Flow{Table: 99}
			held.fail, held.flows[foreign.Key()] = false, foreign
			_, _, err = table.Sync(t.Context(), held, slices.Collect(maps.Values(held.flows)))
		}
		want := map[of.Key]of.Flow{}
		for f := range table.All() {
			want[f.Key()] = f
		}
		if err == nil && !maps.Equal(want, held.flows) || table.Len() != len(want) || held.waste > 0 {
			t.Fatalf("step %d: the switch holds %v in place of %v; %d flows were sent needlessly",
				step, held.flows, want, held.waste)
		}
	}
}

func TestFlowThatPassesToAnotherOwnerIsNotSent(t *testing.T) {
	var table FlowTable[int]
	held, flows := &model{flows: map[of.Key]of.Flow{}}, []of.Flow{{Table: 1}}
	for owner, want := range []int{1, 0} {
		table.Set(owner-1, nil)
		table.Set(owner, flows)
		if sent, err := table.Commit(t.Context(), held); err != nil || sent.Len() != want {
			t.Errorf("giving it to owner %d sends %+v: %v", owner, sent, err)
		}
	}
}
