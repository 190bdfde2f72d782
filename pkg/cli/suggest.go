package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/internal/suggest"
)

// suggestFinishTime bounds what is read from Kubernetes after the watch, when Ctrl-C may have been used up.
const suggestFinishTime = time.Minute

// suggester holds the flags of the suggest command.
type suggester struct {
	*options
	duration time.Duration
	since    time.Duration
}

func (o *options) suggestCommand() *cobra.Command {
	s := &suggester{options: o}
	cmd := &cobra.Command{
		Use:   "suggest",
		Short: "Write NetworkPolicies that allow a namespace's present traffic",
		Long: `Write NetworkPolicies that allow a namespace's present traffic, and nothing else.

It watches all nodes for a time, and adds the connections that are open already. Use the
application meanwhile: a call that is not made gets no rule. Ctrl-C ends the watch early.
It changes nothing in the cluster. Read the comments at the top before you apply the output.`,
		Example: examples(
			"plaitctl suggest -n shop --for 10m > shop.yaml",
			"plaitctl suggest -n shop --since 24h    # also what audit mode has let through",
		),
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return s.run(cmd.Context()) },
	}
	cmd.Flags().DurationVar(&s.duration, "for", time.Minute, "how long to watch")
	cmd.Flags().DurationVar(&s.since, "since", 0, "add the audited calls of that much `time` back, such as 24h")
	return cmd
}

func (s *suggester) checkFlags() error {
	switch {
	case s.allNamespaces:
		return errors.New("policies are suggested for one namespace at a time; give it with -n")
	case s.duration < 0 || s.since < 0:
		return errors.New("--for and --since cannot be negative")
	case s.format != "" && s.format != formatYAML:
		return errors.New("the output is always YAML, which has room for comments")
	}
	return nil
}

func (s *suggester) run(ctx context.Context) error {
	if err := s.checkFlags(); err != nil {
		return err
	}
	c, err := s.cluster()
	if errors.Is(err, errNoCluster) {
		return errors.New("reading the pods' labels needs a kubeconfig; give one with --kubeconfig")
	}
	if err != nil {
		return err
	}
	namespace, err := s.namespaceOf(reference{})
	if err != nil {
		return err
	}
	if err := c.checkNamespace(ctx, namespace); err != nil {
		return err
	}

	// Ctrl-C ends the watch, and nothing that comes after it.
	workCtx, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	pods := newPodRecord(c, namespace)
	if err := pods.listOwn(ctx); err != nil {
		return err
	}
	pods.follow(workCtx)
	watch := newTrafficWatch(s, namespace, pods)
	if err := watch.run(ctx); err != nil {
		return err
	}

	defer time.AfterFunc(suggestFinishTime, stop).Stop()
	cluster := suggest.Cluster{Namespace: namespace}
	pods.finish(workCtx)
	c.readSurroundings(workCtx, &cluster)
	watch.noteUnwatchedNodes(workCtx, c)
	cluster.Endpoints = pods.readEndpoints(workCtx, watch.traffic.Frontends())
	pods.readOverlaps(workCtx)
	pods.addTo(&cluster)
	suggestion := suggest.Make(cluster, watch.traffic)
	if len(suggestion.Missed) > 0 {
		notice("Some calls may have no rule. The comments at the top say why.")
	}
	s.printHeader(namespace, watch.began, watch.ended, suggestion)
	return s.printPolicies(suggestion)
}

// printHeader writes comments. The printer escapes line breaks, so no name can end one.
func (s *suggester) printHeader(namespace string, began, ended time.Time, suggestion suggest.Suggestion) {
	comment := func(format string, args ...any) {
		s.out.line(none, "%s", strings.TrimSpace("# "+fmt.Sprintf(format, args...)))
	}
	list := func(notes []suggest.Note) {
		for _, note := range notes {
			comment("")
			comment("%s:", note.Heading)
			for _, text := range note.Cases {
				comment("  %s", text)
			}
		}
	}
	began = began.Truncate(time.Second)
	ended = ended.Truncate(time.Second)
	stamp := func(t time.Time) string { return t.UTC().Format(time.RFC3339) }

	comment("NetworkPolicies for the namespace %s, from plaitctl suggest. Review them before you apply them.", namespace)
	comment("They allow DNS, the calls from %s to %s (%s),", stamp(began), stamp(ended), ended.Sub(began))
	if s.since > 0 {
		comment("those that audit mode has let through since %s,", stamp(began.Add(-s.since)))
	}
	comment("and the connections that were open at the start. Any other call will be dropped.")
	comment("")
	if len(suggestion.Missed) == 0 {
		comment("No call of that time is known to have been missed.")
	} else {
		comment("CALLS MAY HAVE BEEN MISSED.")
	}
	list(suggestion.Missed)
	list(suggestion.Remarks)
}

func (s *suggester) printPolicies(suggestion suggest.Suggestion) error {
	s.format = formatYAML
	for _, policy := range suggestion.Policies {
		s.out.line(none, "---")
		if err := s.emit(policy, nil); err != nil {
			return err
		}
	}
	return nil
}
