package inspect

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/plait-net/plait/flows"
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

func (h hit) ofService() bool { return flows.KindOf(h.cookie) == flows.KindService }

func (h hit) ofTiers() bool { return ofTiers(h.cookie) }

func (h hit) ofTierRule() bool {
	_, isRule := flows.TierRuleOf(h.cookie)
	return isRule
}

func (h hit) onlyCopies() bool { return flows.OnlyCopies(h.table, h.cookie) }

func (h hit) copiesToAgent() bool { return flows.KindOf(h.cookie) == flows.KindCopy }

// sets returns the value that the flow gives to any of some fields, or "".
func (h hit) sets(fields ...string) string {
	for _, action := range h.actions {
		assignment, isSet := strings.CutPrefix(action, "set_field:")
		value, field, _ := strings.Cut(assignment, "->")
		if isSet && slices.Contains(fields, field) {
			return value
		}
	}
	return ""
}

// tracksAnew reports whether the flow forgets the packet's connection, and has conntrack find another.
func (h hit) tracksAnew() bool {
	i := slices.Index(h.actions, "ct_clear")
	return i >= 0 && i+1 < len(h.actions) && strings.HasPrefix(h.actions[i+1], "ct(")
}

// The lines of ofproto/trace's output that matter, without their indentation.
var (
	// lookupLine starts a table. Its groups are the table, then either "No match" or the flow's match and cookie.
	lookupLine = regexp.MustCompile(`^(\d+)\. (?:(No match.*)|(?:(.*), )?priority \d+(?:, cookie (0x[0-9a-f]+))?)$`)
	// outputPortLine follows an output to a register, and gives the port that it held.
	outputPortLine = regexp.MustCompile(`^-> output port is (\d+)`)
)

// indent sets off a flow's actions. It also sets off the lookup of a resubmit that further actions follow.
const indent = "    "

// parseTrace reads the output of ofproto/trace. It keeps the passes through Plait's bridge, and skips those through others.
func parseTrace(text string) []hit {
	var hits []hit
	// outer is the index of the last hit that is not indented.
	outer := -1
	inPlaitBridge := false
	for line := range strings.SplitSeq(text, "\n") {
		if rest, found := strings.CutPrefix(strings.TrimSpace(line), `bridge("`); found {
			inPlaitBridge = rest == api.Bridge+`")`
			continue
		}
		if !inPlaitBridge {
			continue
		}
		text := strings.TrimLeft(line, " ")
		depth := (len(line) - len(text)) / len(indent)
		h, isLookup := parseLookup(text)
		switch last := len(hits) - 1; {
		case isLookup:
			hits = append(hits, h)
			if depth == 0 {
				outer = last + 1
			}
		case depth == 1 && outer >= 0:
			hits[outer].readDetail(text)
		case depth > 1 && last > outer:
			hits[last].readDetail(text)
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
	switch action := line; {
	case action == "", strings.HasPrefix(action, "->"), strings.HasPrefix(action, ">>"):
		// These are the tracer's remarks.
	case strings.HasPrefix(action, "thaw"), strings.HasPrefix(action, "Resuming"):
		// These announce the pass after conntrack, and are not actions.
	case action == "nat", strings.HasPrefix(action, "nat("), strings.HasSuffix(action, "->ct_mark"):
		// These repeat a part of the ct action before them.
	case action == "drop" && len(h.actions) > 0:
		// The tracer adds a drop of its own to a pass that conntrack continues.
	default:
		h.actions = append(h.actions, action)
	}
}
