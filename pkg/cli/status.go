package cli

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

func (o *options) statusCommand() *cobra.Command {
	return &cobra.Command{
		Use: "status", Short: "Show the state of a node's agent", Args: cobra.NoArgs,
		Example: "  plaitctl status\n  plaitctl status --node worker-1 -o wide",
		RunE: func(cmd *cobra.Command, _ []string) error {
			reply, err := o.askTarget(cmd.Context(), inspect.Request{Operation: inspect.OpStatus})
			if err != nil {
				return err
			}
			return emit(o, reply.Status, func() { o.printStatus(reply.Status) })
		},
	}
}

func (o *options) printStatus(s api.Status) {
	if s.Ready {
		o.out.line(green, "%s is ready", s.Node)
	} else {
		o.out.line(red, "%s is not ready: %s", s.Node, s.Reason)
	}
	for _, warning := range s.Warnings {
		o.out.line(yellow, "warning: %s", warning)
	}
	if !s.PausedUntil.IsZero() {
		o.out.line(yellow, "repair is paused until %s", s.PausedUntil.Format(time.RFC3339))
	}
	rows := [][]string{{"Agent", s.Version}}
	if s.Address.IsValid() {
		rows = append(rows,
			[]string{"Switch", strings.TrimSpace("Open vSwitch "+s.OVSVersion) + ", " + s.Datapath + " datapath, " + strconv.Itoa(s.Flows) + " flows"},
			[]string{"Tunnel", fmt.Sprintf("%s from %s, to %d subnets of peers", strings.TrimSuffix(fmt.Sprint(s.Tunnel, ":", s.TunnelPort), ":0"), s.Address, s.Peers)},
			[]string{"Pods", fmt.Sprintf("%d in %s, room for %d more, MTU %d", s.Pods, join(s.Subnets), s.FreeAddresses, s.MTU)})
	}
	rows = append(rows,
		[]string{"Settings", strings.TrimSpace(s.SettingsHash + " " + join(s.Profiles))},
		[]string{"Since start", fmt.Sprintf("%d bundles with %d flow changes, %d repairs", s.Counters.Bundles, s.Counters.FlowChanges, s.Counters.Repairs)})
	if o.format == "wide" {
		for _, key := range slices.Sorted(maps.Keys(s.Settings)) {
			rows = append(rows, []string{"  " + key, s.Settings[key]})
		}
	}
	o.out.table("  ", rows, nil)
}

func (o *options) nodesCommand() *cobra.Command {
	return &cobra.Command{
		Use: "nodes", Short: "List the nodes of the overlay", Args: cobra.NoArgs,
		Example: "  plaitctl nodes\n  plaitctl nodes -o wide    # all of a large cluster",
		RunE: func(cmd *cobra.Command, _ []string) error {
			node, err := o.anyNode(cmd.Context())
			if err != nil {
				return err
			}
			reply, err := o.ask(cmd.Context(), node, inspect.Request{Operation: inspect.OpNodes})
			if err != nil {
				return err
			}
			return emit(o, append([]api.Node{}, reply.Nodes...), func() { o.printNodes(reply.Nodes) })
		},
	}
}

func (o *options) printNodes(nodes []api.Node) {
	rows := [][]string{{"NAME", "ADDRESS", "SUBNETS", "TUNNEL", "MTU", "STATE"}}
	for _, n := range nodes {
		row := []string{n.Name, "-", cmp.Or(join(n.Subnets), "-"), cmp.Or(n.Tunnel, "-"), "-", "ok"}
		if n.Address.IsValid() {
			row[1] = n.Address.String()
		}
		if n.MTU != 0 {
			row[4] = strconv.Itoa(n.MTU)
		}
		if n.Problem != "" {
			row[5] = "left out: " + n.Problem
		}
		rows = append(rows, row)
	}
	o.screen(rows)
}

// screen prints a list whose last column is its state. Those that are not ok come
// first, and unless the output is wide, it ends with the screen.
func (o *options) screen(rows [][]string) {
	const lines = 40
	ok := func(row []string) bool { return row[len(row)-1] == "ok" }
	slices.SortStableFunc(rows[1:], func(a, b []string) int { return map[bool]int{true: 1}[ok(a)] - map[bool]int{true: 1}[ok(b)] })
	shown := rows
	if o.format != "wide" {
		shown = rows[:min(len(rows), lines)]
	}
	o.out.table("", shown, func(i int) colour { return map[bool]colour{true: yellow}[i > 0 && !ok(rows[i])] })
	if len(shown) < len(rows) {
		o.out.line(none, "and %d more; -o wide lists all", len(rows)-len(shown))
	}
}

func (o *options) podsCommand() *cobra.Command {
	return &cobra.Command{
		Use: "pods", Short: "List a node's pods, with their links and ports", Args: cobra.NoArgs,
		Example: "  plaitctl pods\n  plaitctl pods --node worker-1 -n shop",
		RunE: func(cmd *cobra.Command, _ []string) error {
			reply, err := o.askTarget(cmd.Context(), inspect.Request{Operation: inspect.OpPods})
			if err != nil {
				return err
			}
			pods := slices.DeleteFunc(append([]api.Pod{}, reply.Pods...), func(p api.Pod) bool {
				return o.namespace != "" && !strings.HasPrefix(p.Name, o.namespace+"/")
			})
			return emit(o, pods, func() {
				rows := [][]string{{"NAME", "ADDRESSES", "LINK", "PORT", "MTU", "STATE"}}
				for _, p := range pods {
					rows = append(rows, []string{cmp.Or(p.Name, "-"), join(p.Addresses), p.Link, strconv.Itoa(p.Port), strconv.Itoa(p.MTU), cmp.Or(p.Problem, "ok")})
				}
				o.screen(rows)
			})
		},
	}
}

func (o *options) pauseCommand() *cobra.Command {
	return &cobra.Command{
		Use: "pause DURATION", Short: "Suspend repair on a node, to change things by hand", Args: cobra.ExactArgs(1),
		Example: "  plaitctl pause 10m\n  plaitctl pause 0    # go on at once",
		RunE: func(cmd *cobra.Command, args []string) error {
			d, err := time.ParseDuration(args[0])
			if err != nil {
				return fmt.Errorf("%q is not a duration such as 10m", args[0])
			}
			reply, err := o.askTarget(cmd.Context(), inspect.Request{Operation: inspect.OpPause, Pause: d})
			if err != nil {
				return err
			}
			return emit(o, reply.Status, func() {
				if s := reply.Status; s.PausedUntil.IsZero() {
					o.out.line(none, "repair goes on on %s", s.Node)
				} else {
					o.out.line(none, "repair is paused on %s until %s", s.Node, s.PausedUntil.Format(time.RFC3339))
				}
			})
		},
	}
}
