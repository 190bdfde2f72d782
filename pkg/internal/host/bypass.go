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
// send the host's own packets past the main table, as "from NODE_ADDRESS lookup 101" does. Plait adds
// a rule for this table ahead of such rules. The table holds nothing else, so other traffic is routed as before.
const bypassTable = 28780

// keepBypass keeps that table and its rule in each family that needs them, and in no other.
// The table leaves out the prefixes that foreign routes have taken.
func keepBypass(handle *netlink.Handle, table *routeTable, subnets, taken []netip.Prefix, out *keep.Outcome) error {
	var families []policyRules
	var needed []netip.Prefix
	for _, own := range table.Own {
		rules, err := readRules(handle, family(own.Addr()))
		if err != nil {
			return err
		}
		families = append(families, rules)
		if rules.diverts {
			needed = append(needed, inFamily(subnets, rules.family)...)
		}
	}
	routes, err := subtract(needed, taken)
	if err != nil {
		return err
	}
	if err := table.sync(table.withLimited(routes, taken), out); err != nil {
		return err
	}
	for _, rules := range families {
		if err := rules.sync(handle, out); err != nil {
			return err
		}
	}
	return nil
}

func inFamily(prefixes []netip.Prefix, wanted int) []netip.Prefix {
	var matching []netip.Prefix
	for _, prefix := range prefixes {
		if family(prefix.Addr()) == wanted {
			matching = append(matching, prefix)
		}
	}
	return matching
}

// subtract returns the fewest prefixes that cover the addresses of from, except for those of removed.
func subtract(from, removed []netip.Prefix) ([]netip.Prefix, error) {
	var builder netipx.IPSetBuilder
	for _, prefix := range from {
		builder.AddPrefix(prefix)
	}
	for _, prefix := range removed {
		builder.RemovePrefix(prefix)
	}
	set, err := builder.IPSet()
	if err != nil {
		return nil, err
	}
	return set.Prefixes(), nil
}

// policyRules is what matters about the policy rules of one family.
type policyRules struct {
	family int
	// diverts is true if a rule may send the host's packets to another table than the main one.
	diverts bool
	// divertPriority is the priority of the first rule that does.
	divertPriority int
	// ours has the priorities of Plait's rules.
	ours []int
}

func readRules(handle *netlink.Handle, family int) (policyRules, error) {
	found := policyRules{family: family}
	rules, err := retryDump(func() ([]netlink.Rule, error) { return handle.RuleList(family) })
	if errors.Is(err, unix.EAFNOSUPPORT) || errors.Is(err, unix.EOPNOTSUPP) {
		return found, nil // a kernel without policy routing
	}
	if err != nil {
		return found, fmt.Errorf("read the policy rules: %w", err)
	}
	// Only the rules between the local table's and the main one's count. Ahead of the local table,
	// Plait's rule would send the gateway's own address into the switch.
	pastLocal := false
	pastMain := false
	for _, rule := range rules {
		switch {
		case rule.Table == bypassTable:
			priority := max(rule.Priority, 0) // the library gives -1 for a rule without one
			found.ours = append(found.ours, priority)
		case rule.Table == unix.RT_TABLE_LOCAL:
			pastLocal = true
		case rule.Table == unix.RT_TABLE_MAIN:
			if takesAllPackets(rule) {
				pastMain = true
			}
		case pastLocal && !pastMain:
			if !found.diverts && takesHostPackets(rule) {
				found.diverts = true
				found.divertPriority = rule.Priority
			}
		}
	}
	return found, nil
}

// takesHostPackets reports whether a rule looks up a table for the host's packets, wherever they go.
// A rule for a destination, a mark or a link was written with those in mind, and is left to decide.
func takesHostPackets(rule netlink.Rule) bool {
	if rule.Table == unix.RT_TABLE_UNSPEC {
		return false
	}
	forDestination := rule.Dst != nil
	forMark := rule.Mark != 0 && !rule.Invert
	forInLink := rule.IifName != "" && rule.IifName != "lo" // "lo" stands for the host's own packets
	forOutLink := rule.OifName != ""
	return !forDestination && !forMark && !forInLink && !forOutLink
}

func takesAllPackets(rule netlink.Rule) bool {
	hasSelector := rule.Src != nil || rule.Mark != 0 || rule.IifName != ""
	suppressesRoutes := rule.SuppressPrefixlen >= 0
	return takesHostPackets(rule) && !hasSelector && !suppressesRoutes
}

// sync puts Plait's rule right ahead of the first that diverts, and then removes it from any other place.
func (r policyRules) sync(handle *netlink.Handle, out *keep.Outcome) error {
	priority := max(r.divertPriority-1, 0)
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
func RemovePolicyRules() error {
	handle, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer handle.Close()
	var errs []error
	for _, family := range []int{unix.AF_INET, unix.AF_INET6} {
		rules, readErr := readRules(handle, family)
		rules.diverts = false // so that sync keeps no rule
		syncErr := rules.sync(handle, new(keep.Outcome))
		errs = append(errs, readErr, syncErr)
	}
	return errors.Join(errs...)
}
