package engine

import (
	"context"
	"fmt"
	"slices"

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

func (d *dump) read(ctx context.Context, conn bridge.Conn) {
	defer close(d.done)
	ctx, cancel := context.WithTimeout(ctx, bridge.WorkTime)
	defer cancel()
	entries, err := conn.Dump(ctx, 0, 0)
	if err != nil {
		d.err = err
		return
	}
	d.flows = bridge.Managed(entries)
	d.meters, d.err = conn.Meters(ctx)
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
