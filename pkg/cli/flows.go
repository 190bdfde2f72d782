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
}

func (o *options) flowsCommand() *cobra.Command {
	f := &flowsOptions{options: o}
	cmd := &cobra.Command{
		Use:   "flows",
		Short: "Show what a node's switch holds, by table and owner",
		Example: examples(
			"plaitctl flows --hit",
			"plaitctl flows --pod shop/web",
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
	flags.StringVar(&f.pod, "pod", "", "only the flows of this `namespace/pod`, on its node")
	flags.StringVar(&f.peer, "peer", "", "only the flows that lead to or from this `node`")
	flags.StringVar(&f.policy, "policy", "", "only the flows of this `namespace/policy`")
	flags.StringVar(&f.service, "service", "", "only the flows of this `namespace/service`")
	flags.BoolVar(&f.hit, "hit", false, "only flows that have matched a packet")
	flags.BoolVarP(&f.watch, "watch", "w", false, "go on to print changes")
	flags.BoolVar(&f.diff, "diff", false, "show how the switch differs from what the agent wants; exit status 1 if it does")
	flags.BoolVar(&f.raw, "raw", false, "print text that ovs-ofctl add-flows accepts")
	flags.BoolVar(&f.graph, "graph", false, "draw the pipeline with its counters")
	cmd.MarkFlagsMutuallyExclusive("watch", "diff", "graph")
	cmd.MarkFlagsMutuallyExclusive("raw", "graph")

	tableNames := slices.Sorted(maps.Values(flows.Tables()))
	_ = cmd.RegisterFlagCompletionFunc("table", completeFrom(tableNames))
	_ = cmd.RegisterFlagCompletionFunc("pod", completeWith(o.podNames))
	_ = cmd.RegisterFlagCompletionFunc("peer", completeWith(o.nodeNames))
	_ = cmd.RegisterFlagCompletionFunc("service", completeWith(o.serviceNames))
	return cmd
}

func (f *flowsOptions) run(ctx context.Context) error {
	if err := f.qualifyNames(); err != nil {
		return err
	}
	node, err := f.chooseNode(ctx)
	if err != nil {
		return err
	}
	request := inspect.Request{Operation: inspect.OpFlows, Raw: f.raw, Diff: f.diff, Watch: f.watch}
	reply, err := f.fetch(ctx, node, request)
	if err != nil {
		return err
	}
	if err := f.resolveTable(reply.Tables); err != nil {
		return err
	}
	// In a watch the owner may yet appear, and in a diff it has no flows if all is well.
	if !f.watch && !f.diff {
		if err := f.checkOwners(reply.Flows); err != nil {
			return err
		}
	}

	shown := f.filter(reply.Flows)
	if err := f.emit(shown, func() { f.print(shown, reply.Tables) }); err != nil {
		return err
	}
	if f.diff && len(shown) > 0 {
		return errFindings
	}
	if f.watch {
		return f.watchChanges(ctx, node, request, reply)
	}
	return nil
}

// fetch asks a node for its flows. It fails if the reply lacks the names that the flags select by.
func (f *flowsOptions) fetch(ctx context.Context, node string, request inspect.Request) (inspect.Reply, error) {
	reply, err := f.ask(ctx, node, request)
	if err != nil {
		return reply, err
	}
	for _, wanted := range f.wantedOwners() {
		reason, failed := reply.OwnerErrors[wanted.kind]
		if failed && !wanted.isAddress() {
			return reply, fmt.Errorf("cannot tell which flows belong to the %s %q: %s", wanted.kind, wanted.name, reason)
		}
	}
	return reply, nil
}

// qualifyNames adds the namespace to --pod, --policy and --service.
func (f *flowsOptions) qualifyNames() error {
	for _, name := range []*string{&f.policy, &f.pod, &f.service} {
		if *name == "" {
			continue
		}
		qualified, err := f.qualify(*name)
		if err != nil {
			return err
		}
		*name = qualified
	}
	return nil
}

// chooseNode returns the node to ask. Without --node, --pod implies the pod's node.
func (f *flowsOptions) chooseNode(ctx context.Context) (string, error) {
	if f.pod != "" && f.node == "" {
		pod, err := f.findPod(ctx, f.pod)
		return pod.node, err
	}
	if f.nodeMeansPeer(ctx) {
		f.peer = f.node
		return thisNode, nil
	}
	return f.target(ctx)
}

// nodeMeansPeer reports whether --node names another node, which cannot be reached from here.
// The user can then only mean this node's flows for that peer.
func (f *flowsOptions) nodeMeansPeer(ctx context.Context) bool {
	if f.node == "" || f.peer != "" {
		return false
	}
	return !f.reachesOtherNodes() && !f.isLocalName(ctx, f.node)
}
