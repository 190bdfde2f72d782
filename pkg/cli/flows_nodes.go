package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// chooseNodes returns the nodes to ask, at least one. Without --node, --pod implies the nodes
// of its pods. From a workstation --policy does too, and for --service any node will do.
func (f *flowsOptions) chooseNodes(ctx context.Context) ([]string, error) {
	switch {
	case f.pod != "" && f.node == "":
		return nodesOf(f.pods), nil
	case f.nodeMeansPeer(ctx):
		f.owners = append(f.owners, owner{kind: inspect.KindPeer, names: []string{f.node}})
		return []string{thisNode}, nil
	case !f.wholeCluster():
		return []string{f.node}, nil
	}

	names, err := f.nodeNames(ctx)
	switch {
	case err != nil:
		return nil, err
	case len(names) == 1:
		return names, nil
	case f.policy != "":
		f.nameNodes = true
		return f.nodesOfPolicy(ctx)
	case f.service != "":
		f.nameNodes = true
		node, err := f.anyNode(ctx)
		return []string{node}, err
	}
	return nil, whichNode(names)
}

// nodeMeansPeer reports whether --node names another node, which cannot be reached from here.
// The user can then only mean this node's flows for that peer.
func (f *flowsOptions) nodeMeansPeer(ctx context.Context) bool {
	if f.node == "" || f.peer != "" {
		return false
	}
	return !f.reachesOtherNodes() && !f.isLocalName(ctx, f.node)
}

// nodeFlows is what one of several nodes has of the selected flows.
type nodeFlows struct {
	node   string
	flows  []inspect.Flow
	tables []string
	err    error
}

// placedFlow is a flow in the JSON for several nodes.
type placedFlow struct {
	Node string `json:"node"`
	inspect.Flow
}

// showOnNodes shows the flows of several nodes. It shows what it could get before it reports the nodes that failed.
func (f *flowsOptions) showOnNodes(ctx context.Context, nodes []string) error {
	results := onNodes(nodes, func(node string) nodeFlows { return f.selectOn(ctx, node) })
	all := []placedFlow{} // JSON shows an empty list, not null
	var failures []error
	for _, result := range results {
		for _, flow := range result.flows {
			all = append(all, placedFlow{Node: result.node, Flow: flow})
		}
		if result.err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", result.node, result.err))
		}
	}
	emitErr := f.emit(all, func() { f.printNodes(results) })
	if err := errors.Join(emitErr, incomplete(failures, len(nodes))); err != nil {
		return err
	}
	if f.diff && len(all) > 0 {
		return errFindings
	}
	return nil
}

// selectOn keeps only the selected flows of a node, so that memory does not grow with all that the switches hold.
func (f *flowsOptions) selectOn(ctx context.Context, node string) nodeFlows {
	// Selecting changes the table and the owners, so each node has a copy.
	own := *f
	own.owners = slices.Clone(f.owners)
	reply, err := own.fetchChecked(ctx, node)
	if err != nil {
		return nodeFlows{node: node, err: err}
	}
	return nodeFlows{node: node, flows: own.filter(reply.Flows), tables: reply.Tables}
}

func (f *flowsOptions) printNodes(results []nodeFlows) {
	var all []inspect.Flow
	for _, result := range results {
		if result.err != nil {
			continue
		}
		f.printNodeName(result.node)
		f.printFlows(result.flows, result.tables)
		all = append(all, result.flows...)
	}
	f.printLegendIfUseful(all)
}

// printNodeName prints a heading that ovs-ofctl takes for a comment.
func (f *flowsOptions) printNodeName(node string) {
	f.out.line(bold, "# node %s", node)
}
