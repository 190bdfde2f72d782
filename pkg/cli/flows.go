package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/inspect"
	"github.com/plait-net/plait/pkg/internal/nearest"
)

type flowsOptions struct {
	*options
	table, pod, peer, policy     string
	hit, watch, diff, raw, graph bool
}

func (o *options) flowsCommand() *cobra.Command {
	f := &flowsOptions{options: o}
	cmd := &cobra.Command{
		Use: "flows", Short: "Show what a node's switch holds, by table and owner", Args: cobra.NoArgs,
		Example: "  plaitctl flows --hit\n  plaitctl flows --pod shop/web\n  plaitctl flows --node worker-1 --peer worker-2 --table Route\n" +
			"  plaitctl flows --diff\n  plaitctl flows --raw >flows.txt",
		RunE: func(cmd *cobra.Command, _ []string) error { return f.run(cmd.Context()) },
	}
	flags := cmd.Flags()
	flags.StringVar(&f.table, "table", "", "only this table, by `name` or number")
	flags.StringVar(&f.pod, "pod", "", "only the flows of this `namespace/pod`, on its node")
	flags.StringVar(&f.peer, "peer", "", "only the flows that lead to or from this `node`")
	flags.StringVar(&f.policy, "policy", "", "only the flows of this `namespace/policy`")
	flags.BoolVar(&f.hit, "hit", false, "only flows that have matched a packet")
	flags.BoolVarP(&f.watch, "watch", "w", false, "go on to print changes")
	flags.BoolVar(&f.diff, "diff", false, "show how the switch differs from what the agent wants; exit status 1 if it does")
	flags.BoolVar(&f.raw, "raw", false, "print text that ovs-ofctl add-flows accepts")
	flags.BoolVar(&f.graph, "graph", false, "draw the pipeline with its counters")
	cmd.MarkFlagsMutuallyExclusive("watch", "diff", "graph")
	cmd.MarkFlagsMutuallyExclusive("raw", "graph")
	_ = cmd.RegisterFlagCompletionFunc("table", cobra.FixedCompletions(slices.Sorted(maps.Values(flows.Tables())), cobra.ShellCompDirectiveNoFileComp))
	_ = cmd.RegisterFlagCompletionFunc("pod", completeWith(o.podNames))
	_ = cmd.RegisterFlagCompletionFunc("peer", completeWith(o.nodeNames))
	return cmd
}

// where returns the node to ask. A pod says which that is, and on a node that
// can reach no other, --node can only mean the flows for that peer.
func (f *flowsOptions) where(ctx context.Context) (string, error) {
	if f.policy != "" {
		f.policy = f.qualify(f.policy)
	}
	if f.pod != "" {
		f.pod = f.qualify(f.pod)
		if f.node == "" {
			pod, err := f.findPod(ctx, f.pod)
			return pod.node, err
		}
	}
	if f.node != "" && f.peer == "" && !f.everywhere() && f.node != f.localName(ctx) {
		f.peer = f.node
		return "", nil
	}
	return f.target(ctx)
}

func (f *flowsOptions) run(ctx context.Context) error {
	node, err := f.where(ctx)
	if err != nil {
		return err
	}
	request := inspect.Request{Operation: inspect.OpFlows, Raw: f.raw, Diff: f.diff, Watch: f.watch}
	reply, err := f.ask(ctx, node, request)
	if err == nil {
		err = f.checkFilters(reply)
	}
	if err != nil {
		return err
	}
	shown := f.filter(reply.Flows)
	if err := emit(f.options, shown, func() { f.print(shown, reply.Tables) }); err != nil {
		return err
	}
	if f.diff && len(shown) > 0 {
		return errFindings
	}
	if f.watch {
		return f.follow(ctx, node, request, reply)
	}
	return nil
}

// checkFilters refuses a name that the switch does not know, unless it may yet appear or be missing.
func (f *flowsOptions) checkFilters(reply inspect.Reply) error {
	if number, err := strconv.ParseUint(f.table, 10, 8); err == nil {
		for table, name := range flows.Tables() {
			if uint64(table) == number && slices.Contains(reply.Tables, name) {
				f.table = name
			}
		}
	} else if f.table != "" && !slices.ContainsFunc(reply.Tables, func(name string) bool { return strings.EqualFold(name, f.table) }) {
		return fmt.Errorf("no table is named %q; the closest names are %s", f.table, nearest.Names(f.table, reply.Tables, 3))
	}
	for kind, name := range f.owners() {
		owners := map[string]bool{}
		for _, flow := range reply.Flows {
			for _, owner := range ownersOf(flow, kind) {
				owners[owner] = true
			}
		}
		switch {
		case owners[name] || f.watch || f.diff:
		case len(owners) == 0:
			return fmt.Errorf("this switch has no flows of any %s", kind)
		default:
			return fmt.Errorf("this switch has no flows of the %s %q; the closest names are %s", kind, name, nearest.Names(name, slices.Collect(maps.Keys(owners)), 3))
		}
	}
	return nil
}

