package cli

import (
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

const (
	// defaultProbes and maxProbes count the peers that one node pings.
	defaultProbes = 16
	maxProbes     = 1000
)

// doctorReport is the result of the doctor command.
type doctorReport struct {
	Healthy bool            `json:"healthy"`
	Checks  []inspect.Check `json:"checks"`
}

func (o *options) doctorCommand() *cobra.Command {
	request := inspect.Request{Operation: inspect.OpDoctor}
	var allNodes bool
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check a node or the cluster, and name each fault's cause and remedy",
		Long: `Check a node or the cluster, and name each fault's cause and remedy.

On a node it checks that node; elsewhere all, unless --node picks one. It changes
nothing, and sends only pings. The exit status is 1 if any check fails. A note, such
as one on a Service without endpoints, is no failure.`,
		Example: examples(
			"plaitctl doctor",
			"plaitctl doctor --node worker-1 --peer worker-2",
		),
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if request.Probes < 0 || request.Probes > maxProbes {
				return fmt.Errorf("--probes must be from 0 to %d, which %d is not", maxProbes, request.Probes)
			}
			for i, peer := range request.Peers {
				name, err := parseNodeName(peer)
				if err != nil {
					return fmt.Errorf("--peer: %w", err)
				}
				request.Peers[i] = name
			}
			return o.runDoctor(cmd.Context(), request, allNodes || o.wholeCluster())
		},
	}
	flags := cmd.Flags()
	flags.IntVar(&request.Probes, "probes", defaultProbes, "most peers that each node probes")
	flags.StringSliceVar(&request.Peers, "peer", nil, "probe only these `nodes`")
	flags.BoolVarP(&allNodes, "all-nodes", "A", false, "check every node, even when run on one")
	// This hides the flag that all commands share, and so leaves -A to --all-nodes.
	flags.Bool("all-namespaces", false, "")
	_ = flags.MarkHidden("all-namespaces")
	_ = cmd.RegisterFlagCompletionFunc("peer", o.completeNames(nodeResource))
	return cmd
}

func (o *options) runDoctor(ctx context.Context, request inspect.Request, allNodes bool) error {
	check := o.checkTarget
	if allNodes {
		check = o.checkAllNodes
	}
	checks, err := check(ctx, request)
	if err != nil {
		return err
	}
	checks = append(checks, o.checkRuntimes(ctx, checks)...)

	report := doctorReport{Healthy: !slices.ContainsFunc(checks, failed), Checks: checks}
	if err := o.emit(report, func() { o.printChecks(checks, allNodes) }); err != nil {
		return err
	}
	if !report.Healthy {
		return errFindings
	}
	return nil
}

func failed(c inspect.Check) bool { return c.Result == inspect.Fail }

// checkTarget checks the one node that the command is about.
func (o *options) checkTarget(ctx context.Context, request inspect.Request) ([]inspect.Check, error) {
	defer clearProgress()
	progress("checking, and probing peers")
	reply, err := o.askTarget(ctx, request)
	return reply.Checks, err
}

// checkAllNodes checks the nodes in parallel, and returns their checks node by node.
func (o *options) checkAllNodes(ctx context.Context, request inspect.Request) ([]inspect.Check, error) {
	nodes, err := o.nodeNames(ctx)
	if err != nil {
		return nil, err
	}
	checks := onNodes(nodes, func(node string) []inspect.Check { return o.checkNode(ctx, node, request) })
	return append(slices.Concat(checks...), o.checkInstalled(ctx, nodes)...), nil
}

// checkInstalled gives a failure for each Linux node that has no pod of Plait's, and so is not among those asked.
func (o *options) checkInstalled(ctx context.Context, asked []string) []inspect.Check {
	const name = "installed"
	bare, err := o.nodesWithoutPlait(ctx)
	if err != nil {
		return notChecked(name, asked, err)
	}
	var checks []inspect.Check
	for _, node := range bare {
		checks = append(checks, inspect.Check{
			Node:   node,
			Name:   name,
			Result: inspect.Fail,
			Detail: "the node has no pod of Plait's, so its pods get no network from Plait",
			Remedy: "if the node has just joined, wait; otherwise check the node selector, tolerations and Events in: " +
				"kubectl -n kube-system describe daemonset plait",
		})
	}
	return checks
}

// notChecked says for each of some nodes why a check could not be made.
func notChecked(name string, nodes []string, err error) []inspect.Check {
	var checks []inspect.Check
	for _, node := range nodes {
		checks = append(checks, inspect.Check{Node: node, Name: name, Result: inspect.Unknown, Detail: err.Error()})
	}
	return checks
}

// checkNode checks one node among many. A node that cannot be asked gives one failed check.
func (o *options) checkNode(ctx context.Context, node string, request inspect.Request) []inspect.Check {
	reply, err := o.ask(ctx, node, request)
	if err != nil {
		return []inspect.Check{{
			Node:   node,
			Name:   "reachable",
			Result: inspect.Fail,
			Detail: err.Error(),
			Remedy: "check that the node is up, and that you may run commands in Plait's pods",
		}}
	}
	// A node whose agent is down only knows its host name, which may differ from the Node's.
	for i := range reply.Checks {
		reply.Checks[i].Node = node
	}
	return reply.Checks
}
