package flannel

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// ruleSet is what flannel keeps in one table of iptables.
type ruleSet struct {
	table string
	// builtIn has a jump to own. With older releases it has the rules themselves.
	builtIn, own string
	// comment is that of each rule.
	comment string
}

var ruleSets = []ruleSet{
	{table: "nat", builtIn: "POSTROUTING", own: "FLANNEL-POSTRTG", comment: "flanneld masq"},
	{table: "filter", builtIn: "FORWARD", own: "FLANNEL-FWD", comment: "flanneld forward"},
}

// removeIPTablesRules only warns of a table that it cannot read: the kernel may lack it, and then flannel has not used it.
func removeIPTablesRules(out *keep.Outcome) error {
	for _, set := range ruleSets {
		backends, err := host.OpenIPTables(set.table)
		if err != nil {
			out.Warn("cannot look for flannel's rules: %v", err)
		}
		for _, ipt := range backends {
			listing, err := ipt.List(set.table, set.builtIn)
			if err != nil {
				out.Warn("cannot look for flannel's rules: %v", err)
				continue
			}
			if err := set.remove(ipt, listing, out); err != nil {
				return fmt.Errorf("delete flannel's rules from table %s of %s: %w", set.table, ipt.Program, err)
			}
		}
	}
	return nil
}

// remove takes the listing of the built-in chain.
func (s ruleSet) remove(ipt host.IPTables, listing []string, out *keep.Outcome) error {
	rules := s.rulesIn(listing)
	for _, rule := range rules {
		if err := ipt.Delete(s.table, s.builtIn, rule...); err != nil {
			return err
		}
	}
	if len(rules) > 0 {
		out.Changed("deleted flannel's rules from the %s chain of %s", s.builtIn, ipt.Program)
	}

	exists, err := ipt.ChainExists(s.table, s.own)
	if err != nil || !exists {
		return err
	}
	if err := ipt.ClearChain(s.table, s.own); err != nil {
		return err
	}
	// This fails while someone else's rule leads there. The empty chain does no harm.
	if err := ipt.DeleteChain(s.table, s.own); err != nil {
		out.Warn("flannel's chain %s is empty, but cannot be deleted: %v", s.own, err)
		return nil
	}
	out.Changed("deleted flannel's chain %s of %s", s.own, ipt.Program)
	return nil
}

// rulesIn returns the arguments, after the chain's name, of flannel's rules in a listing.
func (s ruleSet) rulesIn(listing []string) [][]string {
	var rules [][]string
	for _, line := range listing {
		rule, isRule := strings.CutPrefix(line, "-A "+s.builtIn+" ")
		args := splitRule(rule)
		option := slices.Index(args, "--comment")
		if isRule && option >= 0 && option+1 < len(args) && args[option+1] == s.comment {
			rules = append(rules, args)
		}
	}
	return rules
}

// argument matches one as "iptables -S" prints it: in double quotes if it has a space.
var argument = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|\S+`)

// splitRule leaves escapes as they are. flannel's rules have none.
func splitRule(rule string) []string {
	args := argument.FindAllString(rule, -1)
	for i, arg := range args {
		args[i] = strings.Trim(arg, `"`)
	}
	return args
}
