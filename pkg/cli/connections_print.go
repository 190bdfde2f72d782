package cli

import (
	"fmt"
	"strconv"

	"github.com/plait-net/plait/pkg/api"
)

const (
	// With these limits the report fits a screen, unless the output is wide.
	callsShown   = 25
	holdersShown = 5
)

func (o *options) printConnections(report connectionsReport) {
	if len(report.Calls) == 0 {
		o.out.line(none, "No such connection is open.")
	} else {
		o.printCalls(report.Calls)
		o.out.line(none, "")
		o.printHolders(report.Holders)
	}
	if len(report.Nodes) > 0 {
		o.out.line(none, "")
		o.printFill(report.Nodes)
	}
}

func (o *options) printCalls(calls []api.OpenCall) {
	wide := o.format == formatWide
	shown := calls
	if !wide {
		shown = firstN(calls, callsShown)
	}
	rows := [][]string{{"SOURCE", "DESTINATION", "PORT", "SERVICE", "OPEN"}}
	for _, call := range shown {
		count := strconv.Itoa(call.Count)
		if call.Unanswered > 0 {
			count += fmt.Sprintf(" (%d unanswered)", call.Unanswered)
		}
		source, destination := partyText(call.Source, wide), partyText(call.Destination, wide)
		rows = append(rows, []string{source, destination, protocolText(call.Call, false), frontendText(call.Call), count})
	}
	o.out.table("", rows, nil)
	if hidden := len(calls) - len(shown); hidden > 0 {
		o.out.line(none, "and %d more; -o wide lists all", hidden)
	}
}

// frontendText gives the address of a Service that has been deleted since the connection began.
func frontendText(call api.Call) string {
	switch {
	case call.Service != "":
		return fmt.Sprintf("%s:%d", call.Service, call.Frontend.Port())
	case call.Frontend.IsValid():
		return call.Frontend.String()
	}
	return "-"
}

func (o *options) printHolders(holders []api.Holder) {
	if o.format != formatWide {
		holders = firstN(holders, holdersShown)
	}
	rows := [][]string{{"HOLDS THE MOST", "OPEN"}}
	for _, holder := range holders {
		// A pod with two addresses is two holders.
		rows = append(rows, []string{partyText(holder.Party, true), strconv.Itoa(holder.Count)})
	}
	o.out.table("", rows, nil)
}

func (o *options) printFill(nodes []tableFill) {
	fullest := nodes[0]
	table := "The conntrack table of " + fullest.Node
	if len(nodes) > 1 {
		table = fmt.Sprintf("The fullest conntrack table, that of %s,", fullest.Node)
	}
	o.out.line(none, "%s has %d of %d entries.", table, fullest.Entries, fullest.Limit)

	var leftOut []string
	for _, node := range nodes {
		if node.LeftOut > 0 {
			leftOut = append(leftOut, fmt.Sprintf("%d on %s", node.LeftOut, node.Node))
		}
	}
	if len(leftOut) > 0 {
		o.out.line(yellow, "Too many to list, and left out: %s. --port narrows the search.", abridge(leftOut))
	}
}
