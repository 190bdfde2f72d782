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

// askRemote runs "plaitctl answer" on another node: with the command of --via, or else through pods/exec.
func (o *options) askRemote(ctx context.Context, node string, request inspect.Request) (inspect.Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, remoteTimeout)
	defer cancel()

	var stdout, stderr bytes.Buffer
	var runErr error
	if via := strings.Fields(o.via); len(via) > 0 {
		if strings.HasPrefix(node, "-") {
			return inspect.Reply{}, errors.New("its name would pass for an option")
		}
		args := append(via[1:], node, "plaitctl", "answer")
		cmd := exec.CommandContext(ctx, via[0], args...)
		cmd.Stdin = encodeRequest(request)
		cmd.Stdout = &stdout
		cmd.Stderr = &stderr
		runErr = cmd.Run()
	} else {
		c, err := o.cluster()
		if err != nil {
			return inspect.Reply{}, err
		}
		runErr = c.exec(ctx, node, request, &stdout, &stderr)
	}
	if runErr != nil {
		return inspect.Reply{}, fmt.Errorf("%w %s", runErr, bytes.TrimSpace(stderr.Bytes()))
	}

	var reply inspect.Reply
	err := json.Unmarshal(stdout.Bytes(), &reply)
	return reply, err
}

func encodeRequest(request inspect.Request) io.Reader {
	// A Request is plain data, which always encodes.
	data, _ := json.Marshal(request)
	return bytes.NewReader(data)
}
