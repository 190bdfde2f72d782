package cluster

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gaissmai/bart"

	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

// CheckFile returns the nodes of a nodes file, and every fault for which an agent with some settings
// refuses the file or leaves a node out. If self is not "", the file must list that node.
func CheckFile(data []byte, self string, settings config.Settings) ([]Node, yamlfile.Faults) {
	entries, faults := parseEntries(data, self)
	c := checker{
		view:     &View{subnets: new(bart.Table[*Member]), addresses: new(bart.Table[*Member])},
		settings: settings,
	}
	for _, e := range entries {
		for _, flaw := range c.add(e.Node) {
			// What follows from a value that could not be read is no news.
			if !flaw.subnet.IsValid() && slices.Contains(e.refused, flaw.key) {
				continue
			}
			problem := fmt.Sprintf("node %q: %v", e.Name, flaw.err)
			faults = append(faults, yamlfile.Fault{Line: e.lineOf(flaw), Problem: problem, Hint: flaw.hint})
		}
	}
	return nodesOf(entries), faults.Sorted()
}

// checker judges nodes, the oldest first. Unlike an agent, it goes on after a node's first flaw, and is no node itself.
type checker struct {
	// view has only its indexes.
	view     *View
	settings config.Settings
	// first is the first node that has a usable address.
	first Node
}

// add returns all flaws of the next node.
func (c *checker) add(n Node) []flaw {
	m := &Member{Node: n}
	own := RulesOf(c.settings, nil).flaws(n, Node{})
	conflicts := c.view.conflicts(m)
	flaws := slices.Concat(own, conflicts, c.addressFlaws(n), c.mtuFlaws(n))

	// A subnet that is far too wide would overlap all later ones, so only the sound ones are claimed.
	m.Subnets = slices.DeleteFunc(slices.Clone(n.Subnets), func(subnet netip.Prefix) bool {
		return slices.ContainsFunc(conflicts, func(f flaw) bool { return f.subnet == subnet }) || c.isTooWide(subnet)
	})
	m.ownsSubnets = true
	c.view.addToIndexes(m)
	return flaws
}

func (c *checker) isTooWide(subnet netip.Prefix) bool {
	widest, _ := RulesOf(c.settings, nil).widest(subnet)
	return subnet.Bits() < widest
}

// addressFlaws returns why some older node cannot tunnel to a node.
func (c *checker) addressFlaws(n Node) []flaw {
	if !n.Underlay.IsGlobalUnicast() {
		return nil
	}
	if !c.first.Underlay.IsValid() {
		c.first = n
		return nil
	}
	if twin, found := c.view.addresses.Lookup(n.Underlay); found {
		return unreachable(n, twin.Node)
	}
	return unreachable(n, c.first)
}

// mtuFlaws returns why the mtu setting keeps a node's own agent from serving pods.
func (c *checker) mtuFlaws(n Node) []flaw {
	var flaws []flaw
	for _, subnet := range n.Subnets {
		if subnet.Addr().Is6() && c.settings.TooSmallForIPv6() {
			problem := fmt.Sprintf("needs an MTU of at least %d, but mtu is %d", config.MinIPv6MTU, c.settings.MTU)
			flaws = append(flaws, subnetFlaw(subnet, problem, "raise mtu in the settings, or do without IPv6"))
		}
	}
	return flaws
}

// lineOf returns the line of the value that a flaw is about, or else the entry's first.
func (e entry) lineOf(f flaw) int {
	if f.key == keyAddress {
		return cmp.Or(e.addressLine, e.line)
	}
	for _, listed := range e.subnetLines {
		if listed.subnet == f.subnet || !f.subnet.IsValid() {
			return listed.line
		}
	}
	return e.line
}
