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

// arrowWidth is the width of an arrow's shaft and its packet count together.
const arrowWidth = 12

// tooBigMatch selects the packets that exceed their destination's MTU.
const tooBigMatch = "reg10=0x3"

// nextHop matches the first action that leads to a table or a port. A node sends a flow's actions only as text.
var nextHop = regexp.MustCompile(`(?:goto_table:|table=)(\w+)|output:([\w-]+)|resubmit\(,(\w+)\)\)?$`)

// learnAction names a table too, but sends no packet there.
var learnAction = regexp.MustCompile(`learn\([^)]*\)`)

// destinationOf says where a flow sends its packets.
func destinationOf(flow inspect.Flow) string {
	if flow.Actions == "drop" && flow.Kind == inspect.KindPipeline {
		return "no copy" // the defaults of Audit and Copy
	}
	if flow.Actions == "drop" || flow.Kind == inspect.KindDrop {
		return "drop: " + cmp.Or(flow.Owner, flow.Kind)
	}
	if flow.Kind == inspect.KindLearned {
		return "back to Service" // which only looks into this table, and then goes on
	}
	// A flow of copies that has only a meter ties its twin to that, and matches nothing.
	if flow.Kind == inspect.KindCopy && !strings.Contains(flow.Actions, "resubmit") {
		return "the agent"
	}
	match := nextHop.FindStringSubmatch(learnAction.ReplaceAllString(flow.Actions, ""))
	if match == nil {
		return "elsewhere"
	}
	if table := cmp.Or(match[1], match[3]); table != "" {
		return table
	}
	if strings.Contains(flow.Match, tooBigMatch) {
		return "the host, as too big"
	}
	return behindPort(match[2])
}

// behindPort says what a port of the switch leads to.
func behindPort(port string) string {
	switch port {
	case api.Gateway:
		return "the host"
	case api.Tunnel:
		return "the tunnel"
	case api.Direct:
		return "peers on the link, by " + port
	case api.Encrypted:
		return "WireGuard, by " + port
	case "reg2": // the register that holds the destination pod's port
		return "a pod"
	case "IN_PORT":
		return "the sender"
	}
	if strings.HasPrefix(port, api.Tunnel) {
		return "the tunnel " + port
	}
	return port
}

// printGraph prints each table that has flows as a box, with an arrow and a packet count for each destination.
func (f *flowsOptions) printGraph(all []inspect.Flow, tables []string) {
	byTable := map[string][]inspect.Flow{}
	for _, flow := range all {
		byTable[flow.Table] = append(byTable[flow.Table], flow)
		if !slices.Contains(tables, flow.Table) {
			tables = append(tables, flow.Table)
		}
	}
	for _, table := range tables {
		if tableFlows := byTable[table]; len(tableFlows) > 0 {
			f.printBox(table, len(tableFlows))
			f.printArrows(packetsByDestination(tableFlows))
		}
	}
}

func packetsByDestination(tableFlows []inspect.Flow) map[string]uint64 {
	packets := map[string]uint64{}
	for _, flow := range tableFlows {
		// A conjunction is a part of another flow's match, and sends nothing itself.
		if !strings.HasPrefix(flow.Actions, "conjunction") {
			packets[destinationOf(flow)] += flow.Packets
		}
	}
	return packets
}

func (f *flowsOptions) printBox(table string, flowCount int) {
	unit := "flows"
	if flowCount == 1 {
		unit = "flow"
	}
	title := fmt.Sprintf("%-14s %6d %-5s", table, flowCount, unit)
	f.out.line(none, "┌─%s─┐", strings.Repeat("─", len(title)))
	f.out.line(bold, "│ %s │", title)
	f.out.line(none, "└┬%s─┘", strings.Repeat("─", len(title)))
}

func (f *flowsOptions) printArrows(packets map[string]uint64) {
	destinations := slices.Sorted(maps.Keys(packets))
	for i, destination := range destinations {
		branch := "├"
		if i == len(destinations)-1 {
			branch = "└"
		}
		c := none
		if strings.HasPrefix(destination, "drop") && packets[destination] > 0 {
			c = red
		}
		count := strconv.FormatUint(packets[destination], 10)
		shaft := strings.Repeat("─", max(arrowWidth-len(count), 1))
		f.out.line(c, " %s%s %s ─► %s", branch, shaft, count, destination)
	}
}
