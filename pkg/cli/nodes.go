package cli

import (
	"cmp"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

func (o *options) nodesCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "nodes",
		Short: "List the nodes of the overlay",
		Example: examples(
			"plaitctl nodes",
			"plaitctl nodes -o wide    # all of a large cluster",
		),
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			node, err := o.anyNode(cmd.Context())
			if err != nil {
				return err
			}
			reply, err := o.ask(cmd.Context(), node, inspect.Request{Operation: inspect.OpNodes})
			if err != nil {
				return err
			}
			nodes := append([]api.Node{}, reply.Nodes...) // JSON shows an empty list, not null
			return o.emit(nodes, func() { o.printNodes(nodes) })
		},
	}
}

func (o *options) printNodes(nodes []api.Node) {
	var rows [][]string
	for _, node := range nodes {
		rows = append(rows, nodeRow(node))
	}
	o.printList([]string{"NAME", "ADDRESS", "SUBNETS", "TUNNEL", "MTU", "STATE"}, rows)
}

func nodeRow(node api.Node) []string {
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
	state := stateOK
	if node.Problem != "" {
		state = "left out: " + node.Problem
	}
	return []string{node.Name, address, subnets, tunnel, mtu, state}
}
