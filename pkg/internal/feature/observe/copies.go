package observe

import (
	"context"
	"fmt"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/beat"
	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/engine"
)

// idleReadEvery is how often the meters are read while nobody watches and no copy arrives.
const idleReadEvery = 10 * time.Second

// receiveCopies has a connection of its own, so that no flood of copies stands between the engine and the switch.
func (o *observe) receiveCopies(ctx context.Context) {
	for ctx.Err() == nil {
		o.deps.Engine.Await(ctx, func(s *engine.State) bool { return !s.SwitchDown && o.recorder.wanted() != noCopies })
		conn, err := o.connect(ctx)
		if err == nil {
			o.connected.Store(true)
			o.deps.Engine.Wake() // a new watch may wait for this
			err = o.readMeters(ctx, conn)
			o.connected.Store(false)
			conn.Close()
			if err != nil {
				o.recordGap(api.Gap{Cause: fmt.Sprintf("the agent has lost its connection to the switch for a time: %v", err)})
			}
		}
		select {
		case <-ctx.Done():
		case <-time.After(tickEvery):
		}
	}
}

func (o *observe) connect(ctx context.Context) (*openflow.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, bridge.WorkTime)
	defer cancel()
	conn, err := o.deps.Bridge.Dial(ctx)
	if err != nil {
		return nil, err
	}
	err = conn.ReceivePackets(ctx, o.recordCopy)
	var counts map[openflow.MeterID]openflow.MeterCount
	if err == nil {
		counts, err = conn.MeterCounts(ctx)
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	o.meters.begin(counts)
	return conn, nil
}

// readMeters reports what the meters have dropped, until the connection or ctx ends, or no copies are wanted.
func (o *observe) readMeters(ctx context.Context, conn *openflow.Conn) error {
	readAt := time.Now()
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-conn.Done():
			return conn.Err()
		case <-beat.Next(tickEvery):
		}
		wanted := o.recorder.wanted()
		if wanted == noCopies {
			return nil
		}
		due := wanted > pastDrops || o.meters.usedSince(readAt) || time.Since(readAt) >= idleReadEvery
		if !due {
			continue
		}
		readAt = time.Now()
		counts, err := conn.MeterCounts(ctx)
		if err != nil {
			return err
		}
		for _, l := range o.meters.losses(counts) {
			o.recordLoss(l)
		}
	}
}

// recordLoss takes packets that a pod's meter has dropped, or copies that never came.
func (o *observe) recordLoss(l loss) {
	if port, direction, ofPod := flows.PodOfMeter(l.meter); ofPod {
		call := api.Call{Destination: o.directory.podOn(port)}
		if direction == flows.Egress {
			call = api.Call{Source: call.Destination}
		}
		o.recordCounted("bandwidth_limit", fmt.Sprintf("the pod has exceeded its %s bandwidth", direction), call, l.packets)
		return
	}
	topic, ofCopies := flows.TopicOf(l.meter)
	// One packet of an established connection says as much as all.
	if !ofCopies || topic == flows.TopicOngoing {
		return
	}
	gap := api.Gap{LeftOut: l.packets, OnlyDrops: topic == flows.TopicDrop, Cause: lossCauses[topic]}
	if l.last != nil {
		gap.Sender = l.last.Source
		gap.Sender.Port = 0
		// A sender's flood is taken to go on as it was last seen.
		like := *l.last
		like.Count = l.packets
		o.metrics.count(like, o.directory.self)
	}
	o.metrics.leftOut.Add(float64(l.packets))
	o.recordGap(gap)
}

var lossCauses = map[flows.Topic]string{
	flows.TopicDrop:       "more packets were dropped than the agent takes copies of",
	flows.TopicAudit:      "more calls were audited than the agent takes copies of",
	flows.TopicConnection: "more connections were opened than the agent takes copies of",
}
