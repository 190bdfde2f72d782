package inspect

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"github.com/plait-net/plait/pkg/api"
)

// OnNode reports whether this machine has signs of Plait.
func OnNode() bool {
	if _, err := os.Stat(filepath.Dir(api.DefaultSocket)); err == nil {
		return true
	}
	_, err := net.InterfaceByName(api.Gateway)
	return err == nil
}

// Run answers a request about this machine.
func Run(ctx context.Context, request Request) Reply {
	n := newNode(ctx, request)
	defer n.close()

	var reply Reply
	var err error
	switch request.Operation {
	case OpStatus:
		reply.Status, err = n.status()
	case OpNodes:
		reply.Nodes, err = n.members()
	case OpPods:
		reply, err = n.listPods()
	case OpServices:
		reply.Services, err = n.listServices()
	case OpPause:
		reply.Status, err = n.pause()
	case OpRotateKey:
		reply.Key, err = n.rotateKey()
	case OpFlows:
		reply, err = n.listFlows(flowQuery{raw: request.Raw, diff: request.Diff, watch: request.Watch})
	case OpTrace:
		reply.Leg, err = n.trace(request.Packet)
	case OpDoctor:
		reply.Checks, err = n.runChecks()
	case OpBundle:
		reply.Files = n.bundle()
	case OpConnections:
		reply.Connections, err = n.agent.Connections(ctx, request.Traffic.Filter)
	default:
		err = fmt.Errorf("this node's plaitctl is too old to know %q", request.Operation)
	}
	if err != nil {
		reply.Error = err.Error()
	}
	return reply
}

// listPods asks the agent for the node's pods. If that fails, it reads their links, and says why.
func (n *node) listPods() (Reply, error) {
	list, agentErr := withTimeout(n.ctx, n.agent.Pods)
	if agentErr == nil {
		return Reply{Pods: list}, nil
	}
	list, err := n.podsFromLinks()
	return Reply{Pods: list, PodsError: agentErr.Error()}, err
}

// pause suspends repair, and returns the agent's status afterwards.
func (n *node) pause() (api.Status, error) {
	ctx, cancel := context.WithTimeout(n.ctx, answerTimeout)
	defer cancel()
	if err := n.agent.Pause(ctx, n.request.Pause); err != nil {
		return api.Status{}, err
	}
	status, err := n.status()
	if err != nil {
		return api.Status{}, fmt.Errorf("the agent accepted the request, but its status cannot be read: %w", err)
	}
	return status, nil
}

func (n *node) rotateKey() (NodeKey, error) {
	key, err := withTimeout(n.ctx, n.agent.RotateKey)
	if err != nil {
		return NodeKey{}, err
	}
	return NodeKey{Node: n.name(), Key: key}, nil
}
