package cli

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// changeStyle returns the prefix and the colour that mark a flow in a diff or a watch.
func changeStyle(change string) (string, colour) {
	switch change {
	case inspect.Missing, inspect.Removed:
		return "- ", red
	case inspect.Unwanted:
		return "+ ", yellow
	case inspect.Added:
		return "+ ", green
	}
	return "", none
}

// printFlows prints flows as text. tables has the names of the switch's tables, in pipeline order.
func (f *flowsOptions) printFlows(shown []inspect.Flow, tables []string) {
	switch {
	case f.graph:
		f.printGraph(shown, tables)
	case f.raw:
		f.printRaw(shown)
	case f.diff:
		f.printDiff(shown, tables)
	default:
		f.printTables(shown)
	}
}

// printLegendIfUseful leaves the legend out of a graph, a diff and raw text.
func (f *flowsOptions) printLegendIfUseful(shown []inspect.Flow) {
	if !f.graph && !f.raw && !f.diff {
		f.printLegend(shown)
	}
}

func (f *flowsOptions) printRaw(shown []inspect.Flow) {
	for _, flow := range shown {
		sign, c := changeStyle(flow.Change)
		f.out.write(c, sign+printable(flow.Raw))
	}
}

func (f *flowsOptions) printDiff(shown []inspect.Flow, tables []string) {
	if len(shown) == 0 {
		f.out.line(green, "The switch holds what the agent wants.")
		return
	}
	f.out.line(none, "- is missing from the switch, + is in it unwanted")
	slices.SortStableFunc(shown, func(a, b inspect.Flow) int {
		return cmp.Compare(slices.Index(tables, a.Table), slices.Index(tables, b.Table))
	})
	f.printTables(shown)
}

// printTables prints each run of flows from the same table under that table's name.
func (f *flowsOptions) printTables(shown []inspect.Flow) {
	for len(shown) > 0 {
		count := 1
		for count < len(shown) && shown[count].Table == shown[0].Table {
			count++
		}
		f.printTable(shown[:count])
		shown = shown[count:]
	}
}

func (f *flowsOptions) printTable(tableFlows []inspect.Flow) {
	header := []string{"OWNER", "PACKETS"}
	if f.format == formatWide {
		header = append(header, "BYTES", "AGE", "COOKIE")
	}
	header = append(header, "PRIORITY", "MATCH", "ACTIONS")

	rows := [][]string{header}
	colours := []colour{none}
	for _, flow := range tableFlows {
		rows = append(rows, f.flowRow(flow))
		colours = append(colours, flowColour(flow))
	}
	f.out.line(bold, "%s", tableFlows[0].Table)
	f.out.table("  ", rows, colours)
}

func (f *flowsOptions) flowRow(flow inspect.Flow) []string {
	sign, _ := changeStyle(flow.Change)
	label := sign + strings.TrimSpace(flow.Kind+" "+flow.Owner)
	row := []string{label, strconv.FormatUint(flow.Packets, 10)}
	if f.format == formatWide {
		age := time.Duration(flow.Seconds) * time.Second
		row = append(row, strconv.FormatUint(flow.Bytes, 10), age.String(), flow.Cookie)
	}
	return append(row, strconv.Itoa(flow.Priority), cmp.Or(flow.Match, "*"), flow.Actions)
}

func flowColour(flow inspect.Flow) colour {
	if flow.Change == "" && flow.Kind == inspect.KindForeign {
		return yellow
	}
	_, c := changeStyle(flow.Change)
	return c
}
