package cli

import (
	"cmp"
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/internal/version"
)

// versionReport is the JSON of the version command.
type versionReport struct {
	// Version is plaitctl's own.
	Version string         `json:"version"`
	Agents  []agentVersion `json:"agents"`
	// Problem says why no agent was found to ask.
	Problem string `json:"problem,omitempty"`
}

// agentVersion has a node's version, or else the reason why it is not known.
type agentVersion struct {
	Node    string `json:"node"`
	Version string `json:"version,omitempty"`
	Problem string `json:"problem,omitempty"`
}

func (o *options) versionCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "version",
		Short: "Show the versions of plaitctl and of the agents",
		Long: `Show the versions of plaitctl and of the agents.

On a node it asks that node's agent. Elsewhere it asks all, unless --node picks one.
An agent that cannot be asked is shown with the reason, and the exit status stays 0.
"plaitctl --version" asks none.`,
		Example: examples(
			"plaitctl version",
			"plaitctl version --node worker-1 -o json",
		),
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error { return o.showVersions(cmd.Context()) },
	}
}

func (o *options) showVersions(ctx context.Context) error {
	report := versionReport{Version: version.String(), Agents: []agentVersion{}}
	if !o.format.structured() {
		// This line does not wait for a cluster that is slow to answer. The last Flush reports a failed write.
		o.out.line(none, "plaitctl version %s", report.Version)
		_ = o.out.Flush()
	}

	agents, err := o.agentVersions(ctx)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case err != nil:
		report.Problem = err.Error()
	default:
		report.Agents = agents
	}
	return o.emit(report, func() { o.printAgentVersions(report) })
}

// agentVersions asks the agents that the command is about.
func (o *options) agentVersions(ctx context.Context) ([]agentVersion, error) {
	if !o.wholeCluster() {
		report := o.askAgent(ctx, o.node)
		if report.Status == nil && o.node == thisNode {
			return nil, errors.New(report.AgentProblem)
		}
		return []agentVersion{versionOf(report)}, nil
	}
	nodes, err := o.nodeNames(ctx)
	if err != nil {
		return nil, err
	}
	return onNodes(nodes, func(node string) agentVersion { return versionOf(o.reportOnAgent(ctx, node)) }), nil
}

func versionOf(report agentReport) agentVersion {
	if report.Status == nil {
		return agentVersion{Node: report.Node, Problem: report.AgentProblem}
	}
	return agentVersion{Node: cmp.Or(report.Node, report.Status.Node), Version: report.Status.Version}
}

func (o *options) printAgentVersions(report versionReport) {
	if report.Problem != "" {
		o.out.line(yellow, "the agents' versions are unknown: %s", report.Problem)
		return
	}
	rows := [][]string{{"NODE", "AGENT VERSION"}}
	for _, agent := range report.Agents {
		rows = append(rows, []string{agent.Node, cmp.Or(agent.Version, "unknown: "+agent.Problem)})
	}
	o.out.table("", rows, nil)
}
