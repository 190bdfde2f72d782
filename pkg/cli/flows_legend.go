package cli

import (
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// legend explains the registers and marks in which the flows of Services and copies keep their state. Package flows defines them.
var legend = []struct{ field, meaning string }{
	{"metadata", "the list of endpoints that the packet's frontend has; 0x1 if it does not admit the source"},
	{"reg5", "how many endpoints that list has"},
	{"reg6", "some bits of the source port, and then the index of the chosen endpoint"},
	{"reg7", "the endpoint that the client had last, under session affinity"},
	{"reg8", "the reason for which the packet is dropped, or would be; 0xff once a new connection has been copied"},
	{"reg9", "why it is copied to the agent: 0 dropped, 1 audited and new, 2 audited and ongoing, 3 a new connection"},
	{"ct_mark", "a connection's origin: 0 or 6 direct, 1 the host, 2 unknown, 3 translated, 4 to itself, 5 not yet allowed"},
}

// printLegend explains those fields that the flows use.
func (f *flowsOptions) printLegend(shown []inspect.Flow) {
	var rows [][]string
	for _, entry := range legend {
		uses := func(flow inspect.Flow) bool {
			return strings.Contains(flow.Match, entry.field) || strings.Contains(flow.Actions, entry.field)
		}
		if slices.ContainsFunc(shown, uses) {
			rows = append(rows, []string{entry.field, entry.meaning})
		}
	}
	if len(rows) > 0 {
		f.out.line(bold, "Legend")
		f.out.table("  ", rows, nil)
	}
}
