package cli

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// A node ends a stream when its input ends. A client that has lost its network
// closes nothing, so the input is a heartbeat, and silence ends the stream too.
const (
	heartbeatEvery = 5 * time.Second
	silenceLimit   = 30 * time.Second
)

// stream is ask for a request whose output goes on. It returns nil when that output or ctx ends.
func (o *options) stream(ctx context.Context, node string, request inspect.Request, out io.Writer) error {
	request.RunDir = o.runDir
	request.OVSRunDir = o.ovsRunDir

	var err error
	if o.isThisNode(ctx, node) {
		err = inspect.Stream(ctx, request, out)
	} else if err = o.streamRemote(ctx, node, request, out); err != nil {
		err = fmt.Errorf("ask node %s: %w", node, err)
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func (o *options) streamRemote(ctx context.Context, node string, request inspect.Request, out io.Writer) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	return o.runRemote(ctx, node, remoteCall{command: "stream", request: request, moreInput: heartbeat{ctx.Done()}, stdout: out})
}

// heartbeat reads as an empty line from time to time, until done is closed.
type heartbeat struct {
	done <-chan struct{}
}

func (h heartbeat) Read(b []byte) (int, error) {
	select {
	case <-h.done:
		return 0, io.EOF
	case <-time.After(heartbeatEvery):
		return copy(b, "\n"), nil
	}
}

// streamCommand is what plaitctl runs on another node for a stream. It reads a request and then the heartbeat from stdin.
func streamCommand() *cobra.Command {
	return &cobra.Command{
		Use:    "stream",
		Hidden: true,
		Args:   cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			var request inspect.Request
			if err := json.NewDecoder(os.Stdin).Decode(&request); err != nil {
				return err
			}
			ended := make(chan error, 2)
			go func() { ended <- inspect.Stream(cmd.Context(), request, os.Stdout) }()
			go func() { ended <- awaitSilence(os.Stdin, silenceLimit) }()
			// The process ends with the first, even if the stream is stuck in a write.
			return <-ended
		},
	}
}

// awaitSilence returns nil when the input ends, and an error if it brings nothing for a time.
func awaitSilence(input io.Reader, limit time.Duration) error {
	alive := make(chan bool, 1)
	buffer := make([]byte, 64)
	for {
		go func() {
			_, err := input.Read(buffer)
			alive <- err == nil
		}()
		select {
		case goesOn := <-alive:
			if !goesOn {
				return nil
			}
		case <-time.After(limit):
			return fmt.Errorf("the client has been silent for %s", limit)
		}
	}
}
