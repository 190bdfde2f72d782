package cli

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

const defaultProbes = 16

// examination is the doctor's report.
type examination struct {
	Healthy bool            `json:"healthy"`
	Checks  []inspect.Check `json:"checks"`
}

func (o *options) doctorCommand() *cobra.Command {
	request, all := inspect.Request{Operation: inspect.OpDoctor}, false
	cmd := &cobra.Command{
		Use: "doctor", Short: "Check a node or the cluster, and name each fault's cause and remedy", Args: cobra.NoArgs,
		Long: "Check a node or the cluster, and name each fault's cause and remedy.\n\nOn a node it checks that node; elsewhere all, unless --node picks one. It changes\n" +
			"nothing, and sends only pings. The exit status is 1 if any check fails.",
		Example: "  plaitctl doctor\n  plaitctl doctor --node worker-1 --peer worker-2",
		RunE: func(cmd *cobra.Command, _ []string) error {
			if request.Probes < 0 || request.Probes > 1000 {
				return fmt.Errorf("--probes must be from 0 to 1000, which %d is not", request.Probes)
			}
			all = all || o.node == "" && (!o.onNode() || o.context != "")
			checks, err := o.examine(cmd.Context(), request, all)
			if err != nil {
				return err
			}
			checks = append(checks, o.checkRuntimes(cmd.Context(), checks)...)
			report := examination{!slices.ContainsFunc(checks, failed), checks}
			if err := emit(o, report, func() { o.printChecks(checks, all) }); err != nil || report.Healthy {
				return err
			}
			return errFindings
		},
	}
	cmd.Flags().IntVar(&request.Probes, "probes", defaultProbes, "most peers that each node probes")
	cmd.Flags().StringSliceVar(&request.Peers, "peer", nil, "probe only these `nodes`")
	cmd.Flags().BoolVarP(&all, "all-nodes", "A", false, "check every node, even when run on one")
	_ = cmd.RegisterFlagCompletionFunc("peer", completeWith(o.nodeNames))
	return cmd
}

func failed(c inspect.Check) bool { return c.Result == inspect.Fail }

func (o *options) examine(ctx context.Context, request inspect.Request, all bool) ([]inspect.Check, error) {
	defer progress("")
	if !all {
		progress("checking, and probing peers")
		reply, err := o.askTarget(ctx, request)
		return reply.Checks, err
	}
	nodes, err := o.nodeNames(ctx)
	if err != nil {
		return nil, err
	}
	var visits errgroup.Group
	var done atomic.Int32
	visits.SetLimit(32)
	checks := make([][]inspect.Check, len(nodes))
	for i, node := range nodes {
		visits.Go(func() error {
			reply, err := o.ask(ctx, node, request)
			if checks[i] = reply.Checks; err != nil {
				checks[i] = []inspect.Check{{Name: "reachable", Result: inspect.Fail, Detail: err.Error(), Remedy: "check that the node is up, and that you may run commands in Plait's pods"}}
			}
			for j := range checks[i] {
				checks[i][j].Node = node
			}
			progress("checked %d of %d nodes", done.Add(1), len(nodes))
			return nil
		})
	}
	err = visits.Wait()
	return slices.Concat(checks...), err
}

func (o *options) printChecks(checks []inspect.Check, all bool) {
	nodes, failures, seen := map[string]bool{}, 0, map[string]bool{}
	var pairs [][]string
	hiddenUnknown := 0
	for _, c := range checks {
		nodes[c.Node] = true
		label := c.Name
		if all {
			label = c.Node + ": " + c.Name
		}
		switch {
		case all && failed(c) && c.Peer != "":
			failures, pairs = failures+1, append(pairs, []string{c.Node + " > " + c.Peer, c.Detail})
			if !seen[c.Remedy] {
				seen[c.Remedy], pairs = true, append(pairs, []string{"", "remedy: " + c.Remedy})
			}
		case failed(c):
			if all && c.Name == "subnets" && seen[c.Detail] { // every node sees the same conflict
				continue
			}
			failures, seen[c.Detail] = failures+1, true
			o.out.line(red, "FAIL  %-14s %s", label, c.Detail)
			o.out.line(none, "      %-14s remedy: %s", "", c.Remedy)
		case all && o.format != "wide":
			if c.Result == inspect.Unknown {
				hiddenUnknown++
			}
		case c.Result == inspect.Pass:
			o.out.line(none, "ok    %-14s %s", label, c.Detail)
		default:
			o.out.line(yellow, "?     %-14s not checked: %s", label, c.Detail)
		}
	}
	if len(pairs) > 0 {
		o.out.line(red, "Pairs of nodes that fail:")
		o.out.table("  ", pairs, nil)
	}
	if failures == 0 && hiddenUnknown > 0 {
		o.out.line(yellow, "Checks that could not be made: %d. -o wide says why.", hiddenUnknown)
	}
	scope := ""
	if all {
		scope = fmt.Sprintf(" on %d nodes", len(nodes))
	}
	if failures == 0 {
		o.out.line(green, "No fault found%s.", scope)
	} else {
		o.out.line(red, "Faults found%s: %d.", scope, failures)
	}
}
