package cli

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// listedNode is a node in the output of the nodes command.
type listedNode struct {
	api.Node
	agentHealth
	// PathsFrom names the node whose paths Paths are.
	PathsFrom string `json:"pathsFrom,omitempty"`

	// status is nil unless its agent has been asked for one, and has answered.
	status *api.Status
}

func (o *options) nodesCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "nodes",
		Short: "List the nodes of the overlay, the path to each, and how their agents are doing",
		Long: `List the nodes of the overlay, the path to each, and how their agents are doing.

The paths are those from this node, or from that of --node, or from a workstation from
any one node. While nodes differ or wait, a line below says how far the change has come.`,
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
	nodes, healthErr := o.withAgents(ctx, reply.Nodes)
	from, _ := o.nameOf(ctx, asked) // the list is of use without it
	for i, node := range nodes {
		if len(node.Paths) > 0 {
			nodes[i].PathsFrom = cmp.Or(from, "this node")
		}
	}
	if o.wholeCluster() && !o.format.structured() && !summarisePaths(nodes).isUniform() {
		o.addStatuses(ctx, nodes)
	}
	return o.emit(nodes, func() {
		o.printNodes(nodes)
		o.printPathSummary(nodes)
		if healthErr != nil {
			o.out.line(yellow, "Not all agents were checked: %v", healthErr)
		}
	})
}

// withAgents adds to each node what is known of its agent. If it leaves any unknown, the error says why.
func (o *options) withAgents(ctx context.Context, members []api.Node) ([]listedNode, error) {
	reports, err := o.agentReports(ctx, namesOf(members))
	nodes := []listedNode{} // JSON shows an empty list, not null
	for _, member := range members {
		report := reports[member.Name]
		health := cmp.Or(report.agentHealth, agentHealth{Agent: agentUnknown})
		nodes = append(nodes, listedNode{Node: member, agentHealth: health, status: report.Status})
	}
	return nodes, err
}

func (o *options) printNodes(nodes []listedNode) {
	var rows [][]string
	for _, node := range nodes {
		rows = append(rows, nodeRow(node))
	}
	o.printList([]string{"NAME", "ADDRESS", "SUBNETS", "TUNNEL", "MTU", "PATH", "AGENT", "STATE"}, rows)
}

func nodeRow(node listedNode) []string {
	address := "-"
	if node.Address.IsValid() {
		address = node.Address.String()
	}
	subnets := cmp.Or(commaSeparated(node.Subnets), "-")
	tunnel := cmp.Or(pathName(node.Tunnel), "-")
	mtu := "-"
	if node.MTU != 0 {
		mtu = strconv.Itoa(node.MTU)
	}
	remarks := pathRemarks(node.Node)
	if node.AgentProblem != "" {
		remarks = slices.Insert(remarks, 0, node.AgentProblem)
	}
	state := cmp.Or(strings.Join(remarks, "; "), stateOK)
	if node.Problem != "" {
		state = "left out: " + node.Problem
	}
	return []string{node.Name, address, subnets, tunnel, mtu, pathColumn(node.Node), string(node.Agent), state}
}
