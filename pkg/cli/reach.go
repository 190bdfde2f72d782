package cli

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os/exec"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// onNode reports whether this machine is the node to look at unless another is named.
func (o *options) onNode() bool {
	if o.runDir != "" || o.ovsRunDir != "" || inspect.OnNode() {
		return true
	}
	_, err := o.cluster()
	return errors.Is(err, errNoCluster) && o.via == ""
}

// target returns the node that a command is about: "" for this one.
func (o *options) target(ctx context.Context) (string, error) {
	if o.node != "" || o.onNode() && o.context == "" {
		return o.node, nil
	}
	names, err := o.nodeNames(ctx)
	if err != nil || len(names) == 1 {
		return strings.Join(names, ""), err
	}
	return "", fmt.Errorf("say which node with --node, such as %s", strings.Join(names[:min(len(names), 3)], ", "))
}

// anyNode is target for a question that every agent answers alike.
func (o *options) anyNode(ctx context.Context) (string, error) {
	if o.node != "" || o.onNode() && o.context == "" {
		return o.node, nil
	}
	if c, err := o.cluster(); err == nil && o.via == "" {
		return c.anyAgent(ctx)
	}
	names, err := o.nodeNames(ctx)
	return append(names, "")[0], err
}

// nodeNames lists the cluster's nodes.
func (o *options) nodeNames(ctx context.Context) (names []string, err error) {
	c, err := o.cluster()
	if err == nil && o.via == "" {
		agents, err := c.agents(ctx)
		return slices.Sorted(maps.Keys(agents)), err
	}
	if o.node == "" && (!o.onNode() || o.context != "") {
		if errors.Is(err, errNoCluster) {
			return nil, errors.New("with --via, name a node to start from with --node")
		} else if err != nil {
			return nil, err
		}
		list, err := get[corev1.NodeList](ctx, c, "/api/v1/nodes")
		for _, n := range list.Items {
			names = append(names, n.Name)
		}
		return names, err
	}
	reply, err := o.ask(ctx, o.node, inspect.Request{Operation: inspect.OpNodes})
	for _, n := range reply.Nodes {
		names = append(names, n.Name)
	}
	return names, err
}

// everywhere reports whether other nodes can be asked.
func (o *options) everywhere() bool {
	_, err := o.cluster()
	return err == nil || o.via != ""
}

// ask sends a request to a node, or to this one for "".
func (o *options) ask(ctx context.Context, node string, request inspect.Request) (reply inspect.Reply, err error) {
	request.RunDir, request.OVSRunDir = o.runDir, o.ovsRunDir
	if node == "" || o.context == "" && o.onNode() && node == o.localName(ctx) {
		reply = inspect.Run(ctx, request)
	} else if reply, err = o.askRemote(ctx, node, request); err != nil {
		return reply, fmt.Errorf("ask node %s: %w", node, err)
	}
	if reply.Error != "" {
		return reply, errors.New(reply.Error)
	}
	return reply, nil
}

// askTarget sends a request to the node that the command is about.
func (o *options) askTarget(ctx context.Context, request inspect.Request) (inspect.Reply, error) {
	node, err := o.target(ctx)
	if err != nil {
		return inspect.Reply{}, err
	}
	return o.ask(ctx, node, request)
}

func (o *options) localName(ctx context.Context) string {
	return inspect.Run(ctx, inspect.Request{Operation: inspect.OpStatus, RunDir: o.runDir}).Status.Node
}

func (o *options) askRemote(ctx context.Context, node string, request inspect.Request) (reply inspect.Reply, err error) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	var stdout, stderr bytes.Buffer
	if words := strings.Fields(o.via); len(words) > 0 {
		if strings.HasPrefix(node, "-") {
			return reply, errors.New("its name would pass for an option")
		}
		cmd := exec.CommandContext(ctx, words[0], append(words[1:], node, "plaitctl", "answer")...)
		cmd.Stdin, cmd.Stdout, cmd.Stderr = encoded(request), &stdout, &stderr
		err = cmd.Run()
	} else if c, missing := o.cluster(); missing != nil {
		return reply, missing
	} else {
		err = c.exec(ctx, node, request, &stdout, &stderr)
	}
	if err != nil {
		return reply, fmt.Errorf("%w %s", err, bytes.TrimSpace(stderr.Bytes()))
	}
	err = json.Unmarshal(stdout.Bytes(), &reply)
	return reply, err
}

func encoded(request inspect.Request) *bytes.Reader {
	data, _ := json.Marshal(request)
	return bytes.NewReader(data)
}
