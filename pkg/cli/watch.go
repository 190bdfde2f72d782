package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/api"
)

// watchOptions holds the flags and the state of the watch command.
type watchOptions struct {
	*options
	request  api.WatchRequest
	pod      string
	allNodes bool

	// workload is nil unless --pod names something whose pods come and go.
	workload *workloadPods
}

func (o *options) watchCommand() *cobra.Command {
	w := &watchOptions{options: o}
	cmd := &cobra.Command{
		Use:   "watch",
		Short: "Show new connections and drops by name, as they happen",
		Long: `Show new connections and drops by name, as they happen.

On a node it watches that node; elsewhere all, unless --node picks one. With --since
it shows the drops that the agents remember, and then ends unless --follow is given.
A line ends with the policies' rules that have matched, each with its tier.
A line that begins with # says what was left out.`,
		Example: examples(
			"plaitctl watch --since 10m    # what was dropped, and why",
			"plaitctl watch --dropped -n shop",
			"plaitctl watch --pod deploy/web -n shop --port 5432",
			"plaitctl watch --node worker-1 -o json",
		),
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if cmd.Flags().Changed("since") && w.request.Since <= 0 {
				return fmt.Errorf("--since must be a time such as 10m, which %s is not", w.request.Since)
			}
			w.request.Follow = w.request.Follow || w.request.Since == 0
			return w.run(cmd.Context())
		},
	}
	flags := cmd.Flags()
	flags.BoolVar(&w.request.Dropped, "dropped", false, "only what is dropped, or would be but for audit mode")
	flags.DurationVar(&w.request.Since, "since", 0, "show the drops of that much `time` back, such as 10m")
	flags.BoolVarP(&w.request.Follow, "follow", "f", false, "with --since, go on to show what happens")
	flags.StringVar(&w.pod, "pod", "", "only what goes to or from this `pod`, or the pods of deploy/NAME, svc/NAME and the like")
	flags.Uint16Var(&w.request.Port, "port", 0, "only what goes to or from this `port`, or to it on a Service")
	flags.BoolVar(&w.allNodes, "all-nodes", false, "watch every node, even when run on one")
	_ = cmd.RegisterFlagCompletionFunc("pod", o.completePods)
	return cmd
}

func (w *watchOptions) run(ctx context.Context) error {
	if err := w.chooseFilter(ctx); err != nil {
		return err
	}
	listNodes := w.targets
	if w.allNodes {
		listNodes = w.nodeNames
	}
	nodes, err := listNodes(ctx)
	if err != nil {
		return err
	}
	watchCtx, stop := context.WithCancel(ctx)
	seen, err := w.watchNodes(watchCtx, nodes, w.request)
	if err != nil {
		stop()
		return err
	}
	if w.request.Follow {
		err = w.showLive(ctx, seen, len(nodes))
	} else {
		err = w.showPast(ctx, seen, len(nodes))
	}
	stop()
	for range seen { // the watches end only once they are rid of their lines
	}
	return err
}

// showPast prints the nodes' lines in the order of time, once it has them all.
func (w *watchOptions) showPast(ctx context.Context, seen <-chan nodeSighting, nodes int) error {
	var events []api.Event
	var gaps []api.Gap
	var failures []error
	for line := range seen {
		switch {
		case line.err != nil:
			failures = append(failures, line.err)
		case line.Gap != nil:
			gaps = append(gaps, *line.Gap)
		case line.Event != nil && w.selects(ctx, *line.Event):
			events = append(events, *line.Event)
		}
	}
	slices.SortStableFunc(events, func(a, b api.Event) int { return a.Time.Compare(b.Time) })
	slices.SortStableFunc(gaps, func(a, b api.Gap) int { return a.Time.Compare(b.Time) })
	if w.format == "" {
		gaps = joinGaps(gaps)
	}
	for _, gap := range gaps {
		w.printGap(gap)
	}
	for _, event := range events {
		w.printEvent(event)
	}
	if len(events) == 0 && len(failures) < nodes && ctx.Err() == nil {
		fmt.Fprintf(os.Stderr, "No such drop is known from the last %s.\n", w.request.Since)
	}
	return errors.Join(append(failures, ctx.Err())...)
}

// showLive prints lines until the watches end. It gives up only if no node can be watched from the start.
func (w *watchOptions) showLive(ctx context.Context, seen <-chan nodeSighting, nodes int) error {
	progress := watchProgress{nodes: nodes, live: map[string]bool{}}
	merger := newEventMerger(nodes)
	ticker := time.NewTicker(mergeTime / 2)
	defer ticker.Stop()
	for open := true; open; {
		var line nodeSighting
		select {
		case line, open = <-seen:
		case <-ticker.C:
		}
		switch {
		case line.err != nil || !line.Live.IsZero():
			if err := progress.note(line); err != nil {
				return err
			}
			if line.err != nil {
				w.printGap(api.Gap{Time: time.Now(), Node: line.node, Cause: "not watched for now: " + line.err.Error()})
			}
		case line.Gap != nil:
			w.printGap(*line.Gap)
		case line.Event != nil && w.selects(ctx, *line.Event):
			merger.add(*line.Event)
		}
		for _, event := range merger.take(!open) {
			w.printEvent(event)
		}
		if err := w.out.Flush(); err != nil {
			return err
		}
	}
	return nil
}

// watchProgress says on stderr when the watch has begun, and when a node is watched again.
type watchProgress struct {
	nodes int
	// live has the nodes that have answered, and whether they are watched now.
	live map[string]bool
}

// note takes a line that begins or interrupts a node's watch. It returns the error if every node has begun with one.
func (p *watchProgress) note(line nodeSighting) error {
	wasLive, answered := p.live[line.node]
	p.live[line.node] = line.err == nil
	watched := 0
	for _, live := range p.live {
		if live {
			watched++
		}
	}
	begins := !answered && len(p.live) == p.nodes
	resumes := answered && !wasLive && line.err == nil
	switch {
	case begins && watched == 0:
		return line.err
	case begins || resumes:
		fmt.Fprintf(os.Stderr, "Watching %d of %d nodes. Ctrl-C ends it.\n", watched, p.nodes)
	}
	return nil
}
