package policy

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
)

// placement is a cluster policy as it is in the switch.
type placement struct {
	selection
	slot uint16
	// refused says why all its rules fail closed here, and egressFlaw why those for egress do.
	refused, egressFlaw error
	// retry is true once it should be placed anew.
	retry   bool
	matches []*tierMatch

	// peers has the uses of each namespace and workload that a rule selects, in the order of matches.
	peers    map[flows.Identity][]peerUse
	peerUses int
	// otherUses is the rest of its weight.
	otherUses int
}

// tierMatch is one case of a rule.
type tierMatch struct {
	flows.TierMatch
	rule *clusterRule
	// onlyUnsure is true if it is for the unsure subjects alone, and so has no flows while there are none.
	onlyUnsure bool
	// nodes has the addresses of the Nodes that it selects.
	nodes []netip.Addr
}

// flawOf returns why a rule fails closed, or nil.
func (p *placement) flawOf(r *clusterRule) error {
	if r.direction == flows.Egress {
		return cmp.Or(p.refused, r.flaw, p.egressFlaw)
	}
	return cmp.Or(p.refused, r.flaw)
}

// addMatches adds the cases of a rule.
func (p *placement) addMatches(r *clusterRule) {
	add := func(c flows.Case, action flows.Action, ports []flows.Ports) *tierMatch {
		m := &tierMatch{rule: r}
		m.Ports = ports
		m.TierRule = flows.TierRule{
			Tier: p.tier, Priority: p.priority, Slot: p.slot,
			Direction: r.direction, Number: uint8(r.number), Case: c, Action: action,
		}
		p.matches = append(p.matches, m)
		return m
	}
	// To fail closed, the API has Accept match nothing, and Deny and Pass deny everything.
	flawed := p.flawOf(r) != nil
	if r.action != flows.Accept {
		add(flows.ByDefault, flows.Deny, nil).onlyUnsure = !flawed
	}
	if flawed {
		return
	}
	if len(r.ports) > 0 || len(r.portNames) == 0 {
		add(flows.ByNumber, r.action, r.ports)
	}
	doubtedPorts := r.ports
	if len(r.portNames) > 0 {
		add(flows.ByName, r.action, nil)
		doubtedPorts = nil // a name may stand for any
	}
	// To skip a Pass could lead to an Accept for a network. No ingress rule has one, so there it is safe.
	mustNotSkip := r.action == flows.Deny || r.action == flows.Pass && r.direction == flows.Egress
	if mustNotSkip && len(r.pods) > 0 {
		add(flows.ByDoubt, flows.Deny, doubtedPorts)
	}
}

// inForce returns the matches that have flows.
func (p *placement) inForce() []*tierMatch {
	if p.hasUnsure() {
		return p.matches
	}
	return slices.DeleteFunc(slices.Clone(p.matches), func(m *tierMatch) bool { return m.onlyUnsure })
}

// isFor reports whether the match holds for a subject.
func (m *tierMatch) isFor(s subject) bool {
	if s.unsure {
		return m.Case == flows.ByDefault
	}
	return !m.onlyUnsure
}

// isAsWritten reports whether the match has its rule's peers.
func (m *tierMatch) isAsWritten() bool { return m.Case == flows.ByNumber || m.Case == flows.ByName }

// A port's name is looked up in the pod that the connection goes to.
func (m *tierMatch) namesSubjectPorts() bool {
	return m.Case == flows.ByName && m.Direction == flows.Ingress
}
func (m *tierMatch) namesPeerPorts() bool {
	return m.Case == flows.ByName && m.Direction == flows.Egress
}

// takesEveryPeerPod reports whether one flow serves for all pods that are its peers.
func (m *tierMatch) takesEveryPeerPod() bool {
	return m.isAsWritten() && !m.namesPeerPorts() && m.rule.selectsEveryPod()
}

// takesEverySubject reports whether one flow serves for all subjects of a match.
func (p *placement) takesEverySubject(m *tierMatch) bool {
	return p.subject.isEmpty() && !m.namesSubjectPorts() && !m.onlyUnsure
}

// weight returns how many matches it counts for.
func (p *placement) weight() int { return p.peerUses + p.otherUses }

// weigh is for when its subjects or its nodes have changed.
func (p *placement) weigh() {
	p.otherUses = 0
	for _, m := range p.inForce() {
		p.otherUses += countPortMatches(m.Ports) + len(m.networks()) + len(m.nodes)
		switch {
		case m.namesSubjectPorts():
			for _, subject := range p.subjects {
				p.otherUses += len(m.rule.namedAmong(subject.ports))
			}
		case !p.takesEverySubject(m):
			p.otherUses += len(p.subjects)
		}
	}
}

// problem says in a sentence what of the policy is not in force as it is written, or is "".
func (p *placement) problem() string {
	if p.refused != nil {
		return fmt.Sprintf("ClusterNetworkPolicy %s is refused, so it accepts nothing, and its other rules deny everything: %v",
			p.name, p.refused)
	}
	var flaws []string
	for _, r := range p.rules {
		effect := "denies everything"
		if r.action == flows.Accept {
			effect = "accepts nothing"
		}
		if flaw := p.flawOf(r); flaw != nil {
			flaws = append(flaws, fmt.Sprintf("%s rule %d %s: %v", r.direction, r.number, effect, flaw))
		}
	}
	if len(flaws) == 0 {
		return ""
	}
	return fmt.Sprintf("in ClusterNetworkPolicy %s, %s", p.name, list(flaws, "; "))
}
