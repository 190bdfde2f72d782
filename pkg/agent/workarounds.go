package agent

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/vswitchd"
)

// workaroundEvery spaces the workarounds during a burst of commits.
const workaroundEvery = 200 * time.Millisecond

// programmed identifies what a switch on the userspace datapath holds.
type programmed struct {
	// syncedAt differs for each connection, and so for each run of ovs-vswitchd.
	syncedAt time.Time
	bundles  int
}

func (a *agent) control() vswitchd.Control { return vswitchd.Control{RunDir: a.flags.OVSRunDir} }

// workaroundKeeper applies what package vswitchd prescribes after a connection is made, and after each bundle.
func (a *agent) workaroundKeeper() func(context.Context, programmed, *keep.Outcome) error {
	var done programmed
	var doneAt time.Time
	return func(ctx context.Context, want programmed, _ *keep.Outcome) error {
		if want == done {
			return nil
		}
		select {
		case <-time.After(workaroundEvery - time.Since(doneAt)):
		case <-ctx.Done():
			return ctx.Err()
		}
		err := a.control().DropStaleFlows(ctx)
		if want.syncedAt != done.syncedAt {
			err = errors.Join(err, a.control().WidenFragmentLimits(ctx))
		}
		doneAt = time.Now()
		switch {
		case err == nil:
			done = want
			return nil
		case a.switchAnswers(ctx):
			return fmt.Errorf("work around the faults of Open vSwitch: %w", err)
		default:
			return keep.ErrStale // the outage is reported elsewhere, and the next connection brings a new wish
		}
	}
}

func (a *agent) switchAnswers(ctx context.Context) bool {
	conn, err := a.bridge.get()
	return err == nil && conn.Ping(ctx) == nil
}
