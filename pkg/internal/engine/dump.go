package engine

import (
	"context"
	"fmt"
	"hash/maphash"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/bridge"
)

// dump is a reading of the switch, made on a goroutine of its own while the loop goes on.
type dump struct {
	session int
	// later has the bundles that were committed since it began. It may or may not show them.
	later []openflow.Changes

	// done is closed once the rest is set.
	done   chan struct{}
	flows  []openflow.Flow
	meters map[openflow.MeterID]openflow.Meter
	err    error
}

// read takes the flows that the switch is expected to hold, by owner.
func (d *dump) read(ctx context.Context, conn bridge.Conn, expected [][]openflow.Flow) {
	defer close(d.done)
	ctx, cancel := context.WithTimeout(ctx, bridge.WorkTime)
	defer cancel()
	var known flowSet
	d.err = bridge.EachManaged(ctx, conn, func(flow openflow.Flow) {
		// A switch that has just started is empty, and should not wait for this.
		if d.flows == nil {
			known = newFlowSet(expected)
			d.flows = make([]openflow.Flow, 0, len(known.byHash))
		}
		d.flows = append(d.flows, known.share(flow))
	})
	if d.err == nil {
		d.meters, d.err = conn.Meters(ctx)
	}
	d.flows = slices.DeleteFunc(d.flows, d.lacksMeter)
}

// lacksMeter is true for a flow that has outlived its meter. It counts as missing, since
// OVS ties a flow to a new meter of that number only when the flow is added again.
func (d *dump) lacksMeter(flow openflow.Flow) bool {
	if flows.KindOf(flow.Cookie) != flows.KindCopy {
		return false
	}
	id, usesMeter := flow.Instructions.ControllerMeter()
	_, exists := d.meters[id]
	return usesMeter && !exists
}

// flowSet lets a dump share the bytes of the flows that the agent has anyway, which nearly all are.
type flowSet struct {
	seed   maphash.Seed
	byHash map[uint64]*openflow.Flow
}

func newFlowSet(byOwner [][]openflow.Flow) flowSet {
	s := flowSet{seed: maphash.MakeSeed(), byHash: map[uint64]*openflow.Flow{}}
	for _, owned := range byOwner {
		for i := range owned {
			s.byHash[maphash.Comparable(s.seed, owned[i])] = &owned[i]
		}
	}
	return s
}

// share returns a flow that is equal to the given one.
func (s flowSet) share(flow openflow.Flow) openflow.Flow {
	if known := s.byHash[maphash.Comparable(s.seed, flow)]; known != nil && *known == flow {
		return *known
	}
	return flow
}

func (d *dump) finished() bool {
	select {
	case <-d.done:
		return true
	default:
		return false
	}
}

// current returns the flows that the switch holds after the later bundles.
func (d *dump) current() []openflow.Flow {
	if len(d.later) == 0 {
		return d.flows
	}
	// The value is nil for a key whose flow was deleted.
	changed := map[openflow.Key]*openflow.Flow{}
	for _, bundle := range d.later {
		for _, flow := range bundle.Delete {
			changed[flow.Key()] = nil
		}
		for i, flow := range bundle.Add {
			changed[flow.Key()] = &bundle.Add[i]
		}
	}
	d.flows = slices.DeleteFunc(d.flows, func(flow openflow.Flow) bool {
		_, isChanged := changed[flow.Key()]
		return isChanged
	})
	for _, flow := range changed {
		if flow != nil {
			d.flows = append(d.flows, *flow)
		}
	}
	d.later = nil
	return d.flows
}

// describeDrift puts a repair of flows into words. found is how many flows the switch had.
func describeDrift(drift openflow.Changes, found int) (changes []string) {
	if found == 0 {
		return []string{fmt.Sprintf("put all %d flows back into an empty switch", len(drift.Add))}
	}
	for _, flow := range drift.Add {
		changes = append(changes, "put back "+flow.String())
	}
	for _, flow := range drift.Delete {
		changes = append(changes, "removed "+flow.String())
	}
	slices.Sort(changes)
	return changes
}
