package cli

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

const (
	// maxWatchedNodes bounds the sessions of pods/exec that one command holds open.
	maxWatchedNodes = 250
	// The pause before a node whose watch has failed is asked again doubles from the first of these to the second.
	shortestPause = time.Second
	longestPause  = 8 * time.Second
)

var errSilent = fmt.Errorf("the agent has been silent for %s", silenceLimit)

// nodeSighting is a line of one node's watch, or the error that has interrupted it.
type nodeSighting struct {
	// node is as it was given to watchNodes.
	node string
	api.Sighting
	// err is set if the node reports nothing from now on, until it sends Live again.
	err error
}

// watchNodes watches some nodes at once. It closes the channel when ctx or all watches have ended, and the
// caller must read until then. A watch that follows outlasts its agent's restart, and reports each new error once.
func (o *options) watchNodes(ctx context.Context, nodes []string, request api.WatchRequest) (<-chan nodeSighting, error) {
	if len(nodes) > maxWatchedNodes {
		return nil, fmt.Errorf("that is %d nodes, and at most %d are watched; pick one with --node", len(nodes), maxWatchedNodes)
	}
	seen := make(chan nodeSighting)
	var watches sync.WaitGroup
	for _, node := range nodes {
		watches.Go(func() { o.watchNode(ctx, node, request, seen) })
	}
	go func() {
		watches.Wait()
		close(seen)
	}()
	return seen, nil
}

func (o *options) watchNode(ctx context.Context, node string, request api.WatchRequest, seen chan<- nodeSighting) {
	lastError := ""
	pause := shortestPause
	for {
		err := o.watchOnce(ctx, node, request, func(sighting api.Sighting) {
			lastError = ""
			pause = shortestPause
			request.Since = 0 // so that no later attempt repeats the past
			seen <- nodeSighting{node: node, Sighting: sighting}
		})
		if ctx.Err() != nil || err == nil && !request.Follow {
			return
		}
		if err == nil {
			err = errors.New("the agent has ended the watch")
		}
		if err.Error() != lastError {
			lastError = err.Error()
			seen <- nodeSighting{node: node, err: err}
		}
		if !request.Follow {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
		pause = min(2*pause, longestPause)
		if c, err := o.cluster(); err == nil {
			c.doubtPods() // the agent's pod may have been replaced
		}
	}
}

func (o *options) watchOnce(ctx context.Context, node string, request api.WatchRequest, see func(api.Sighting)) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	output, input := io.Pipe()
	defer output.Close()
	go func() {
		_ = input.CloseWithError(o.stream(ctx, node, inspect.Request{Operation: inspect.OpWatch, Traffic: request}, input))
	}()
	interrupt := func(cause error) {
		_ = input.CloseWithError(fmt.Errorf("watch %s: %w", cmp.Or(node, "this node"), cause))
	}
	return readSightings(output, interrupt, see)
}

// readSightings reads a watch to its end. If the agent falls silent, it calls interrupt, which must make the read fail.
func readSightings(output io.Reader, interrupt func(error), see func(api.Sighting)) error {
	lines := json.NewDecoder(output)
	for {
		var sighting api.Sighting
		silence := time.AfterFunc(silenceLimit, func() { interrupt(errSilent) })
		err := lines.Decode(&sighting)
		silence.Stop()
		switch {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case sighting != api.Sighting{}:
			see(sighting)
		}
	}
}
