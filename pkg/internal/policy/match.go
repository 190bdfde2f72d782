package policy

import (
	"net/netip"
	"slices"
	"strings"
)

// podPeers is a grant whose peers may be pods, with its rules.
type podPeers struct {
	grant *grant
	// always has the rules for every such pod, and byPort those for the pods that have a named port.
	always []uint32
	byPort map[NamedPort]uint32
}

// groupByGrant takes rules in which those of one grant follow each other.
func groupByGrant(rules []*rule) (groups []*podPeers) {
	for _, r := range rules {
		if !r.grant.needsPods() {
			continue
		}
		if len(groups) == 0 || groups[len(groups)-1].grant != r.grant {
			groups = append(groups, &podPeers{grant: r.grant, byPort: map[NamedPort]uint32{}})
		}
		if group := groups[len(groups)-1]; r.needsPort() {
			group.byPort[r.named] = r.ID
		} else {
			group.always = append(group.always, r.ID)
		}
	}
	return groups
}

func (g *podPeers) appendByPort(ids []uint32, pod *Pod) []uint32 {
	for _, port := range pod.Ports {
		if id, exists := g.byPort[port]; exists {
			ids = append(ids, id)
		}
	}
	return ids
}

// candidate is one of a grant's selectors that looks in some namespace.
type candidate struct {
	group *podPeers
	pods  selector
}

// matcher finds the rules that the pods of one namespace are peers of.
type matcher struct {
	// byLabel has the candidates that require a label, by "key=value". The others must be tried on every pod.
	byLabel map[string][]candidate
	others  []candidate
	// byBlock has the grants whose named ports any pod within their ipBlocks may have.
	byBlock []*podPeers
	// known has the grants that select some labels, since the pods of one workload all have the same.
	known       map[Labels][]*podPeers
	comparisons *budget
}

func (s *Store) newMatcher(namespace string, comparisons *budget) *matcher {
	m := &matcher{byLabel: map[string][]candidate{}, known: map[Labels][]*podPeers{}, comparisons: comparisons}
	for _, group := range s.compiled.podPeers {
		g := group.grant
		comparisons.add(g.policy, g.namespaceSelectors)
		for _, p := range g.peers {
			switch k := (candidate{group: group, pods: p.pods}); {
			case !s.looksIn(g, p, namespace):
			case p.pods.requires != "":
				m.byLabel[p.pods.requires] = append(m.byLabel[p.pods.requires], k)
			default:
				m.others = append(m.others, k)
			}
		}
		if len(group.byPort) > 0 && g.blocks.count > 0 {
			m.byBlock = append(m.byBlock, group)
		}
	}
	return m
}

// appendRules adds the ids of the rules that one of a pod's addresses is a peer of, some perhaps twice.
func (m *matcher) appendRules(ids []uint32, pod *Pod, addr netip.Addr) []uint32 {
	for _, group := range m.selecting(pod.Labels) {
		ids = append(ids, group.always...)
		if len(group.byPort) > 0 {
			m.comparisons.add(group.grant.policy, 1)
			ids = group.appendByPort(ids, pod)
		}
	}
	if len(pod.Ports) == 0 {
		return ids
	}
	for _, group := range m.byBlock {
		m.comparisons.add(group.grant.policy, 1)
		if group.grant.blocks.addresses.Contains(addr) {
			ids = group.appendByPort(ids, pod)
		}
	}
	return ids
}

// selecting returns the grants that select some labels.
func (m *matcher) selecting(labels Labels) []*podPeers {
	groups, known := m.known[labels]
	if known {
		return groups
	}
	candidates := slices.Clip(m.others)
	if labels.known() {
		for label := range strings.SplitSeq(labels.text.Value(), "\n") {
			candidates = append(candidates, m.byLabel[label]...)
		}
	}
	selected := map[*podPeers]bool{}
	for _, k := range candidates {
		m.comparisons.add(k.group.grant.policy, 1)
		if !selected[k.group] && k.pods.selects(labels) {
			selected[k.group] = true
			groups = append(groups, k.group)
		}
	}
	m.known[labels] = groups
	return groups
}
