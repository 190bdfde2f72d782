package inspect

import (
	"context"
	"encoding/json"
	"fmt"
	"io"

	"github.com/plait-net/plait/pkg/api"
)

// Stream answers a request about this machine whose output goes on until ctx ends.
func Stream(ctx context.Context, request Request, out io.Writer) error {
	n := newNode(ctx, request)
	defer n.close()

	switch request.Operation {
	case OpWatch:
		return n.watchTraffic(out)
	case OpCapture:
		return n.capture(out)
	default:
		return fmt.Errorf("this node's plaitctl is too old to know %q", request.Operation)
	}
}

func (n *node) watchTraffic(out io.Writer) error {
	ctx, stop := context.WithCancel(n.ctx)
	defer stop()
	lines := json.NewEncoder(out)
	return n.agent.Watch(ctx, n.request.Traffic, func(sighting api.Sighting) {
		if lines.Encode(sighting) != nil {
			stop() // nobody reads any more
		}
	})
}
