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

// agentReports returns what is known of some nodes' agents, by node. If it leaves any out, the error says why.
// Plait's Pods tell of all nodes in one request. Where there are none, it asks the nodes through --via.
func (o *options) agentReports(ctx context.Context, nodes []string) (map[string]agentReport, error) {
	reports, err := o.reportsFromPods(ctx, nodes)
	switch {
	case err == nil:
		return reports, nil
	case o.via != "":
		return o.reportsFromNodes(ctx, nodes)
	case errors.Is(err, errNoCluster):
		err = errors.New("that needs a kubeconfig, or --via")
	}

	// The node that has given the list can be asked in any case.
	reports = map[string]agentReport{}
	if report := o.askAgent(ctx, o.node); report.Status != nil {
		reports[report.Status.Node] = report
	}
	if len(reports) == len(nodes) {
		return reports, nil
	}
	return reports, err
}

func (o *options) reportsFromPods(ctx context.Context, nodes []string) (map[string]agentReport, error) {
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
	reports := map[string]agentReport{}
	for _, node := range nodes {
		reports[node] = agentReport{Node: node, agentHealth: byNode[node].agentHealth()}
	}
	return reports, nil
}

func (o *options) reportsFromNodes(ctx context.Context, nodes []string) (map[string]agentReport, error) {
	reports := map[string]agentReport{}
	for _, report := range o.askAgents(ctx, firstN(nodes, maxAskedAgents)) {
		reports[report.Node] = report
	}
	if len(nodes) > maxAskedAgents {
		return reports, fmt.Errorf("only the first %d nodes are asked through --via", maxAskedAgents)
	}
	return reports, nil
}
