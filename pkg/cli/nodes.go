package cli

import (
	"cmp"
	"context"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// listedNode is a node in the output of the nodes command.
type listedNode struct {
	api.Node
	agentHealth
}

func (o *options) nodesCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "nodes",
		Short: "List the nodes of the overlay, and how their agents are doing",
		Example: examples(
			"plaitctl nodes",
			"plaitctl nodes -o wide    # all of a large cluster",
		),
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.showNodes(cmd.Context()) },
	}
}

func (o *options) showNodes(ctx context.Context) error {
	asked, err := o.anyNode(ctx)
	if err != nil {
		return err
	}
	reply, err := o.ask(ctx, asked, inspect.Request{Operation: inspect.OpNodes})
	if err != nil {
		return err
	}
	healths, healthErr := o.agentHealths(ctx, namesOf(reply.Nodes))
	nodes := []listedNode{} // JSON shows an empty list, not null
	for _, node := range reply.Nodes {
		health := cmp.Or(healths[node.Name], agentHealth{Agent: agentUnknown})
		nodes = append(nodes, listedNode{Node: node, agentHealth: health})
	}
	return o.emit(nodes, func() {
		o.printNodes(nodes)
		if healthErr != nil {
			o.out.line(yellow, "Not all agents were checked: %v", healthErr)
		}
	})
}

func (o *options) printNodes(nodes []listedNode) {
	var rows [][]string
	for _, node := range nodes {
		rows = append(rows, nodeRow(node))
	}
	o.printList([]string{"NAME", "ADDRESS", "SUBNETS", "TUNNEL", "MTU", "AGENT", "STATE"}, rows)
}

func nodeRow(node listedNode) []string {
	address := "-"
	if node.Address.IsValid() {
		address = node.Address.String()
	}
	subnets := cmp.Or(commaSeparated(node.Subnets), "-")
	tunnel := cmp.Or(node.Tunnel, "-")
	mtu := "-"
	if node.MTU != 0 {
		mtu = strconv.Itoa(node.MTU)
	}
	state := cmp.Or(node.AgentProblem, stateOK)
	if node.Problem != "" {
		state = "left out: " + node.Problem
	}
	return []string{node.Name, address, subnets, tunnel, mtu, string(node.Agent), state}
}
