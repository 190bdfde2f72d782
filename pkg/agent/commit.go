package agent

import (
	"context"
	"time"

	"github.com/plait-net/plait/ovs/openflow"
)

// timedCommitter measures each bundle.
type timedCommitter struct {
	*openflow.Conn
	metrics *metrics
}

func (c timedCommitter) Commit(ctx context.Context, changes openflow.Changes) error {
	start := time.Now()
	err := c.Conn.Commit(ctx, changes)
	if err == nil {
		c.metrics.commitTime.Observe(time.Since(start).Seconds())
		c.metrics.batchSize.Observe(float64(changes.Len()))
	}
	return err
}
