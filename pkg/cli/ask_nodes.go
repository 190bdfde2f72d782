package cli

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

const (
	// maxParallelNodes is how many nodes are asked at a time.
	maxParallelNodes = 32
	// maxFailuresShown is how many nodes' errors a command prints.
	maxFailuresShown = 8
)

// nodeReply is one node's reply, or the reason why it gave none.
type nodeReply struct {
	node string
	inspect.Reply
	err error
}

// askNodes sends one request to some nodes in parallel, and returns the replies in the nodes' order.
func (o *options) askNodes(ctx context.Context, nodes []string, request inspect.Request) []nodeReply {
	return onNodes(nodes, func(node string) nodeReply {
		reply, err := o.ask(ctx, node, request)
		return nodeReply{node: node, Reply: reply, err: err}
	})
}

// onNodes calls a function for some nodes in parallel, and returns the results in the nodes' order.
func onNodes[T any](nodes []string, call func(node string) T) []T {
	defer clearProgress()
	results := make([]T, len(nodes))
	var done atomic.Int32
	var group errgroup.Group
	group.SetLimit(maxParallelNodes)
	for i, node := range nodes {
		group.Go(func() error {
			results[i] = call(node)
			progress("asked %d of %d nodes", done.Add(1), len(nodes))
			return nil
		})
	}
	_ = group.Wait() // no call returns an error
	return results
}

// incomplete is the error of a report that lacks some nodes. It has the first few failures, and is nil without any.
func incomplete(failures []error, asked int) error {
	if len(failures) == 0 {
		return nil
	}
	shown := errors.Join(firstN(failures, maxFailuresShown)...)
	return fmt.Errorf("the answer lacks %d of %d nodes:\n%w", len(failures), asked, shown)
}
