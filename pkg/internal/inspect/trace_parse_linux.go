package inspect

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
)

// hit is the lookup of a traced packet in one table.
type hit struct {
	table  openflow.Table
	cookie openflow.Cookie
	// missed is true if no flow matched.
	missed  bool
	match   string
	actions []string
}

// The lines of ofproto/trace's output that matter.
var (
	// lookupLine starts a table. Its groups are the table, then either "No match" or the flow's match and cookie.
	lookupLine = regexp.MustCompile(`^ ?(\d+)\. (?:(No match.*)|(?:(.*), )?priority \d+(?:, cookie (0x[0-9a-f]+))?)$`)
	// actionLine is one action of that flow.
	actionLine = regexp.MustCompile(`^    (\S.*)$`)
	// outputPortLine follows an output to a register, and gives the port that it held.
	outputPortLine = regexp.MustCompile(`^     -> output port is (\d+)`)
)

// parseTrace reads the output of ofproto/trace. It keeps the passes through Plait's bridge, and skips those through others.
func parseTrace(text string) []hit {
	var hits []hit
	inPlaitBridge := false
	for line := range strings.SplitSeq(text, "\n") {
		if rest, found := strings.CutPrefix(strings.TrimSpace(line), `bridge("`); found {
			inPlaitBridge = rest == api.Bridge+`")`
			continue
		}
		if !inPlaitBridge {
			continue
		}
		if h, ok := parseLookup(line); ok {
			hits = append(hits, h)
		} else if len(hits) > 0 {
			hits[len(hits)-1].readDetail(line)
		}
	}
	return hits
}

func parseLookup(line string) (hit, bool) {
	groups := lookupLine.FindStringSubmatch(line)
	if groups == nil {
		return hit{}, false
	}
	table, _ := strconv.ParseUint(groups[1], 10, 8)
	// OVS leaves out a cookie of zero, and zero is what ParseUint then returns.
	cookie, _ := strconv.ParseUint(groups[4], 0, 64)
	return hit{
		table:  openflow.Table(table),
		cookie: openflow.Cookie(cookie),
		missed: groups[2] != "",
		match:  groups[3],
	}, true
}

// readDetail reads a line that follows the hit's lookup.
func (h *hit) readDetail(line string) {
	if groups := outputPortLine.FindStringSubmatch(line); groups != nil {
		if len(h.actions) > 0 {
			h.actions[len(h.actions)-1] = "output:" + groups[1]
		}
		return
	}
	groups := actionLine.FindStringSubmatch(line)
	if groups == nil {
		return
	}
	action := groups[1]
	switch {
	case strings.HasPrefix(action, "thaw"), strings.HasPrefix(action, "Resuming"):
		// These announce the pass after conntrack, and are not actions.
	case action == "drop" && len(h.actions) > 0:
		// The tracer adds a drop of its own to a pass that conntrack continues.
	default:
		h.actions = append(h.actions, action)
	}
}
