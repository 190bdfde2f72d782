package cli

import (
	"context"
	"errors"
	"fmt"
	"time"
)

const (
	// maxAskedAgents bounds the nodes that the nodes command asks itself, since each takes a run of --via.
	maxAskedAgents = 250
	// podsTimeout keeps a dead API server from holding up the list on a node.
	podsTimeout = 20 * time.Second
)

// agentHealths returns the health of some nodes' agents, by node. If it leaves any out, the error says why.
// Plait's Pods tell of all nodes in one request. Where there are none, it asks the nodes through --via.
func (o *options) agentHealths(ctx context.Context, nodes []string) (map[string]agentHealth, error) {
	healths, err := o.healthsFromPods(ctx, nodes)
	switch {
	case err == nil:
		return healths, nil
	case o.via != "":
		return o.healthsFromNodes(ctx, nodes)
	case errors.Is(err, errNoCluster):
		err = errors.New("that needs a kubeconfig, or --via")
	}

	// The node that has given the list can be asked in any case.
	healths = map[string]agentHealth{}
	if report := o.askAgent(ctx, o.node); report.Status != nil {
		healths[report.Status.Node] = report.agentHealth
	}
	if len(healths) == len(nodes) {
		return healths, nil
	}
	return healths, err
}

func (o *options) healthsFromPods(ctx context.Context, nodes []string) (map[string]agentHealth, error) {
	c, err := o.cluster()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, podsTimeout)
	defer cancel()
	byNode, err := c.podsByNode(ctx)
	if err != nil {
		return nil, err
	}
	healths := map[string]agentHealth{}
	for _, node := range nodes {
		healths[node] = byNode[node].agentHealth()
	}
	return healths, nil
}

func (o *options) healthsFromNodes(ctx context.Context, nodes []string) (map[string]agentHealth, error) {
	healths := map[string]agentHealth{}
	for _, report := range o.askAgents(ctx, firstN(nodes, maxAskedAgents)) {
		healths[report.Node] = report.agentHealth
	}
	if len(nodes) > maxAskedAgents {
		return healths, fmt.Errorf("only the first %d nodes are asked through --via", maxAskedAgents)
	}
	return healths, nil
}
