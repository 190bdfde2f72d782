package cli

import (
	"cmp"
	"fmt"
	"net/netip"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// printAll prints a trace as text, and then which pods stood in for its ends.
func (t *tracer) printAll(result traceResult) {
	t.print(result, "")
	if len(t.choices) > 0 {
		t.out.line(none, "")
	}
	for _, choice := range t.choices {
		t.out.line(none, "%s", choice)
	}
}

// print prints a trace as text: the verdict after a prefix, then the notes, and then the steps.
func (t *tracer) print(result traceResult, prefix string) {
	c := green
	if result.Outcome == inspect.Dropped {
		c = red
	}
	t.out.line(c, "%s%s", prefix, result.Verdict)
	// The legs of the backend that a switch has chosen are printed with that backend.
	if len(result.Backends) == 0 || result.translation() == nil {
		t.printLegs(result)
	}
	for _, backend := range result.Backends {
		t.out.line(none, "")
		t.print(backend, fmt.Sprintf("Backend %s: ", backend.Destination))
	}
}

func (t *tracer) printLegs(result traceResult) {
	t.printPaths("request", result.Request)
	t.printPaths("reply", result.Reply)
	for _, leg := range result.Request {
		for _, note := range leg.Notes {
			t.out.line(none, "  on %s, %s", leg.Node, note)
		}
	}
	for _, leg := range result.Request {
		t.printLeg("Request", leg, result.Source, result.Destination)
	}
	for _, leg := range result.Reply {
		t.printLeg("Reply", leg, result.Destination, result.Source)
	}
}

// printPaths says how a packet goes from node to node, and how large it may be.
func (t *tracer) printPaths(packet string, legs []inspect.Leg) {
	for _, leg := range legs {
		if leg.Outcome == inspect.Tunnelled {
			way := inspect.DescribePath(leg.Crossing.Via)
			t.out.line(none, "  the %s goes from %s to %s by %s", packet, leg.Node, leg.To, way)
		}
		if leg.MTU != 0 {
			t.out.line(none, "  on %s, a %s of over %d bytes is fragmented, or answered as too big", leg.Node, packet, leg.MTU)
		}
	}
}

func (t *tracer) printLeg(title string, leg inspect.Leg, source, destination netip.AddrPort) {
	var rows [][]string
	for _, step := range leg.Steps {
		row := []string{step.Table, step.Owner}
		if t.format == formatWide {
			row = append(row, cmp.Or(step.Match, "*"))
		}
		row = append(row, step.Actions)
		rows = append(rows, row)
	}
	called := destination.String()
	if translation := leg.Translation; translation != nil && translation.Backend.IsValid() {
		called = fmt.Sprintf("%s, translated to %s", translation.Frontend, translation.Backend)
	}
	t.out.line(none, "")
	t.out.line(bold, "%s on %s: %s %s > %s", title, leg.Node, t.protocol, source, called)
	t.out.table("  ", rows, nil)
}
