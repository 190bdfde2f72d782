package agent

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
)

// meterSwitch is the part of an OpenFlow connection that handles meters.
type meterSwitch interface {
	Meters(context.Context) (map[openflow.MeterID]openflow.Meter, error)
	AddMeter(context.Context, openflow.MeterID, openflow.Meter) error
	ModifyMeter(context.Context, openflow.MeterID, openflow.Meter) error
	DeleteMeter(context.Context, openflow.MeterID) error
}

// meterTable keeps the meters that enforce pods' bandwidth limits. A bundle cannot
// hold meters, so they are installed before their flows and pruned after them.
type meterTable struct {
	wanted map[openflow.MeterID]openflow.Meter
	// held has our meters in the switch.
	held map[openflow.MeterID]openflow.Meter
	// refused has the wanted meters that the switch would not take.
	refused map[openflow.MeterID]error
	// refusalsChanged is set until the pods' flows have been fitted to refused.
	refusalsChanged bool
}

// read learns what the switch holds, and gives refused meters another chance.
// It describes the meters that someone else has changed.
func (t *meterTable) read(ctx context.Context, conn meterSwitch) (drift []string, err error) {
	held, err := conn.Meters(ctx)
	if err != nil {
		return nil, err
	}
	maps.DeleteFunc(held, func(id openflow.MeterID, _ openflow.Meter) bool { return id < flows.FirstMeter })
	// A deleted meter takes its flows along, and their repair is reported.
	for id, before := range t.held {
		now, exists := held[id]
		if exists && now != before {
			drift = append(drift, fmt.Sprintf("put back the rate of meter %d", id))
		}
	}
	t.held = held
	t.refusalsChanged = t.refusalsChanged || len(t.refused) > 0
	t.refused = map[openflow.MeterID]error{}
	return drift, nil
}

// install adds or corrects the wanted meters. A refusal is only recorded, since it must not hold up other pods.
func (t *meterTable) install(ctx context.Context, conn meterSwitch) error {
	// A restarted switch numbers the kernel's meters in the order of their arrival.
	// In this order most get back the number that the kernel's cached flows still use.
	for _, id := range slices.Sorted(maps.Keys(t.wanted)) {
		want := t.wanted[id]
		have, exists := t.held[id]
		if have == want || t.refused[id] != nil {
			continue
		}
		change := conn.AddMeter
		if exists {
			change = conn.ModifyMeter
		}
		err := change(ctx, id, want)
		switch {
		case err == nil:
			t.held[id] = want
		case errors.As(err, new(openflow.Error)):
			t.refused[id] = err
			t.refusalsChanged = true
		default:
			return err
		}
	}
	return nil
}

// prune deletes the meters that no pod needs.
func (t *meterTable) prune(ctx context.Context, conn meterSwitch) error {
	for id := range t.held {
		if _, wanted := t.wanted[id]; wanted {
			continue
		}
		if err := conn.DeleteMeter(ctx, id); err != nil {
			return err
		}
		delete(t.held, id)
	}
	return nil
}

// refusal returns why the switch lacks one of a pod's meters, or nil.
func (t *meterTable) refusal(pod flows.LimitedPod) error {
	for _, id := range slices.Sorted(maps.Keys(pod.Meters())) {
		if err := t.refused[id]; err != nil {
			return err
		}
	}
	return nil
}
