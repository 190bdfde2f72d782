package suggest

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
)

// adminDenial is a node's report that a rule of the Admin tier denies a route. No NetworkPolicy can undo that.
type adminDenial struct {
	node string
	// rule names the rule and its policy.
	rule    string
	audited bool
}

// addAdminDenials takes any event. It leaves out the rules that deny only while the node is unsure.
func (t *Traffic) addAdminDenials(e api.Event) {
	r := routeOf(e.Call)
	for _, d := range e.Decisions {
		if d.Tier != flows.Admin.String() || d.Action != flows.Deny.String() || d.Cause != "" {
			continue
		}
		if t.adminDenials[r] == nil {
			if len(t.adminDenials) >= maxRoutes && t.passes[r] == nil {
				return
			}
			t.adminDenials[r] = map[adminDenial]bool{}
		}
		rule := fmt.Sprintf("%s rule %d of %s", d.Direction, d.Rule, cmp.Or(d.Policy, "a policy that the agent cannot name"))
		t.adminDenials[r][adminDenial{node: e.Node, rule: rule, audited: e.Verdict == api.VerdictAudited}] = true
	}
}

// standingDenials returns those of a route, except where the same node has also allowed it.
func (t *Traffic) standingDenials(r route) []adminDenial {
	var standing []adminDenial
	for denial := range t.adminDenials[r] {
		if p := t.passes[r]; p == nil || !p.allowedOn[denial.node] {
			standing = append(standing, denial)
		}
	}
	return standing
}

// auditsAdminDenial reports whether a route's calls pass only because the Admin tier is not enforced.
func (t *Traffic) auditsAdminDenial(r route) bool {
	return slices.ContainsFunc(t.standingDenials(r), func(denial adminDenial) bool { return denial.audited })
}
