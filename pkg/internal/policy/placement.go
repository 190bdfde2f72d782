package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
)

// subject is a local address that a cluster policy selects.
type subject struct {
	ports []NamedPort
	// unsure is true if it only might, since labels are unknown. Its rules then fail closed for that address.
	unsure bool
}

func (s subject) equal(o subject) bool { return s.unsure == o.unsure && slices.Equal(s.ports, o.ports) }

// selection is a cluster policy that selects pods of this node, with those.
type selection struct {
	*ClusterPolicy
	subjects map[netip.Addr]subject
}

func (s selection) hasUnsure() bool {
	for _, subject := range s.subjects {
		if subject.unsure {
			return true
		}
	}
	return false
}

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
}

// tierMatch is one case of a rule.
type tierMatch struct {
	flows.TierMatch
	rule *clusterRule
	// forSure and forUnsure say which subjects it is for.
	forSure, forUnsure bool
	// nodes has the addresses of the Nodes that it selects.
	nodes []netip.Addr
}

// peerUse makes an identity a peer of a match, only for some ports if it has any.
type peerUse struct {
	match *tierMatch
	ports []flows.Ports
}

var errServicesUnknown = errors.New("this agent may not read Services, so it cannot tell where a call leads")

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
		m := &tierMatch{rule: r, forSure: true}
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
	if r.action != flows.Accept && (flawed || p.hasUnsure()) {
		m := add(flows.ByDefault, flows.Deny, nil)
		m.forSure = flawed
		m.forUnsure = true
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
	return p.subject.isEmpty() && !m.namesSubjectPorts()
}

// selectPeers finds the rules that select a namespace, or some workloads of it, which have not been looked at yet.
// It returns the identities that they select, and how many selectors it has compared.
func (p *placement) selectPeers(
	namespace *peerNamespace, workloads map[flows.Identity]*workload,
) (found []flows.Identity, comparisons int) {
	_, namespaceIsDone := p.peers[namespace.id]
	use := func(id flows.Identity, m *tierMatch, ports []flows.Ports) {
		p.peers[id] = append(p.peers[id], peerUse{match: m, ports: ports})
		p.peerUses += max(1, len(ports))
		found = append(found, id)
	}
	for _, m := range p.matches {
		if !m.isAsWritten() || m.takesEveryPeerPod() {
			continue
		}
		selectors := m.rule.podSelectorsIn(namespace.labels)
		comparisons += len(m.rule.pods)
		if slices.ContainsFunc(selectors, selector.Empty) && !m.namesPeerPorts() {
			if !namespaceIsDone {
				use(namespace.id, m, nil)
			}
			continue
		}
		if len(selectors) == 0 {
			continue
		}
		comparisons += len(selectors) * len(workloads)
		for _, w := range workloads {
			switch {
			case !slices.ContainsFunc(selectors, func(s selector) bool { return s.selects(w.labels) }):
			case !m.namesPeerPorts():
				use(w.id, m, nil)
			case len(m.rule.namedAmong(w.ports)) > 0:
				use(w.id, m, m.rule.namedAmong(w.ports))
			}
		}
	}
	return found, comparisons
}

// podSelectorsIn returns those of the rule's peers that look in a namespace.
func (r *clusterRule) podSelectorsIn(namespace Labels) (selectors []selector) {
	for _, peer := range r.pods {
		if peer.namespaces.selects(namespace) {
			selectors = append(selectors, peer.pods)
		}
	}
	return selectors
}

// forgetPeer reports whether a rule has selected the identity.
func (p *placement) forgetPeer(id flows.Identity) bool {
	uses, found := p.peers[id]
	for _, use := range uses {
		p.peerUses -= max(1, len(use.ports))
	}
	delete(p.peers, id)
	return found
}

// selectNodes reports whether the addresses of any rule have changed.
func (p *placement) selectNodes(nodes map[string]LabelledNode) (changed bool) {
	for _, m := range p.matches {
		if !m.isAsWritten() || len(m.rule.nodes) == 0 {
			continue
		}
		var addrs []netip.Addr
		for _, node := range nodes {
			if slices.ContainsFunc(m.rule.nodes, func(s selector) bool { return s.selects(node.Labels) }) {
				addrs = append(addrs, node.Addresses...)
			}
		}
		slices.SortFunc(addrs, netip.Addr.Compare)
		changed = changed || !slices.Equal(m.nodes, addrs)
		m.nodes = addrs
	}
	return changed
}

// weight returns how many matches it counts for.
func (p *placement) weight() int {
	total := p.peerUses
	for _, m := range p.matches {
		total += countPortMatches(m.Ports)
		if !p.takesEverySubject(m) {
			total += len(p.subjects)
		}
		if m.isAsWritten() {
			total += len(m.rule.networks) + len(m.nodes)
		}
	}
	return total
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
