package inspect

import (
	"bytes"
	"context"
	"os/exec"
	"regexp"
	"strings"

	"github.com/plait-net/plait/ovs/openflow"
)

// ofctlFlowMod matches a flow in the output of "ovs-ofctl ofp-parse". Its groups are the match and the actions.
var ofctlFlowMod = regexp.MustCompile(`(?m)^OFPT_FLOW_MOD .*?: ADD (?:table:\d+ )?(?:priority=\d+,?)?` +
	`(\S*?) ?` +
	`(?:cookie:\S+ )?(?:idle:\d+ )?(?:hard:\d+ )?` +
	`actions=(.*)$`)

// decodeWithOfctl has ovs-ofctl decode the flows with fields or actions that Plait never uses, and so cannot name.
// described has the text of each entry, and is changed in place. If ovs-ofctl fails, those parts stay in hexadecimal.
func (n *node) decodeWithOfctl(entries []openflow.Entry, described []Flow) {
	var undecoded []int
	var messages []byte
	for i := range described {
		flow := &described[i]
		if !hasUnnamedParts(*flow) {
			continue
		}
		undecoded = append(undecoded, i)
		messages, _ = entries[i].AppendBinary(messages)
		if flow.Raw != "" {
			// add-flows would refuse the hexadecimal, so the line is a comment unless it gets decoded.
			flow.Raw = "# " + flow.Raw
		}
	}
	if len(undecoded) == 0 {
		return
	}

	output, _ := withTimeout(n.ctx, func(ctx context.Context) ([]byte, error) {
		cmd := exec.CommandContext(ctx, "ovs-ofctl", "ofp-parse", "-")
		cmd.Stdin = bytes.NewReader(messages)
		return cmd.Output()
	})
	decoded := ofctlFlowMod.FindAllStringSubmatch(string(output), -1)
	if len(decoded) != len(undecoded) {
		return
	}
	for position, i := range undecoded {
		flow := &described[i]
		flow.Match = decoded[position][1]
		flow.Actions = decoded[position][2]
		if flow.Raw != "" {
			flow.Raw = rawText(entries[i].Flow, flow.Match, flow.Actions)
		}
	}
}

// hasUnnamedParts reports whether a flow that the agent has not written has a part that package openflow prints in hexadecimal.
func hasUnnamedParts(flow Flow) bool {
	if flow.Kind != KindForeign && flow.Kind != KindOperator && flow.Kind != KindLearned {
		return false
	}
	text := flow.Match + flow.Actions
	return strings.Contains(text, "unknown(") || strings.Contains(text, "field_")
}

// rawText returns a flow in the syntax of ovs-ofctl add-flows, with the given text as its match and its actions.
func rawText(flow openflow.Flow, match, actions string) string {
	// With those two left out, a flow prints as its cookie, table, priority and timeouts, and a drop.
	flow.Match = openflow.Match{}
	flow.Instructions = openflow.Instructions{}
	text := strings.TrimSuffix(flow.String(), " actions=drop")
	text = strings.TrimSuffix(text+","+match, ",")
	return text + " actions=" + actions
}
