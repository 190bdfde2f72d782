package cli

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

func (o *options) statusCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "status",
		Short: "Show the state of a node's agent, or of all",
		Long: `Show the state of a node's agent, or of all.

On a node it shows that node in full. Elsewhere it shows a row for each node, unless
--node picks one, and the exit status is then 1 if an agent is not ready.`,
		Example: examples(
			"plaitctl status",
			"plaitctl status --node worker-1 -o wide",
		),
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if o.wholeCluster() {
				return o.showClusterStatus(cmd.Context())
			}
			return o.showStatus(cmd.Context(), o.node)
		},
	}
}

func (o *options) showStatus(ctx context.Context, node string) error {
	reply, err := o.ask(ctx, node, inspect.Request{Operation: inspect.OpStatus})
	if err != nil {
		return err
	}
	return o.emit(reply.Status, func() { o.printStatus(reply.Status) })
}

func (o *options) printStatus(s api.Status) {
	if s.Ready {
		o.out.line(green, "%s is ready", s.Node)
	} else {
		o.out.line(red, "%s is not ready: %s", s.Node, s.Reason)
	}
	for _, remark := range statusRemarks(s) {
		o.out.line(yellow, "%s", remark)
	}

	rows := [][]string{{"Agent", s.Version}}
	// An agent that has not set its node up yet has no address.
	if s.Address.IsValid() {
		rows = append(rows, []string{"Switch", describeSwitch(s)})
		rows = append(rows, pathRows(s)...)
		rows = append(rows, []string{"Pods", describePods(s)})
	}
	if s.ServiceMode != "" {
		rows = append(rows, []string{"Services", describeServices(s)})
	}
	rows = append(rows,
		[]string{"Settings", strings.TrimSpace(s.SettingsHash + " " + commaSeparated(s.Profiles))},
		[]string{"Since start", describeCounters(s.Counters)},
	)
	if o.format == formatWide {
		for _, key := range slices.Sorted(maps.Keys(s.Settings)) {
			rows = append(rows, []string{"  " + key, s.Settings[key]})
		}
	}
	o.out.table("  ", rows, nil)
}

// statusRemarks returns what an operator should know of an agent, even if it is ready.
func statusRemarks(s api.Status) []string {
	var remarks []string
	for _, warning := range s.Warnings {
		remarks = append(remarks, "warning: "+warning)
	}
	if s.UnencryptedPeers > 0 {
		remarks = append(remarks, fmt.Sprintf("%d subnets of peers are unencrypted", s.UnencryptedPeers))
	}
	if !s.PausedUntil.IsZero() {
		remarks = append(remarks, "repair is paused until "+s.PausedUntil.Format(time.RFC3339))
	}
	if audit := inspect.DescribeAudit(s); audit != "" {
		remarks = append(remarks, audit)
	}
	return remarks
}

func describeSwitch(s api.Status) string {
	product := strings.TrimSpace("Open vSwitch " + s.OVSVersion)
	return fmt.Sprintf("%s, %s datapath, %d flows", product, s.Datapath, s.Flows)
}

func describePods(s api.Status) string {
	return fmt.Sprintf("%d in %s, room for %d more, MTU %d", s.Pods, commaSeparated(s.Subnets), s.FreeAddresses, s.MTU)
}

func describeServices(s api.Status) string {
	switch s.ServiceMode {
	case api.ServicesForPods:
		return fmt.Sprintf("%d, served to pods; the host and outside clients are left to kube-proxy", s.Services)
	case api.ServicesForAll:
		return fmt.Sprintf("%d, served to pods, the host and outside clients", s.Services)
	case api.ServicesLeft:
		return "left to kube-proxy"
	}
	return fmt.Sprintf("%d, in the mode %s", s.Services, s.ServiceMode) // of a later release
}

func describeCounters(c api.Counters) string {
	return fmt.Sprintf("%d bundles with %d flow changes, %d repairs", c.Bundles, c.FlowChanges, c.Repairs)
}
