package engine

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/bridge"
)

// meterTable keeps the ports' and the features' meters. A bundle cannot hold meters, so they are
// installed before their flows and pruned after them.
type meterTable struct {
	// wanted has the ports' and ofFeatures.
	wanted, ofFeatures map[openflow.MeterID]openflow.Meter
	// inSwitch has those of ours that the switch holds.
	inSwitch map[openflow.MeterID]openflow.Meter
	// refused has the wanted meters that the switch would not take.
	refused map[openflow.MeterID]error
	// touched has those that we changed since the last dump began.
	touched map[openflow.MeterID]bool
}

// learn takes what a dump found, and gives refused meters another chance.
// It describes the meters that someone else has changed.
func (t *meterTable) learn(found map[openflow.MeterID]openflow.Meter) (drift []string) {
	maps.DeleteFunc(found, func(id openflow.MeterID, _ openflow.Meter) bool { return id < flows.FirstMeter || t.touched[id] })
	for id, before := range t.inSwitch {
		// A deleted meter takes its flows along, and their repair is reported.
		if now, exists := found[id]; exists && now != before {
			drift = append(drift, fmt.Sprintf("put back the rate of meter %d", id))
		}
		if t.touched[id] {
			found[id] = before
		}
	}
	t.inSwitch = found
	t.refused = map[openflow.MeterID]error{}
	return drift
}

// install adds or corrects the wanted meters, and reports whether the switch refused any.
// A refusal is only recorded, since it must not hold up other ports.
func (t *meterTable) install(ctx context.Context, conn bridge.Conn) (refused bool, err error) {
	// A restarted switch numbers the kernel's meters in the order of their arrival.
	// In this order most get back the number that the kernel's cached flows still use.
	for _, id := range slices.Sorted(maps.Keys(t.wanted)) {
		want := t.wanted[id]
		have, exists := t.inSwitch[id]
		if have == want || t.refused[id] != nil {
			continue
		}
		change := conn.AddMeter
		if exists {
			change = conn.ModifyMeter
		}
		switch err := change(ctx, id, want); {
		case err == nil:
			t.inSwitch[id] = want
			t.touched[id] = true
		case errors.As(err, new(openflow.Error)):
			t.refused[id] = err
			refused = true
		default:
			return refused, err
		}
	}
	return refused, nil
}

// prune deletes the meters that are not wanted.
func (t *meterTable) prune(ctx context.Context, conn bridge.Conn) error {
	for id := range t.inSwitch {
		if _, wanted := t.wanted[id]; wanted {
			continue
		}
		if err := conn.DeleteMeter(ctx, id); err != nil {
			return err
		}
		delete(t.inSwitch, id)
		t.touched[id] = true
	}
	return nil
}

// refusal returns why the switch lacks one of the meters, or nil.
func (t *meterTable) refusal(meters map[openflow.MeterID]openflow.Meter) error {
	if len(t.refused) == 0 {
		return nil
	}
	for _, id := range slices.Sorted(maps.Keys(meters)) {
		if err := t.refused[id]; err != nil {
			return err
		}
	}
	return nil
}
