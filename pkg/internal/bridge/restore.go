package bridge

import (
	"context"
	"fmt"

	"github.com/plait-net/plait/pkg/internal/keep"
)

// endRestore clears flow-restore-wait, under which a restarted switch forwards
// only what the kernel had cached. Left set, it would stall all new connections.
// It takes the number of the session whose flows are in place.
func (b *Bridge) endRestore(ctx context.Context, session int, _ *keep.Outcome) error {
	db, err := b.database.get()
	if err != nil || !db.Restoring() {
		return nil
	}
	if _, current, err := b.openflow.numbered(); err != nil || current != session {
		return nil // the switch has restarted since, and has no flows yet
	}
	if err := db.SetRestoring(ctx, false); err != nil {
		return fmt.Errorf("clear flow-restore-wait: %w", err)
	}
	b.deps.Log.Info("the flows are in place; cleared flow-restore-wait")
	return nil
}