// owners returns the owner of each kind that the flags name.
func (f *flowsOptions) owners() map[string]string {
	owners := map[string]string{"pod": f.pod, "peer": f.peer, "policy": f.policy}
	maps.DeleteFunc(owners, func(_, name string) bool { return name == "" })
	return owners
}

func (f *flowsOptions) filter(all []inspect.Flow) []inspect.Flow {
	owners := f.owners()
	return slices.DeleteFunc(append([]inspect.Flow{}, all...), func(flow inspect.Flow) bool {
		owned := len(owners) == 0
		for kind, name := range owners {
			owned = owned || slices.Contains(ownersOf(flow, kind), name)
		}
		return !owned || f.table != "" && !strings.EqualFold(flow.Table, f.table) || f.hit && flow.Packets == 0
	})
}

func ownersOf(flow inspect.Flow, kind string) []string {
	switch kind {
	case "policy":
		return flow.Policies
	case flow.Kind:
		return []string{flow.Owner}
	}
	return nil
}

var (
	signs   = map[string]string{"missing": "- ", "removed": "- ", "unwanted": "+ ", "added": "+ "}
	colours = map[string]colour{"missing": red, "removed": red, "unwanted": yellow, "added": green}
)

func (f *flowsOptions) print(shown []inspect.Flow, tables []string) {
	switch {
	case f.graph:
		f.draw(shown, tables)
	case f.raw:
		for _, flow := range shown {
			f.out.write(colours[flow.Change], signs[flow.Change]+plain(flow.Raw))
		}
	case f.diff && len(shown) == 0:
		f.out.line(green, "The switch holds what the agent wants.")
	default:
		if f.diff {
			f.out.line(none, "- is missing from the switch, + is in it unwanted")
			slices.SortStableFunc(shown, func(a, b inspect.Flow) int {
				return cmp.Compare(slices.Index(tables, a.Table), slices.Index(tables, b.Table))
			})
		}
		for len(shown) > 0 {
			n := slices.IndexFunc(shown, func(flow inspect.Flow) bool { return flow.Table != shown[0].Table })
			if n < 0 {
				n = len(shown)
			}
			f.printTable(shown[:n])
			shown = shown[n:]
		}
	}
}

func (f *flowsOptions) printTable(table []inspect.Flow) {
	rows := make([][]string, 0, len(table)+1)
	rows = append(rows, []string{"OWNER", "PACKETS", "PRIORITY", "MATCH", "ACTIONS"})
	for _, flow := range table {
		rows = append(rows, []string{
			signs[flow.Change] + strings.TrimSpace(flow.Kind+" "+flow.Owner), strconv.FormatUint(flow.Packets, 10),
			strconv.Itoa(flow.Priority), cmp.Or(flow.Match, "*"), flow.Actions,
		})
	}
	if f.format == "wide" {
		rows[0] = slices.Insert(rows[0], 2, "BYTES", "AGE", "COOKIE")
		for i, flow := range table {
			rows[i+1] = slices.Insert(rows[i+1], 2, strconv.FormatUint(flow.Bytes, 10), (time.Duration(flow.Seconds) * time.Second).String(), flow.Cookie)
		}
	}
	f.out.line(bold, "%s", table[0].Table)
	f.out.table("  ", rows, func(row int) colour {
		if row == 0 {
			return none
		} else if flow := table[row-1]; flow.Change == "" && flow.Kind == "foreign" {
			return yellow
		}
		return colours[table[row-1].Change]
	})
}

// follow prints what is added and removed, until ctx ends. It outlasts a restart of the switch.
func (f *flowsOptions) follow(ctx context.Context, node string, request inspect.Request, last inspect.Reply) error {
	for trouble := ""; ctx.Err() == nil; {
		if err := f.out.Flush(); err != nil {
			return err
		}
		request.After = last.Version
		next, err := f.ask(ctx, node, request)
		if err != nil {
			if trouble != err.Error() && !f.format.structured() && !errors.Is(ctx.Err(), context.Canceled) {
				f.out.line(yellow, "# %s: %v", time.Now().Format(time.TimeOnly), err)
			}
			trouble = err.Error()
			time.Sleep(500 * time.Millisecond)
			continue
		}
		changes := f.filter(slices.Concat(lacking(last.Flows, next.Flows, "removed"), lacking(next.Flows, last.Flows, "added")))
		if last, trouble = next, ""; len(changes) == 0 {
			continue
		}
		if err := emit(f.options, changes, func() {
			f.out.line(bold, "# %s", time.Now().Format(time.TimeOnly))
			f.print(changes, next.Tables)
		}); err != nil {
			return err
		}
	}
	return nil
}

// lacking returns the flows of these that other lacks, marked as the given change.
func lacking(these, other []inspect.Flow, change string) (rest []inspect.Flow) {
	key := func(f inspect.Flow) string { return fmt.Sprint(f.Table, f.Priority, f.Cookie, f.Match, " ", f.Actions) }
	has := map[string]bool{}
	for _, f := range other {
		has[key(f)] = true
	}
	for _, f := range these {
		if f.Change = change; !has[key(f)] {
			rest = append(rest, f)
		}
	}
	return rest
}
