package openflow

import (
	"context"
	"errors"
	"fmt"
)

// RejectedError is the failure of a bundle because of some of its flows.
type RejectedError struct {
	// Flows has each flow that was objected to. There may be objections to others once these are left out.
	Flows []Flow
	// Err is the objection to the first.
	Err error
}

func (e *RejectedError) Error() string { return e.Err.Error() }
func (e *RejectedError) Unwrap() error { return e.Err }

// Commit applies changes as one atomic bundle. If a flow is too large or the switch rejects it,
// nothing changes, and the error is a *RejectedError. The switch's objection is an Error within that.
// After an error that ends the connection, the bundle may or may not be in force.
func (c *Conn) Commit(ctx context.Context, changes Changes) error {
	if err := checkSizes(changes.Add); err != nil {
		return err
	}
	// The first id opens the bundle, and the last two are for the barrier and the verdict.
	const controlMessages = 3
	objections := objections{changes: changes}
	k, end := c.start(ctx, uint32(changes.Len())+controlMessages, func(k *call, m message) bool {
		if m.kind == typeError {
			objections.add(int(m.xid-k.first)-1, parseError(m.body))
		}
		return m.xid >= k.last-1
	})
	defer end()
	refusal := func() error {
		c.mu.Lock() // the handler runs under this lock
		defer c.mu.Unlock()
		return objections.err()
	}

	if err := c.fillBundle(k, changes); err != nil {
		return err
	}
	verdict := uint16(bundleCommit)
	if refusal() != nil {
		verdict = bundleDiscard
	}
	err := c.exchange(k, appendBundleControl(nil, k.last, k.first, verdict))
	return errors.Join(refusal(), err)
}

// fillBundle opens a bundle, sends the changes, and waits until the switch has seen them all.
// OVS would commit the rest of a bundle after rejecting one of its flows, so we must hear all objections first.
func (c *Conn) fillBundle(k *call, changes Changes) error {
	// Sending in pieces lets the switch decode while we encode.
	const piece, usualFlow, spare = 32 << 10, 160, 512
	bundle := k.first
	b := make([]byte, 0, min(piece, usualFlow*changes.Len())+spare)
	b = appendBundleControl(b, k.first, bundle, bundleOpen)
	for i := range changes.Len() {
		flow, cmd := changes.at(i)
		b = appendBundleAdd(b, k.first+1+uint32(i), bundle, flow, cmd)
		if len(b) < piece {
			continue
		}
		if err := c.write(b); err != nil {
			return err
		}
		b = b[:0]
	}
	return c.exchange(k, appendBarrier(b, k.last-1))
}

func checkSizes(flows []Flow) error {
	var oversized []Flow
	for _, f := range flows {
		if len(f.Match.oxm)+len(f.Instructions.wire) > maxFlow {
			oversized = append(oversized, f)
		}
	}
	if len(oversized) == 0 {
		return nil
	}
	return &RejectedError{oversized, fmt.Errorf("flow %.200s... does not fit in an OpenFlow message", oversized[0])}
}

// objections collects the switch's errors about one bundle.
type objections struct {
	changes Changes
	flows   []Flow
	// toFlow is the first objection to a flow, and toBundle the first to the bundle as a whole.
	toFlow, toBundle error
}

// add takes the position of the change that the error is about. Any other number stands for the bundle.
func (o *objections) add(position int, cause error) {
	if position < 0 || position >= o.changes.Len() {
		if o.toBundle == nil {
			o.toBundle = fmt.Errorf("the switch rejected the bundle: %w", cause)
		}
		return
	}
	flow, _ := o.changes.at(position)
	o.flows = append(o.flows, flow)
	if o.toFlow == nil {
		o.toFlow = fmt.Errorf("the switch rejected flow %.400q: %w", flow, cause)
	}
}

func (o *objections) err() error {
	if o.toFlow != nil {
		return &RejectedError{o.flows, o.toFlow}
	}
	return o.toBundle
}
