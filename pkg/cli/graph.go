package cli

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

var onward = regexp.MustCompile(`(?:goto_table:|table=)(\w+)|output:([\w-]+)`)

// exit says where a flow sends its packets.
func exit(f inspect.Flow) string {
	switch m := onward.FindStringSubmatch(f.Actions); {
	case f.Actions == "drop":
		return "drop: " + cmp.Or(f.Owner, f.Kind)
	case m == nil:
		return "elsewhere"
	case m[1] != "":
		return m[1]
	default:
		return cmp.Or(map[string]string{api.Gateway: "the host", api.Tunnel: "the tunnel", "reg2": "a pod", "IN_PORT": "the sender"}[m[2]], m[2])
	}
}

// draw prints each table as a box, with an arrow and a packet count for each way out.
func (f *flowsOptions) draw(all []inspect.Flow, tables []string) {
	exits, counts := map[string]map[string]uint64{}, map[string]int{}
	for _, flow := range all {
		if exits[flow.Table] == nil {
			exits[flow.Table] = map[string]uint64{}
		}
		if !slices.Contains(tables, flow.Table) {
			tables = append(tables, flow.Table)
		}
		counts[flow.Table]++
		if !strings.HasPrefix(flow.Actions, "conjunction") { // a part of another flow's match
			exits[flow.Table][exit(flow)] += flow.Packets
		}
	}
	for _, table := range tables {
		if counts[table] == 0 {
			continue
		}
		title := fmt.Sprintf("%-14s %6d %-5s", table, counts[table], map[bool]string{true: "flow", false: "flows"}[counts[table] == 1])
		f.out.line(none, "┌%s┐", strings.Repeat("─", len(title)+2))
		f.out.line(bold, "│ %s │", title)
		f.out.line(none, "└┬%s┘", strings.Repeat("─", len(title)+1))
		ways := slices.Sorted(maps.Keys(exits[table]))
		for i, way := range ways {
			branch, packets := map[bool]string{false: "├", true: "└"}[i == len(ways)-1], strconv.FormatUint(exits[table][way], 10)
			lost := strings.HasPrefix(way, "drop") && packets != "0"
			f.out.line(map[bool]colour{true: red}[lost], " %s%s %s ─► %s", branch, strings.Repeat("─", max(12-len(packets), 1)), packets, way)
		}
	}
}
