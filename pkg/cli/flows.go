package cli

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// flowsOptions holds the flags of the flows command.
type flowsOptions struct {
	*options

	// These select flows.
	table   string
	pod     string
	peer    string
	policy  string
	service string
	hit     bool

	// These say how the flows are shown.
	watch bool
	diff  bool
	raw   bool
	graph bool

	// owners has what the flags name, and pods what --pod stands for, if that had to be looked up.
	owners []owner
	pods   []endpoint
	// nameNodes is set if the output must say which nodes it is from, even if that is only one.
	nameNodes bool
}

func (o *options) flowsCommand() *cobra.Command {
	f := &flowsOptions{options: o}
	cmd := &cobra.Command{
		Use:   "flows",
		Short: "Show what a node's switch holds, by table and owner",
		Long: `Show what a node's switch holds, by table and owner.

Without --node, --pod asks the nodes of its pods. From a workstation, --policy asks
the nodes of the pods that it selects, and --service asks any one node.`,
		Example: examples(
			"plaitctl flows --hit",
			"plaitctl flows --pod shop/web",
			"plaitctl flows --pod deploy/web -n shop",
			"plaitctl flows --policy shop/db-clients",
			"plaitctl flows --policy cnp/isolate-tenants",
			"plaitctl flows --service shop/db",
			"plaitctl flows --node worker-1 --peer worker-2 --table Route",
			"plaitctl flows --diff",
			"plaitctl flows --raw >flows.txt",
		),
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context()) },
	}
	flags := cmd.Flags()
	flags.StringVar(&f.table, "table", "", "only this table, by `name` or number")
	flags.StringVar(&f.pod, "pod", "", "only the flows of this `pod`, or of the pods of a workload or a Service")
	flags.StringVar(&f.peer, "peer", "", "only the flows that lead to or from this `node`")
	flags.StringVar(&f.policy, "policy", "", "only the flows of this `NetworkPolicy`, or with cnp/NAME of a ClusterNetworkPolicy")
	flags.StringVar(&f.service, "service", "", "only the flows of this `Service`")
	flags.BoolVar(&f.hit, "hit", false, "only flows that have matched a packet")
	flags.BoolVarP(&f.watch, "watch", "w", false, "go on to print changes")
	flags.BoolVar(&f.diff, "diff", false, "show how the switch differs from what the agent wants; exit status 1 if it does")
	flags.BoolVar(&f.raw, "raw", false, "print text that ovs-ofctl add-flows accepts")
	flags.BoolVar(&f.graph, "graph", false, "draw the pipeline with its counters")
	cmd.MarkFlagsMutuallyExclusive("watch", "diff", "graph")
	cmd.MarkFlagsMutuallyExclusive("raw", "graph")

	tableNames := slices.Sorted(maps.Values(flows.Tables()))
	_ = cmd.RegisterFlagCompletionFunc("table", completeFrom(tableNames))
	_ = cmd.RegisterFlagCompletionFunc("pod", o.completePods)
	_ = cmd.RegisterFlagCompletionFunc("peer", o.completeNames(nodeResource))
	_ = cmd.RegisterFlagCompletionFunc("policy", o.completePolicy)
	_ = cmd.RegisterFlagCompletionFunc("service", o.completeNames(serviceResource))
	return cmd
}

func (f *flowsOptions) run(ctx context.Context) error {
	if err := f.findOwners(ctx); err != nil {
		return err
	}
	nodes, err := f.chooseNodes(ctx)
	switch {
	case err != nil:
		return err
	case f.watch && len(nodes) > 1:
		return fmt.Errorf("--watch follows one switch, so %w", whichNode(nodes))
	case !f.watch && (f.nameNodes || len(nodes) > 1):
		return f.showOnNodes(ctx, nodes)
	}
	return f.showOnNode(ctx, nodes[0])
}

func (f *flowsOptions) showOnNode(ctx context.Context, node string) error {
	reply, err := f.fetchChecked(ctx, node)
	if err != nil {
		return err
	}
	shown := f.filter(reply.Flows)
	err = f.emit(shown, func() {
		if f.nameNodes {
			f.printNodeName(node)
		}
		f.printFlows(shown, reply.Tables)
		f.printLegendIfUseful(shown)
	})
	if err != nil {
		return err
	}
	if f.diff && len(shown) > 0 {
		return errFindings
	}
	if f.watch {
		return f.watchChanges(ctx, node, f.request(), reply)
	}
	return nil
}

func (f *flowsOptions) request() inspect.Request {
	return inspect.Request{Operation: inspect.OpFlows, Raw: f.raw, Diff: f.diff, Watch: f.watch}
}

// fetchChecked is the first fetch from a node. It finds the table and the owners in the reply, or refuses them.
func (f *flowsOptions) fetchChecked(ctx context.Context, node string) (inspect.Reply, error) {
	reply, err := f.fetch(ctx, node, f.request())
	if err != nil {
		return reply, err
	}
	if err := f.resolveTable(reply.Tables); err != nil {
		return reply, err
	}
	for i := range f.owners {
		f.owners[i].chooseReading(reply.Flows)
	}
	// In a watch the owner may yet appear, and in a diff it has no flows if all is well.
	if f.watch || f.diff {
		return reply, nil
	}
	return reply, f.checkOwners(reply.Flows)
}

// fetch asks a node for its flows. It fails if the reply lacks the names that the flags select by.
func (f *flowsOptions) fetch(ctx context.Context, node string, request inspect.Request) (inspect.Reply, error) {
	reply, err := f.ask(ctx, node, request)
	if err != nil {
		return reply, err
	}
	for _, wanted := range f.owners {
		reason, failed := reply.OwnerErrors[wanted.flowKind()]
		if failed && !wanted.isAddress() {
			return reply, fmt.Errorf("cannot tell which flows belong to the %s %q: %s", wanted.kind, wanted.names[0], reason)
		}
	}
	return reply, nil
}
