package inspect

import (
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"

	"github.com/plait-net/plait/ovs/openflow"
)

// differences returns the flows that the switch should not have, and then those that it lacks.
// described has the text of each entry.
func (n *node) differences(entries []openflow.Entry, described []Flow, g *glossary) ([]Flow, error) {
	// The agent gives its flows as sorted text, which stays comparable across releases.
	wanted, err := withTimeout(n.ctx, n.agent.Flows)
	if err != nil {
		return nil, fmt.Errorf("a diff needs the agent: %w", err)
	}

	var diff []Flow
	installed := make(map[string]bool, len(entries))
	for i, entry := range entries {
		text := entry.String()
		installed[text] = true
		flow := described[i]
		_, isWanted := slices.BinarySearch(wanted, text)
		if !isWanted && flow.Kind != KindOperator && flow.Kind != KindLearned {
			flow.Change = Unwanted
			diff = append(diff, flow)
		}
	}
	for _, text := range wanted {
		if !installed[text] {
			diff = append(diff, g.describeMissing(text))
		}
	}
	return diff, nil
}

// agentFlow matches a flow in the agent's answer. Its groups are the cookie, table, priority, match and actions.
var agentFlow = regexp.MustCompile(`^cookie=(\w+),table=(\d+),priority=(\d+),?(\S*) actions=(.*)$`)

// describeMissing describes a flow that the switch lacks, of which there is only the agent's text.
func (g *glossary) describeMissing(text string) Flow {
	groups := agentFlow.FindStringSubmatch(text)
	if groups == nil {
		return Flow{Match: text, Raw: text, Change: Missing}
	}
	cookie, _ := strconv.ParseUint(groups[1], 0, 64)
	table, _ := strconv.Atoi(groups[2])
	priority, _ := strconv.Atoi(groups[3])
	kind, owner := g.owner(openflow.Cookie(cookie))
	flow := Flow{
		Table:    g.Table(openflow.Table(table)),
		Priority: priority,
		Match:    groups[4],
		Actions:  groups[5],
		Kind:     kind,
		Owner:    owner,
		Cookie:   groups[1],
		Raw:      text,
		Change:   Missing,
	}
	g.namePolicies(&flow, policyFlow{
		table:        openflow.Table(table),
		cookie:       openflow.Cookie(cookie),
		conjunctions: conjunctionsIn(flow.Actions),
		addresses:    addressesIn(flow.Match),
	})
	return flow
}

// The parts of a flow's text that hold the id of a conjunction, and an IP address.
var (
	conjunctionAction = regexp.MustCompile(`\bconjunction\((\d+),`)
	addressTerm       = regexp.MustCompile(`\bip(?:v6)?_(?:src|dst)=([0-9a-f.:]+)`)
)

func conjunctionsIn(actions string) []uint32 {
	var ids []uint32
	for _, groups := range conjunctionAction.FindAllStringSubmatch(actions, -1) {
		id, _ := strconv.ParseUint(groups[1], 10, 32)
		ids = append(ids, uint32(id))
	}
	return ids
}

func addressesIn(match string) []netip.Addr {
	var addresses []netip.Addr
	for _, groups := range addressTerm.FindAllStringSubmatch(match, -1) {
		address, _ := netip.ParseAddr(groups[1])
		addresses = append(addresses, address)
	}
	return addresses
}
