package bridge

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/plait-net/plait/pkg/internal/keep"
)

// workaroundEvery spaces the workarounds during a burst of commits.
const workaroundEvery = 200 * time.Millisecond

// programmed identifies what a switch on the userspace datapath holds.
type programmed struct {
	// session differs for each connection, and so for each run of ovs-vswitchd.
	session int
	bundles int
}

// workarounds applies what package vswitchd prescribes after a connection is made, and after each bundle.
type workarounds struct {
	bridge *Bridge
	done   programmed
	doneAt time.Time
}

func (w *workarounds) apply(ctx context.Context, want programmed, _ *keep.Outcome) error {
	if want == w.done {
		return nil
	}
	select {
	case <-time.After(workaroundEvery - time.Since(w.doneAt)):
	case <-ctx.Done():
		return ctx.Err()
	}
	control := w.bridge.control()
	err := control.DropStaleFlows(ctx)
	if want.session != w.done.session {
		err = errors.Join(err, control.WidenFragmentLimits(ctx))
	}
	w.doneAt = time.Now()
	switch {
	case err == nil:
		w.done = want
		return nil
	case w.switchAnswers(ctx):
		return fmt.Errorf("work around the faults of Open vSwitch: %w", err)
	default:
		w.bridge.workarounds.TriggerAfter(pingEvery)
		return keep.ErrStale // the session reports the outage
	}
}

func (w *workarounds) switchAnswers(ctx context.Context) bool {
	conn, err := w.bridge.openflow.get()
	if err != nil {
		return false
	}
	// The end of ctx would close the connection, which others share.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), WorkTime)
	defer cancel()
	return conn.Ping(ctx) == nil
}
