package host

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/internal/keep"
)

// bypassTable holds a copy of the routes to pods, on a host whose policy rules would otherwise
// send the host's own packets past the main table, as "from NODE_ADDRESS lookup 101" does. A rule of
// Plait's has it looked up ahead of those. It holds nothing else, so all other traffic goes on as before.
const bypassTable = 28780

// keepBypass keeps that table and its rule in each family that needs them, and in no other.
func keepBypass(t *routeTable, subnets, taken []netip.Prefix, out *keep.Outcome) error {
	var families []policyRules
	var routed netipx.IPSetBuilder
	for _, own := range t.Own {
		rules, err := readRules(t.handle, family(own.Addr()))
		if err != nil {
			return err
		}
		families = append(families, rules)
		for _, subnet := range subnets {
			if rules.diverts && family(subnet.Addr()) == rules.family {
				routed.AddPrefix(subnet)
			}
		}
	}
	for _, prefix := range taken {
		routed.RemovePrefix(prefix)
	}
	set, err := routed.IPSet()
	if err != nil {
		return err
	}
	if err := t.sync(set.Prefixes(), out); err != nil {
		return err
	}
	for _, rules := range families {
		if err := rules.sync(t.handle, out); err != nil {
			return err
		}
	}
	return nil
}

// policyRules is what matters about the policy rules of one family.
type policyRules struct {
	family int
	// diverts is true if a rule may send the host's packets to another table. first is the priority of the first that does.
	diverts bool
	first   int
	// ours has the priorities of Plait's rules.
	ours []int
}

func readRules(handle *netlink.Handle, family int) (policyRules, error) {
	found := policyRules{family: family}
	rules, err := whole(func() ([]netlink.Rule, error) { return handle.RuleList(family) })
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return found, nil // a kernel without policy routing
	}
	if err != nil {
		return found, fmt.Errorf("read the policy rules: %w", err)
	}
	// Only the rules between the local table's and the main one's count. Ahead of the local table,
	// Plait's rule would send the gateway's own address into the switch.
	pastLocal, pastMain := false, false
	for _, rule := range rules {
		switch {
		case rule.Table == bypassTable:
			found.ours = append(found.ours, max(rule.Priority, 0))
		case rule.Table == unix.RT_TABLE_LOCAL:
			pastLocal = true
		case rule.Table == unix.RT_TABLE_MAIN:
			pastMain = pastMain || takesAllPackets(rule)
		case pastLocal && !pastMain && !found.diverts && takesHostPackets(rule):
			found.diverts = true
			found.first = rule.Priority
		}
	}
	return found, nil
}

// takesHostPackets reports whether a rule looks up a table for the host's packets, wherever they go.
// A rule for a destination, a mark or a link was written with those in mind, and is left to decide.
func takesHostPackets(rule netlink.Rule) bool {
	forMark := rule.Mark != 0 && !rule.Invert
	forLink := rule.OifName != "" || rule.IifName != "" && rule.IifName != "lo"
	return rule.Table != unix.RT_TABLE_UNSPEC && rule.Dst == nil && !forMark && !forLink
}

func takesAllPackets(rule netlink.Rule) bool {
	return takesHostPackets(rule) && rule.Src == nil && rule.Mark == 0 && rule.IifName == "" && rule.SuppressPrefixlen < 0
}

// sync puts Plait's rule right ahead of the first that diverts, and then removes it from any other place.
func (r policyRules) sync(handle *netlink.Handle, out *keep.Outcome) error {
	priority := max(r.first-1, 0)
	if r.diverts && !slices.Contains(r.ours, priority) {
		if err := handle.RuleAdd(bypassRule(r.family, priority)); err != nil {
			return fmt.Errorf("add the policy rule for table %d: %w", bypassTable, err)
		}
		out.Changed("added the policy rule %d, for table %d", priority, bypassTable)
	}
	for _, old := range r.ours {
		if r.diverts && old == priority {
			continue
		}
		if err := handle.RuleDel(bypassRule(r.family, old)); err != nil && !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("remove the policy rule for table %d: %w", bypassTable, err)
		}
		out.Changed("removed the policy rule %d, for table %d", old, bypassTable)
	}
	return nil
}

func bypassRule(family, priority int) *netlink.Rule {
	rule := netlink.NewRule()
	rule.Family = family
	rule.Priority = priority
	rule.Table = bypassTable
	return rule
}

// RemovePolicyRules deletes Plait's policy rules. Its routes go with the gateway.
func RemovePolicyRules() (failures error) {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer handle.Close()
	for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
		rules, err := readRules(handle, family)
		rules.diverts = false
		failures = errors.Join(failures, err, rules.sync(handle, new(keep.Outcome)))
	}
	return failures
}
