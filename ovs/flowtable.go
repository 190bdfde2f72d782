package ovs

import (
	"context"
	"iter"
	"maps"
	"slices"

	"github.com/plait-net/plait/ovs/openflow"
)

// Committer applies flow changes atomically, as an *openflow.Conn does.
type Committer interface {
	Commit(context.Context, openflow.Changes) error
}

// FlowTable holds the flows that a bridge should have, grouped by owner, and
// sends the bridge only what differs. No two owners may want flows with the same
// key at once. The zero value is empty. It is not safe for concurrent use.
type FlowTable[Owner comparable] struct {
	wanted map[Owner][]openflow.Flow
	// committed has, for each owner set since the last commit, its flows at that commit.
	committed map[Owner][]openflow.Flow
	count     int
}

// Set replaces an owner's flows. The table keeps the slice.
func (t *FlowTable[Owner]) Set(owner Owner, flows []openflow.Flow) {
	old := t.wanted[owner]
	if slices.Equal(old, flows) {
		return
	}
	if t.wanted == nil {
		t.wanted = map[Owner][]openflow.Flow{}
	}
	if t.committed == nil {
		t.committed = map[Owner][]openflow.Flow{}
	}
	if _, changed := t.committed[owner]; !changed {
		t.committed[owner] = old
	}
	t.count += len(flows) - len(old)
	if len(flows) == 0 {
		delete(t.wanted, owner)
	} else {
		t.wanted[owner] = flows
	}
}

// Len returns the number of wanted flows.
func (t *FlowTable[Owner]) Len() int { return t.count }

// All yields the wanted flows, in no particular order.
func (t *FlowTable[Owner]) All() iter.Seq[openflow.Flow] {
	return func(yield func(openflow.Flow) bool) {
		for _, flows := range t.wanted {
			for _, f := range flows {
				if !yield(f) {
					return
				}
			}
		}
	}
}

// ByOwner yields each owner with its wanted flows, in no particular order. The flows must not be changed.
func (t *FlowTable[Owner]) ByOwner() iter.Seq2[Owner, []openflow.Flow] { return maps.All(t.wanted) }

// Commit sends what was set since the last commit as one bundle, and returns
// it. It sends nothing if nothing differs. After an error the changes stay due.
func (t *FlowTable[Owner]) Commit(ctx context.Context, to Committer) (openflow.Changes, error) {
	return t.send(ctx, to, t.due())
}

// due compares all changed owners together, so a flow that only passes to another is not sent.
func (t *FlowTable[Owner]) due() openflow.Changes {
	haveCount, wantCount := 0, 0
	for owner, old := range t.committed {
		haveCount += len(old)
		wantCount += len(t.wanted[owner])
	}
	want := func(yield func(openflow.Flow) bool) {
		for owner := range t.committed {
			for _, f := range t.wanted[owner] {
				if !yield(f) {
					return
				}
			}
		}
	}
	if haveCount == 0 {
		return openflow.Changes{Add: slices.AppendSeq(make([]openflow.Flow, 0, wantCount), want)}
	}
	have := make([]openflow.Flow, 0, haveCount)
	for _, old := range t.committed {
		have = append(have, old...)
	}
	return diff(have, want)
}

// Sync takes the flows that a bridge holds, and makes them the wanted ones in one
// bundle. It returns all that it sent, and the drift: the part of that which
// Commit would not have sent.
func (t *FlowTable[Owner]) Sync(
	ctx context.Context, to Committer, held []openflow.Flow,
) (sent, drift openflow.Changes, err error) {
	changes := diff(held, t.All())
	if changes.Len() > 0 && len(t.committed) < len(t.wanted) {
		drift = without(changes, t.due())
	}
	sent, err = t.send(ctx, to, changes)
	return sent, drift, err
}

func (t *FlowTable[Owner]) send(ctx context.Context, to Committer, changes openflow.Changes) (openflow.Changes, error) {
	if changes.Len() > 0 {
		if err := to.Commit(ctx, changes); err != nil {
			return openflow.Changes{}, err
		}
	}
	t.committed = nil
	return changes, nil
}

// diff returns the changes that turn have into want.
func diff(have []openflow.Flow, want iter.Seq[openflow.Flow]) (changes openflow.Changes) {
	// left has the index of each flow in have, which takes far less room than the flow.
	left := make(map[openflow.Key]int32, len(have))
	for i, f := range have {
		left[f.Key()] = int32(i)
	}
	for f := range want {
		if i, ok := left[f.Key()]; !ok || have[i] != f {
			changes.Add = append(changes.Add, f)
		}
		delete(left, f.Key())
	}
	for _, i := range left {
		changes.Delete = append(changes.Delete, have[i])
	}
	return changes
}

// without returns the changes to flows that other does not touch.
func without(changes, other openflow.Changes) openflow.Changes {
	touched := make(map[openflow.Key]bool, other.Len())
	for _, f := range slices.Concat(other.Delete, other.Add) {
		touched[f.Key()] = true
	}
	rest := func(flows []openflow.Flow) []openflow.Flow {
		return slices.DeleteFunc(slices.Clone(flows), func(f openflow.Flow) bool { return touched[f.Key()] })
	}
	return openflow.Changes{Delete: rest(changes.Delete), Add: rest(changes.Add)}
}
