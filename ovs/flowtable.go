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
	// committed has each owner's flows as of the last commit.
	committed map[Owner][]openflow.Flow
	// changed has those that were set since, which may be none.
	changed map[Owner][]openflow.Flow
	count   int
}

// Set replaces an owner's flows. The table keeps the slice.
func (t *FlowTable[Owner]) Set(owner Owner, flows []openflow.Flow) {
	old, isChanged := t.changed[owner]
	if !isChanged {
		old = t.committed[owner]
	}
	if slices.Equal(old, flows) {
		return
	}
	if t.changed == nil {
		t.changed = map[Owner][]openflow.Flow{}
	}
	t.changed[owner] = flows
	t.count += len(flows) - len(old)
}

// Len returns the number of wanted flows.
func (t *FlowTable[Owner]) Len() int { return t.count }

// All yields the wanted flows, in no particular order.
func (t *FlowTable[Owner]) All() iter.Seq[openflow.Flow] { return flowsOf(t.ByOwner()) }

func flowsOf[Owner any](owners iter.Seq2[Owner, []openflow.Flow]) iter.Seq[openflow.Flow] {
	return func(yield func(openflow.Flow) bool) {
		for _, flows := range owners {
			for _, f := range flows {
				if !yield(f) {
					return
				}
			}
		}
	}
}

// ByOwner yields each owner with its wanted flows, in no particular order. The flows must not be changed.
func (t *FlowTable[Owner]) ByOwner() iter.Seq2[Owner, []openflow.Flow] {
	return func(yield func(Owner, []openflow.Flow) bool) {
		for owner, flows := range t.committed {
			if _, isChanged := t.changed[owner]; !isChanged && !yield(owner, flows) {
				return
			}
		}
		for owner, flows := range t.changed {
			if len(flows) > 0 && !yield(owner, flows) {
				return
			}
		}
	}
}

// Commit sends what was set since the last commit as one bundle, and returns
// it. It sends nothing if nothing differs. After an error the changes stay due.
func (t *FlowTable[Owner]) Commit(ctx context.Context, to Committer) (openflow.Changes, error) {
	return t.send(ctx, to, t.due())
}

// due compares all changed owners together, so a flow that only passes to another is not sent.
func (t *FlowTable[Owner]) due() openflow.Changes {
	var have []openflow.Flow
	wantCount := 0
	for owner, flows := range t.changed {
		have = append(have, t.committed[owner]...)
		wantCount += len(flows)
	}
	return diff(have, flowsOf(maps.All(t.changed)), wantCount)
}

// Sync takes the flows that a bridge holds, and makes them the wanted ones in one
// bundle. It returns all that it sent, and the drift: the part of that which
// Commit would not have sent.
func (t *FlowTable[Owner]) Sync(
	ctx context.Context, to Committer, held []openflow.Flow,
) (sent, drift openflow.Changes, err error) {
	changes := diff(held, t.All(), t.count)
	if changes.Len() > 0 && len(t.committed) > 0 {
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
	t.settle()
	return changes, nil
}

// settle records that the changes are committed. It copies the smaller map into the larger.
func (t *FlowTable[Owner]) settle() {
	if len(t.changed) > len(t.committed) {
		for owner, flows := range t.committed {
			if _, isChanged := t.changed[owner]; !isChanged {
				t.changed[owner] = flows
			}
		}
		maps.DeleteFunc(t.changed, func(_ Owner, flows []openflow.Flow) bool { return len(flows) == 0 })
		t.committed = t.changed
	} else {
		for owner, flows := range t.changed {
			t.committed[owner] = flows
			if len(flows) == 0 {
				delete(t.committed, owner)
			}
		}
	}
	t.changed = nil
}

// diff returns the changes that turn have into want.
func diff(have []openflow.Flow, want iter.Seq[openflow.Flow], wantCount int) (changes openflow.Changes) {
	changes.Add = slices.Grow(changes.Add, max(wantCount-len(have), 0))
	if len(have) == 0 {
		changes.Add = slices.AppendSeq(changes.Add, want)
		return changes
	}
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
	if other.Len() == 0 {
		return changes
	}
	touched := make(map[openflow.Key]bool, other.Len())
	for _, f := range slices.Concat(other.Delete, other.Add) {
		touched[f.Key()] = true
	}
	rest := func(flows []openflow.Flow) []openflow.Flow {
		return slices.DeleteFunc(slices.Clone(flows), func(f openflow.Flow) bool { return touched[f.Key()] })
	}
	return openflow.Changes{Delete: rest(changes.Delete), Add: rest(changes.Add)}
}
