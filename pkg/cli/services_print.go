package cli

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/api"
)

const (
	// itemsInCell is how many endpoints or source ranges a row of the list names.
	itemsInCell = 2
	// itemsInLine and linesOfItems shape a list in the report on one Service. The second does not limit wide output.
	itemsInLine  = 4
	linesOfItems = 8
)

// printServices prints a row for each frontend, and one for each Service that has none.
func (o *options) printServices(services []api.Service) {
	var rows [][]string
	for _, s := range services {
		if len(s.Frontends) == 0 {
			rows = append(rows, []string{s.Name, "-", "-", "-", "-", cmp.Or(s.Problem, "not served here")})
		}
		for _, frontend := range s.Frontends {
			rows = append(rows, []string{
				s.Name,
				frontend.Kind,
				describeFrontend(frontend),
				inCell(sortedEndpoints(frontend.Backends)),
				cmp.Or(strings.Join(frontendOptions(s, frontend), "; "), "-"),
				cmp.Or(s.Problem, backendsProblem(frontend.Backends), stateOK),
			})
		}
	}
	o.printList([]string{"NAME", "KIND", "FRONTEND", "ENDPOINTS", "OPTIONS", "STATE"}, rows)
}

func describeFrontend(frontend api.Frontend) string {
	return fmt.Sprintf("%s/%s", frontend.Address, frontend.Protocol)
}

func sortedEndpoints(backends api.Backends) []netip.AddrPort {
	return slices.SortedFunc(slices.Values(backends.Endpoints), netip.AddrPort.Compare)
}

// inCell names the first few items, and counts the rest.
func inCell[T any](items []T) string {
	text := cmp.Or(commaSeparated(firstN(items, itemsInCell)), "-")
	if len(items) > itemsInCell {
		text += fmt.Sprintf(" +%d", len(items)-itemsInCell)
	}
	return text
}

func frontendOptions(s api.Service, frontend api.Frontend) []string {
	var options []string
	if s.AffinitySeconds != 0 {
		options = append(options, fmt.Sprintf("affinity %ds", s.AffinitySeconds))
	}
	if len(frontend.SourceRanges) > 0 {
		options = append(options, "only from "+inCell(frontend.SourceRanges))
	}
	switch outside := frontend.Outside; {
	case outside == nil:
	case outside.Drop:
		options = append(options, "outside: dropped")
	default:
		options = append(options, fmt.Sprintf("outside: %d local", len(outside.Endpoints)))
	}
	return options
}

// backendsProblem says what happens to calls if there is no endpoint, and is "" otherwise.
func backendsProblem(backends api.Backends) string {
	switch {
	case backends.Drop:
		return "dropped: only other nodes have endpoints"
	case len(backends.Endpoints) == 0:
		return "refused: no ready endpoint"
	}
	return ""
}

// printService prints all that is known of one Service.
func (o *options) printService(s api.Service) {
	o.out.line(bold, "%s", s.Name)
	if s.Problem != "" {
		o.out.line(yellow, "  %s", s.Problem)
	} else if len(s.Frontends) == 0 {
		o.out.line(yellow, "  it is not served here")
	}
	if s.AffinitySeconds != 0 {
		o.out.line(none, "  a client sticks to its endpoint for %d seconds", s.AffinitySeconds)
	}
	if s.HealthPort != 0 {
		o.out.line(none, "  load balancers check its health on port %d", s.HealthPort)
	}
	for _, frontend := range s.Frontends {
		title := frontend.Kind + " " + describeFrontend(frontend)
		if frontend.PortName != "" {
			title += ", port " + frontend.PortName
		}
		rows := o.backendRows("Endpoints", frontend.Backends)
		if frontend.Outside != nil {
			rows = append(rows, o.backendRows("From outside", *frontend.Outside)...)
		}
		rows = append(rows, itemRows("Only from", frontend.SourceRanges, o.format)...)
		o.out.line(none, "")
		o.out.line(bold, "%s", title)
		o.out.table("  ", rows, nil)
	}
}

func (o *options) backendRows(label string, backends api.Backends) [][]string {
	if problem := backendsProblem(backends); problem != "" {
		return [][]string{{label, problem}}
	}
	return itemRows(label, sortedEndpoints(backends), o.format)
}

// itemRows spreads a list over rows, of which the first has a label.
func itemRows[T any](label string, items []T, f format) [][]string {
	shown := items
	if f != formatWide {
		shown = firstN(items, itemsInLine*linesOfItems)
	}
	var rows [][]string
	for line := range slices.Chunk(shown, itemsInLine) {
		rows = append(rows, []string{label, strings.ReplaceAll(commaSeparated(line), ",", "  ")})
		label = ""
	}
	if hidden := len(items) - len(shown); hidden > 0 {
		rows = append(rows, []string{"", fmt.Sprintf("and %d more; -o wide lists all", hidden)})
	}
	return rows
}
