package cli

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// thisNode takes the place of a node's name for the machine that plaitctl runs on.
const thisNode = ""

// maxTriedNodes is how many nodes anyNode tries through --via, to find one whose agent answers.
const maxTriedNodes = 5

// isLocal reports whether commands are about this machine, unless --node names another.
func (o *options) isLocal() bool {
	if o.context != "" {
		return false
	}
	if o.runDir != "" || o.ovsRunDir != "" {
		return true
	}
	// With no way to any other node, this machine is all that is left to try.
	return inspect.OnNode() || !o.reachesOtherNodes()
}

// wholeCluster reports whether nothing singles out one node: neither --node, nor running on one.
func (o *options) wholeCluster() bool {
	return o.node == "" && !o.isLocal()
}

// reachesOtherNodes reports whether the user has given a way to ask other nodes.
// A broken kubeconfig counts as one, so that its error is shown on the first attempt.
func (o *options) reachesOtherNodes() bool {
	_, err := o.cluster()
	return !errors.Is(err, errNoCluster) || o.via != ""
}

// target returns the node that a command is about.
func (o *options) target(ctx context.Context) (string, error) {
	if !o.wholeCluster() {
		return o.node, nil
	}
	names, err := o.nodeNames(ctx)
	if err != nil {
		return "", err
	}
	if len(names) == 1 {
		return names[0], nil
	}
	return "", whichNode(names)
}

// whichNode is the error of a command that needs one node, and has several.
func whichNode(names []string) error {
	return fmt.Errorf("say which node with --node, such as %s", strings.Join(firstN(names, maxSuggestions), ", "))
}

// targets returns the nodes that a command is about: that of --node, or this one, or from a workstation all.
func (o *options) targets(ctx context.Context) ([]string, error) {
	if !o.wholeCluster() {
		return []string{o.node}, nil
	}
	return o.nodeNames(ctx)
}

// anyNode returns a node to ask a question that every agent answers alike.
func (o *options) anyNode(ctx context.Context) (string, error) {
	if !o.wholeCluster() {
		return o.node, nil
	}
	if c, err := o.cluster(); err == nil && o.via == "" {
		return c.healthiestNode(ctx)
	}
	names, err := o.nodeNames(ctx)
	if err != nil || len(names) == 0 {
		return thisNode, err
	}
	for _, name := range firstN(names, maxTriedNodes) {
		if o.askAgent(ctx, name).Status != nil {
			return name, nil
		}
	}
	return names[0], nil
}

// nodeNames lists the cluster's nodes, from the best source at hand.
func (o *options) nodeNames(ctx context.Context) ([]string, error) {
	c, clusterErr := o.cluster()
	switch {
	case clusterErr == nil && o.via == "":
		// pods/exec only reaches the nodes that have a pod of Plait's.
		byNode, err := c.podsByNode(ctx)
		return slices.Sorted(maps.Keys(byNode)), err
	case !o.wholeCluster():
		reply, err := o.ask(ctx, o.node, inspect.Request{Operation: inspect.OpNodes})
		return namesOf(reply.Nodes), err
	case errors.Is(clusterErr, errNoCluster):
		return nil, errors.New("with --via, name a node to start from with --node")
	case clusterErr != nil:
		return nil, clusterErr
	}
	return c.linuxNodes(ctx)
}

// linuxNodes lists the Nodes that Plait should run on. As for the agents, one without the label counts as Linux.
func (c *cluster) linuxNodes(ctx context.Context) ([]string, error) {
	nodes, err := c.listMetadata(ctx, nodeResource.path(""), nil)
	var names []string
	for _, node := range nodes {
		if system, labelled := node.Labels[corev1.LabelOSStable]; !labelled || system == string(corev1.Linux) {
			names = append(names, node.Name)
		}
	}
	return names, err
}

// nodesWithoutPlait lists the Linux Nodes that nodeNames leaves out, because pods/exec has no pod of Plait's to reach there.
func (o *options) nodesWithoutPlait(ctx context.Context) ([]string, error) {
	if o.via != "" {
		return nil, nil
	}
	c, err := o.cluster()
	if errors.Is(err, errNoCluster) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	byNode, err := c.podsByNode(ctx)
	if err != nil {
		return nil, err
	}
	names, err := c.linuxNodes(ctx)
	if err != nil {
		return nil, fmt.Errorf("list the Nodes: %w", err)
	}
	return filter(names, func(name string) bool { return byNode[name] == nil }), nil
}

func namesOf(nodes []api.Node) []string {
	var names []string
	for _, node := range nodes {
		names = append(names, node.Name)
	}
	return names
}

// localName asks this node's agent for the node's name.
func (o *options) localName(ctx context.Context) (string, error) {
	reply := inspect.Run(ctx, inspect.Request{Operation: inspect.OpStatus, RunDir: o.runDir})
	if reply.Error != "" {
		return "", fmt.Errorf("find this node's name: %s", reply.Error)
	}
	return reply.Status.Node, nil
}

// isLocalName reports whether a name is known to be this node's. Without the agent, none is.
func (o *options) isLocalName(ctx context.Context, node string) bool {
	name, err := o.localName(ctx)
	return err == nil && name == node
}

// nameOf returns the real name of a node that may be thisNode.
func (o *options) nameOf(ctx context.Context, node string) (string, error) {
	if node == thisNode {
		return o.localName(ctx)
	}
	return node, nil
}
