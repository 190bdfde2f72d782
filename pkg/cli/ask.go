package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"strings"
	"time"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// remoteTimeout bounds one request to another node.
const remoteTimeout = 2 * time.Minute

// askTarget sends a request to the node that the command is about.
func (o *options) askTarget(ctx context.Context, request inspect.Request) (inspect.Reply, error) {
	node, err := o.target(ctx)
	if err != nil {
		return inspect.Reply{}, err
	}
	return o.ask(ctx, node, request)
}

// ask sends a request to a node, which may be thisNode. An error in the reply is returned as an error.
func (o *options) ask(ctx context.Context, node string, request inspect.Request) (inspect.Reply, error) {
	request.RunDir = o.runDir
	request.OVSRunDir = o.ovsRunDir

	var reply inspect.Reply
	if o.isThisNode(ctx, node) {
		reply = inspect.Run(ctx, request)
	} else {
		var err error
		reply, err = o.askRemote(ctx, node, request)
		if err != nil {
			return reply, fmt.Errorf("ask node %s: %w", node, err)
		}
	}
	if reply.Error != "" {
		return reply, errors.New(reply.Error)
	}
	return reply, nil
}

func (o *options) isThisNode(ctx context.Context, node string) bool {
	if node == thisNode {
		return true
	}
	return o.isLocal() && o.isLocalName(ctx, node)
}

// askRemote runs "plaitctl answer" on another node.
func (o *options) askRemote(ctx context.Context, node string, request inspect.Request) (inspect.Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, remoteTimeout)
	defer cancel()

	var stdout bytes.Buffer
	call := remoteCall{command: "answer", request: request, moreInput: new(bytes.Buffer), stdout: &stdout}
	if err := o.runRemote(ctx, node, call); err != nil {
		return inspect.Reply{}, err
	}
	var reply inspect.Reply
	err := json.Unmarshal(stdout.Bytes(), &reply)
	return reply, err
}

// remoteCall is a run of one of plaitctl's hidden commands on another node.
type remoteCall struct {
	command string
	// The command reads the request, and then moreInput.
	request   inspect.Request
	moreInput io.Reader
	stdout    io.Writer
}

func (c remoteCall) stdin() io.Reader {
	// A Request is plain data, which always encodes.
	data, _ := json.Marshal(c.request)
	return io.MultiReader(bytes.NewReader(data), c.moreInput)
}

// runRemote makes a call with the command of --via, or else through pods/exec.
func (o *options) runRemote(ctx context.Context, node string, call remoteCall) error {
	var stderr bytes.Buffer
	var runErr error
	if via := strings.Fields(o.via); len(via) > 0 {
		runErr = runVia(ctx, via, node, call, &stderr)
	} else {
		c, err := o.cluster()
		if err != nil {
			return err
		}
		runErr = c.exec(ctx, node, call, &stderr)
	}
	if runErr != nil {
		return fmt.Errorf("%w %s", runErr, bytes.TrimSpace(stderr.Bytes()))
	}
	return nil
}

func runVia(ctx context.Context, via []string, node string, call remoteCall, stderr io.Writer) error {
	if strings.HasPrefix(node, "-") {
		return errors.New("its name would pass for an option")
	}
	args := append(via[1:], node, "plaitctl", call.command)
	cmd := exec.CommandContext(ctx, via[0], args...)
	cmd.Stdout = call.stdout
	cmd.Stderr = stderr
	// With cmd.Stdin, a command that has ended would be waited for until its input has too.
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return err
	}
	go func() {
		_, _ = io.Copy(stdin, call.stdin()) // the command's own failure says more
		_ = stdin.Close()
	}()
	return cmd.Run()
}
