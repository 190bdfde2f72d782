package cluster

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/gaissmai/bart"
)

// Settle applies the recorded events. It reports false until the first whole
// list has arrived, since a partial one says nothing about the other nodes.
func (v *View) Settle(rules Rules) (Update, bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if !v.loaded {
		return Update{}, false
	}
	update := Update{Since: v.pendingSince, Routes: make([]Route, 0, len(v.pending))}

	// Most events affect no other node. Those are applied one by one, at the same cost in any size of cluster.
	incremental := !v.affectsAllNodes(rules)
	v.rules = rules
	v.removeOutdated(&update)
	for name, m := range v.pending {
		if m == nil {
			continue
		}
		v.members[name] = m
		if incremental && v.overlapsOthers(m) {
			incremental = false
		}
		if incremental {
			v.evaluate(m, &update)
		}
	}
	if !incremental {
		v.evaluateAll(&update)
	}

	if !incremental || len(v.pending) > 0 {
		v.version++
	}
	update.Version = v.version
	v.pending = map[string]*Member{}
	v.pendingSince = time.Time{}
	return update, true
}

// affectsAllNodes reports whether the rules or the pending events could change the result for any node.
func (v *View) affectsAllNodes(rules Rules) bool {
	isFirstSettle := v.subnets == nil
	_, selfChanged := v.pending[v.self]
	if isFirstSettle || selfChanged || !rules.equal(v.rules) {
		return true
	}
	if v.contested == 0 {
		return false
	}
	// A member that changes or leaves may free what another has lost to it.
	for name := range v.pending {
		if v.members[name] != nil {
			return true
		}
	}
	return false
}

// removeOutdated takes out the members that have changed or left.
func (v *View) removeOutdated(update *Update) {
	for name, replacement := range v.pending {
		old := v.members[name]
		if old == nil {
			continue
		}
		v.removeFromIndexes(old)
		v.withdrawRoutes(old, update)
		delete(v.members, name)
		if replacement != nil {
			replacement.Problem = old.Problem // so that it is not reported again
		}
	}
}

// overlapsOthers reports whether a new member's subnets or addresses overlap those of any other.
func (v *View) overlapsOthers(m *Member) bool {
	for _, subnet := range m.Subnets {
		if v.subnets.OverlapsPrefix(subnet) || v.addresses.OverlapsPrefix(subnet) {
			return true
		}
	}
	for host := range m.hostPrefixes {
		if v.subnets.Contains(host.Addr()) || v.addresses.Contains(host.Addr()) {
			return true
		}
	}
	return false
}

// evaluateAll withdraws all routes, and then evaluates every member, the oldest first.
func (v *View) evaluateAll(update *Update) {
	members := make([]*Member, 0, len(v.members))
	members = slices.AppendSeq(members, maps.Values(v.members))
	for _, m := range members {
		v.withdrawRoutes(m, update)
	}
	v.subnets = new(bart.Table[*Member])
	v.addresses = new(bart.Table[*Member])
	v.contested = 0

	slices.SortFunc(members, func(a, b *Member) int { return ByAge(&a.Node, &b.Node) })
	for _, m := range members {
		v.evaluate(m, update)
	}
}

// evaluate decides whether a member is part of the overlay, and adds its routes if so.
// It must be younger than all members in the indexes that it could conflict with.
func (v *View) evaluate(m *Member, update *Update) {
	var self Node
	if member := v.members[v.self]; member != nil {
		self = member.Node
	}

	m.contested = false
	problem := firstError(v.rules.flaws(m.Node, self))
	if problem == nil {
		problem = firstError(v.conflicts(m))
		m.contested = problem != nil
	}
	m.ownsSubnets = problem == nil
	v.addToIndexes(m)

	if m.ownsSubnets && m.Name != v.self {
		problem = firstError(unreachable(m.Node, self))
	}
	previous := m.Problem
	m.Problem = problem
	if isNewProblem(previous, problem) {
		update.Refused = append(update.Refused, *m)
	}
	v.addRoutes(m, update)
}

func isNewProblem(previous, current error) bool {
	if current == nil {
		return false
	}
	return previous == nil || previous.Error() != current.Error()
}

// addToIndexes also marks the member as contested if an older one has one of its addresses.
func (v *View) addToIndexes(m *Member) {
	if m.ownsSubnets {
		for _, subnet := range m.Subnets {
			v.subnets.Insert(subnet, m)
		}
	}
	for host := range m.hostPrefixes {
		if v.addresses.Contains(host.Addr()) {
			m.contested = true
		} else {
			v.addresses.Insert(host, m)
		}
	}
	if m.contested {
		v.contested++
	}
}

func (v *View) removeFromIndexes(m *Member) {
	if m.ownsSubnets {
		for _, subnet := range m.Subnets {
			v.subnets.Delete(subnet)
		}
	}
	for host := range m.hostPrefixes {
		v.addresses.Delete(host)
	}
}

// isRouted reports whether this node has routes to a member's subnets.
func (v *View) isRouted(m *Member) bool {
	return m.ownsSubnets && m.Problem == nil && m.Name != v.self
}

func (v *View) addRoutes(m *Member, update *Update) {
	if !v.isRouted(m) {
		return
	}
	for _, subnet := range m.Subnets {
		update.Routes = append(update.Routes, Route{Subnet: subnet, Via: m.Underlay, Node: &m.Node})
	}
}

func (v *View) withdrawRoutes(m *Member, update *Update) {
	if !v.isRouted(m) {
		return
	}
	for _, subnet := range m.Subnets {
		update.Routes = append(update.Routes, Route{Subnet: subnet, Node: &m.Node})
	}
}

// conflicts returns how a member's subnets or address collide with those of older ones.
func (v *View) conflicts(m *Member) []flaw {
	var flaws []flaw
	for _, subnet := range m.Subnets {
		if other, owner := findOverlap(v.subnets, subnet); owner != nil {
			problem := fmt.Sprintf("overlaps %s of the older node %q", other, owner.Name)
			flaws = append(flaws, subnetFlaw(subnet, problem, "give each node a subnet of its own"))
		}
		if host, owner := findOverlap(v.addresses, subnet); owner != nil {
			problem := fmt.Sprintf("covers the address %s of the older node %q", host.Addr(), owner.Name)
			flaws = append(flaws, subnetFlaw(subnet, problem, hintAvoidsNodes))
		}
	}
	if owner, ok := v.subnets.Lookup(m.Underlay); ok {
		err := fmt.Errorf("its address %s lies in the subnet of the older node %q", m.Underlay, owner.Name)
		flaws = append(flaws, addressFlaw(err, hintAvoidsNodes))
	}
	return flaws
}

// findOverlap returns the first entry of an index that lies within a prefix, or else one that holds it.
// The member is nil if there is neither.
func findOverlap(index *bart.Table[*Member], prefix netip.Prefix) (netip.Prefix, *Member) {
	if !index.OverlapsPrefix(prefix) {
		return netip.Prefix{}, nil
	}
	for narrower, owner := range index.Subnets(prefix) {
		return narrower, owner
	}
	wider, owner, _ := index.LookupPrefixLPM(prefix)
	return wider, owner
}
