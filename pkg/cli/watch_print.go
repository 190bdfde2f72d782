package cli

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
)

var verdictColours = map[api.Verdict]colour{api.VerdictDropped: red, api.VerdictAudited: yellow}

func (w *watchOptions) printEvent(e api.Event) {
	if w.format.structured() {
		w.printRecord(e)
		return
	}
	wide := w.format == formatWide
	// The address of a spoofed packet is not its sender's.
	source := partyText(e.Source, wide || e.Reason == "spoofed")
	parts := []string{source + " -> " + partyText(e.Destination, wide)}
	if e.Protocol != "" {
		parts = append(parts, protocolText(e.Call, wide))
	}
	if e.Service != "" && e.Destination.Kind != api.PartyService {
		parts = append(parts, fmt.Sprintf("via Service %s:%d", e.Service, e.Frontend.Port()))
	}
	if e.Count > 1 {
		parts = append(parts, packetsText(e))
	}
	if e.Reason != "" {
		parts = append(parts, reasonText(e))
	}
	if len(e.Decisions) > 0 {
		parts = append(parts, decisionsText(e.Decisions))
	}
	w.out.line(verdictColours[e.Verdict], "%s  %s  %-9s  %s", clock(e.Time), e.Node, e.Verdict, strings.Join(parts, "  "))
}

func (w *watchOptions) printGap(gap api.Gap) {
	if w.format.structured() {
		w.printRecord(gap)
		return
	}
	text := gap.Cause
	switch {
	case gap.LeftOut > 0 && gap.Sender != api.Party{}:
		text = fmt.Sprintf("%d from %s left out: %s", gap.LeftOut, partyText(gap.Sender, false), gap.Cause)
	case gap.LeftOut > 0:
		text = fmt.Sprintf("%d left out: %s", gap.LeftOut, gap.Cause)
	}
	w.out.line(yellow, "# %s  %s  %s", clock(gap.Time), cmp.Or(gap.Node, "this node"), text)
}

// joinGaps takes gaps in the order of time. Of those that have one cause and no count, it keeps the last, with all nodes.
func joinGaps(gaps []api.Gap) (joined []api.Gap) {
	nodes := map[string][]string{}
	last := map[string]int{}
	for i, gap := range gaps {
		if gap.LeftOut == 0 {
			nodes[gap.Cause] = append(nodes[gap.Cause], gap.Node)
			last[gap.Cause] = i
		}
	}
	for i, gap := range gaps {
		switch {
		case gap.LeftOut > 0:
			joined = append(joined, gap)
		case last[gap.Cause] == i:
			slices.Sort(nodes[gap.Cause])
			gap.Node = abridge(slices.Compact(nodes[gap.Cause]))
			joined = append(joined, gap)
		}
	}
	return joined
}

// printRecord prints one line of JSON, or one document of YAML. Flush reports a failed write.
func (w *watchOptions) printRecord(record any) {
	if w.format == formatYAML {
		w.out.write(none, "---")
		_ = w.emit(record, nil) // events and gaps are plain data, which always encodes
		return
	}
	data, _ := json.Marshal(record)
	w.out.write(none, string(escapeUnprintable(data)))
}

// clock gives the date too, unless that is today.
func clock(t time.Time) string {
	t = t.Local()
	if t.Format(time.DateOnly) == time.Now().Format(time.DateOnly) {
		return t.Format(time.TimeOnly)
	}
	return t.Format(time.DateTime)
}

// partyText gives the address if there is no name, or if it is asked for.
func partyText(p api.Party, withAddress bool) string {
	name := p.Name
	switch {
	case p.Kind == api.PartyNode:
		name = "node " + p.Name
	case p.Kind == api.PartyService:
		name = "Service " + p.Name
	case p.Kind == api.PartyPod && p.Name == "" && p.Address.IsValid():
		return fmt.Sprintf("%s on %s", p.Address, p.Node)
	}
	switch {
	case !p.Address.IsValid():
		return cmp.Or(name, "?")
	case name == "":
		return p.Address.String()
	case withAddress:
		return fmt.Sprintf("%s (%s)", name, p.Address)
	}
	return name
}

func protocolText(c api.Call, withSourcePort bool) string {
	switch {
	case c.Destination.Port == 0:
		return c.Protocol
	case withSourcePort:
		return fmt.Sprintf("%s %d from port %d", c.Protocol, c.Destination.Port, c.Source.Port)
	}
	return fmt.Sprintf("%s %d", c.Protocol, c.Destination.Port)
}

func packetsText(e api.Event) string {
	if e.First.IsZero() {
		return fmt.Sprintf("%d packets", e.Count)
	}
	return fmt.Sprintf("%d packets since %s", e.Count, clock(e.First))
}

func reasonText(e api.Event) string {
	switch {
	case namesItsDenial(e):
		return e.Reason
	case len(e.Policies) == 0:
		return e.Reason + ": " + e.Explanation
	}
	return fmt.Sprintf("%s [%s]: %s", e.Reason, abridge(e.Policies), e.Explanation)
}

// namesItsDenial reports whether an event's decisions say all that its explanation does.
func namesItsDenial(e api.Event) bool {
	direction := flows.Ingress
	if e.Reason == flows.Egress.TierDrop().String() {
		direction = flows.Egress
	}
	denies := func(d api.Decision) bool { return d.Direction == direction.String() && d.Action == flows.Deny.String() }
	return e.Reason == direction.TierDrop().String() && slices.ContainsFunc(e.Decisions, denies)
}

// decisionsText names each direction once, as in "(egress: A; ingress: B, then C)".
func decisionsText(decisions []api.Decision) string {
	var text string
	for i, d := range decisions {
		switch {
		case i == 0:
			text = d.Direction + ": "
		case d.Direction != decisions[i-1].Direction:
			text += "; " + d.Direction + ": "
		default:
			text += ", then "
		}
		text += decisionText(d)
	}
	return "(" + text + ")"
}

func decisionText(d api.Decision) string {
	text := fmt.Sprintf("%s by %s %s", d.Action, d.Tier, cmp.Or(d.Policy, "?"))
	if d.Rule != 0 {
		text += fmt.Sprint(" rule ", d.Rule)
	}
	if d.RuleName != "" {
		text += fmt.Sprintf(" %q", d.RuleName)
	}
	if d.Cause != "" {
		text += ", since " + d.Cause
	}
	return text
}
