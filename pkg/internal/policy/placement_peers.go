package policy

import (
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
)

// peerUse makes an identity a peer of a match, only for some ports if it has any.
type peerUse struct {
	match *tierMatch
	ports []flows.Ports
}

// selectPeers finds the rules that select a namespace, or some workloads of it, which have not been looked at yet.
// It returns the identities that they select.
func (p *placement) selectPeers(namespace *peerNamespace, workloads map[flows.Identity]*workload) (found []flows.Identity) {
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
		if slices.ContainsFunc(selectors, selector.Empty) && !m.namesPeerPorts() {
			if !namespaceIsDone {
				use(namespace.id, m, nil)
			}
			continue
		}
		if len(selectors) == 0 {
			continue
		}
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
	return found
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
