package cli

import (
	"fmt"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// checkPrinter prints the doctor's checks as text, and counts them for the summary.
type checkPrinter struct {
	out *printer
	// allNodes is set for a report on the whole cluster, which shows only failures and notes unless it is wide.
	allNodes bool
	wide     bool

	nodes         map[string]bool
	failures      int
	hiddenUnknown int
	shownDetails  map[string]bool
	shownRemedies map[string]bool
	// pairRows is the table of failures between two nodes, which comes last.
	pairRows [][]string
}

func (o *options) printChecks(checks []inspect.Check, allNodes bool) {
	p := &checkPrinter{
		out:           o.out,
		allNodes:      allNodes,
		wide:          o.format == formatWide,
		nodes:         map[string]bool{},
		shownDetails:  map[string]bool{},
		shownRemedies: map[string]bool{},
	}
	for _, check := range checks {
		p.add(check)
	}
	if len(p.pairRows) > 0 {
		o.out.line(red, "Pairs of nodes that fail:")
		o.out.table("  ", p.pairRows, nil)
	}
	p.printSummary()
}

func (p *checkPrinter) add(c inspect.Check) {
	p.nodes[c.Node] = true
	betweenNodes := p.allNodes && c.Peer != ""
	switch {
	case failed(c) && betweenNodes:
		p.addPair(c)
	case failed(c):
		p.printFailure(c)
	case c.Note:
		p.printNote(c)
	case p.allNodes && !p.wide:
		if c.Result == inspect.Unknown {
			p.hiddenUnknown++
		}
	case c.Result == inspect.Pass:
		p.out.line(none, "ok    %-14s %s", p.label(c), c.Detail)
	default:
		p.out.line(yellow, "?     %-14s not checked: %s", p.label(c), c.Detail)
	}
}

func (p *checkPrinter) label(c inspect.Check) string {
	if p.allNodes {
		return c.Node + ": " + c.Name
	}
	return c.Name
}

// addPair adds a failure to the table of pairs. Each remedy appears there once.
func (p *checkPrinter) addPair(c inspect.Check) {
	p.failures++
	p.pairRows = append(p.pairRows, []string{c.Node + " > " + c.Peer, c.Detail})
	if !p.shownRemedies[c.Remedy] {
		p.shownRemedies[c.Remedy] = true
		p.pairRows = append(p.pairRows, []string{"", "remedy: " + c.Remedy})
	}
}

func (p *checkPrinter) printFailure(c inspect.Check) {
	// Every node reports the same conflict of subnets, and once is enough.
	repeated := c.Name == inspect.CheckSubnets && p.shownDetails[c.Detail]
	if p.allNodes && repeated {
		return
	}
	p.failures++
	p.shownDetails[c.Detail] = true
	p.out.line(red, "FAIL  %-14s %s", p.label(c), c.Detail)
	p.out.line(none, "      %-14s remedy: %s", "", c.Remedy)
}

// printNote prints a note that many nodes share for the first of them alone, unless the output is wide.
func (p *checkPrinter) printNote(c inspect.Check) {
	if p.shownDetails[c.Detail] && !p.wide {
		return
	}
	p.shownDetails[c.Detail] = true
	p.out.line(yellow, "note  %-14s %s", p.label(c), c.Detail)
	p.out.line(none, "      %-14s advice: %s", "", c.Remedy)
}

func (p *checkPrinter) printSummary() {
	scope := ""
	if p.allNodes {
		scope = fmt.Sprintf(" on %d nodes", len(p.nodes))
	}
	if p.failures > 0 {
		p.out.line(red, "Faults found%s: %d.", scope, p.failures)
		return
	}
	if p.hiddenUnknown > 0 {
		p.out.line(yellow, "Checks that could not be made: %d. -o wide says why.", p.hiddenUnknown)
	}
	p.out.line(green, "No fault found%s.", scope)
}
