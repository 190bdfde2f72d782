package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// connectionsOptions holds the flags of the connections command.
type connectionsOptions struct {
	*options
	pod      string
	port     uint16
	allNodes bool
}

func (o *options) connectionsCommand() *cobra.Command {
	c := &connectionsOptions{options: o}
	cmd := &cobra.Command{
		Use:   "connections",
		Short: "List the open connections by name, and who holds the most",
		Long: `List the open connections by name, and who holds the most.

On a node it lists that node's, and elsewhere all, unless --node picks a node. One line
counts the connections from one address to one port. UDP and ICMP count as open until
conntrack forgets them, which takes up to three minutes.`,
		Example: examples(
			"plaitctl connections -n shop",
			"plaitctl connections --pod deploy/db -n shop --port 5432",
			"plaitctl connections --node worker-1 -o json",
		),
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return c.run(cmd.Context()) },
	}
	flags := cmd.Flags()
	flags.StringVar(&c.pod, "pod", "", "only those to or from this `pod`, or the pods of deploy/NAME, svc/NAME and the like")
	flags.Uint16Var(&c.port, "port", 0, "only those to this `port`, of a pod or of a Service")
	flags.BoolVar(&c.allNodes, "all-nodes", false, "ask every node, even when run on one")
	_ = cmd.RegisterFlagCompletionFunc("pod", completeWith(o.podNames))
	return cmd
}

// run shows what it could get before it reports the nodes that failed.
func (c *connectionsOptions) run(ctx context.Context) error {
	filter, err := c.filter(ctx)
	if err != nil {
		return err
	}
	nodes, err := c.nodes(ctx)
	if err != nil {
		return err
	}
	request := inspect.Request{Operation: inspect.OpConnections, Traffic: api.WatchRequest{Filter: filter}}
	replies := c.askNodes(ctx, nodes, request)
	if len(replies) == 1 && replies[0].err != nil {
		return replies[0].err
	}

	var answers []api.Connections
	var failures []error
	for _, reply := range replies {
		if reply.err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", reply.node, reply.err))
		} else {
			answers = append(answers, reply.Connections)
		}
	}
	report := mergeConnections(answers)
	emitErr := c.emit(report, func() { c.printConnections(report) })
	return errors.Join(emitErr, incomplete(failures, len(replies)))
}

func (c *connectionsOptions) filter(ctx context.Context) (api.Filter, error) {
	filter := api.Filter{Namespace: c.namespace, Port: c.port}
	if c.pod == "" {
		return filter, nil
	}
	pods, err := c.findSwitchPods(ctx, c.pod)
	filter.Pods = namesOnNodes(pods)
	return filter, err
}

func (c *connectionsOptions) nodes(ctx context.Context) ([]string, error) {
	if c.allNodes {
		return c.nodeNames(ctx)
	}
	return c.targets(ctx)
}
