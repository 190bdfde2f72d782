package cli

import (
	"fmt"
	"slices"
	"strings"
)

const (
	// screenLines is where a list ends, header included, unless the output is wide.
	screenLines = 40
	// stateOK is the state of a node or a pod that has no problem.
	stateOK = "ok"
)

// printList prints a table whose last column is a state. Rows that are not ok come first, so that they are not cut off.
func (o *options) printList(header []string, items [][]string) {
	var troubled, healthy [][]string
	for _, row := range items {
		if state := row[len(row)-1]; state == stateOK {
			healthy = append(healthy, row)
		} else {
			troubled = append(troubled, row)
		}
	}
	rows := slices.Concat([][]string{header}, troubled, healthy)
	colours := make([]colour, len(rows))
	for i := range troubled {
		colours[1+i] = yellow
	}

	shown := rows
	if o.format != formatWide {
		shown = firstN(rows, screenLines)
	}
	o.out.table("", shown, colours)
	if hidden := len(rows) - len(shown); hidden > 0 {
		o.out.line(none, "and %d more; -o wide lists all", hidden)
	}
}

// firstN returns the first n items, or all of them if there are fewer.
func firstN[T any](items []T, n int) []T {
	return items[:min(len(items), n)]
}

func commaSeparated[T any](items []T) string {
	parts := make([]string, len(items))
	for i, item := range items {
		parts[i] = fmt.Sprint(item)
	}
	return strings.Join(parts, ",")
}

// abridge joins the first few items of a list for a sentence, and counts the rest.
func abridge(items []string) string {
	const most = 8
	text := strings.Join(firstN(items, most), ", ")
	if len(items) > most {
		text += fmt.Sprintf(" and %d more", len(items)-most)
	}
	return text
}

// filter returns a new list of the items to keep.
func filter[T any](items []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !keep(item) })
}
