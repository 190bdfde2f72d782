package cli

import (
	"regexp"
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// legend explains the registers and marks in which flows keep their state. Package flows defines them.
var legend = []struct{ field, meaning string }{
	{"metadata", "the list of endpoints that the packet's frontend has; 0x1 if it does not admit the source; " +
		"in the tiers, the peer's namespace, with the lowest bits 0 for no pod, 1 for a known one, 2 for an unknown one"},
	{"reg0", "where the packet came from: 1 a pod, 2 the host, 3 a peer, by any path"},
	{"reg1", "where it goes: 1 a pod, 2 the host, 4 its sender, or a peer by 3 plait-tunnel, " +
		"0x11 to 0x13 plait-tunnel2 to 4, 0x14 flannel's tunnel, 0x15 plait-direct, 0x16 plait-crypt"},
	{"reg2", "5 if it came by plait-direct, and 6 by plait-crypt; after Route, its destination's port"},
	{"reg5", "how many endpoints that list has; after Route, the ingress rule of the Baseline tier that has matched"},
	{"reg6", "some bits of the source port, and then the index of the chosen endpoint; in the tiers, the peer's workload"},
	{"reg7", "the endpoint that the client had last, under session affinity; in the tiers, the peer's workload"},
	{"reg8", "the reason for which the packet is dropped, or would be; 0xff once a new connection has been copied"},
	{"reg9", "why it is copied to the agent: 0 dropped, 1 audited and new, 2 audited and ongoing, 3 a new connection"},
	{"reg10", "how it compares with its destination's MTU: 0 not checked, 2 it fits, 3 too big, and so for the host"},
	{"reg11", "the egress rule of the Admin tier that has matched: 0 before that tier, and 3 in the lowest bits for Pass"},
	{"reg12", "the ingress rule of the Admin tier that has matched: 0 before that tier, and 3 in the lowest bits for Pass"},
	{"reg13", "the egress rule of a NetworkPolicy that has allowed it"},
	{"reg14", "the ingress rule of a NetworkPolicy that has allowed it"},
	{"reg15", "the egress rule of the Baseline tier that has matched"},
	{"ct_mark", "a connection's origin: 0 or 6 direct, 1 the host, 2 unknown, 3 translated, 4 to itself, 5 not yet allowed"},
}

// printLegend explains those fields that the flows use.
func (f *flowsOptions) printLegend(shown []inspect.Flow) {
	var rows [][]string
	for _, entry := range legend {
		field := regexp.MustCompile(entry.field + `\b`) // reg1 is not reg10
		// Most flows lack most fields, which a plain search finds out much sooner.
		has := func(text string) bool { return strings.Contains(text, entry.field) && field.MatchString(text) }
		uses := func(flow inspect.Flow) bool { return has(flow.Match) || has(flow.Actions) }
		if slices.ContainsFunc(shown, uses) {
			rows = append(rows, []string{entry.field, entry.meaning})
		}
	}
	if len(rows) > 0 {
		f.out.line(bold, "Legend")
		f.out.table("  ", rows, nil)
	}
}
