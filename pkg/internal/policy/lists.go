package policy

import "net/netip"

// lists is a set of those that only some rules need. Those of Pods and Nodes are watched only while one does.
type lists struct {
	pods, nodes, services bool
}

func (a lists) with(b lists) lists {
	return lists{pods: a.pods || b.pods, nodes: a.nodes || b.nodes, services: a.services || b.services}
}

func (a lists) without(b lists) lists {
	return lists{pods: a.pods && !b.pods, nodes: a.nodes && !b.nodes, services: a.services && !b.services}
}

// noteNeeds takes the name of a cluster policy, which unlike a NetworkPolicy's has no slash.
func (s *Store) noteNeeds(name string, needs lists) {
	if needs.pods {
		s.neededPods[name] = true
	}
	if needs.nodes {
		s.neededNodes[name] = true
	}
}

// lacking returns those of some lists that have not arrived.
func (s *Store) lacking(needs lists, node Node) lists {
	return needs.without(lists{
		pods:     s.all.objects != nil && s.namespaces.objects != nil && node.PeersVersion != 0,
		nodes:    s.nodes.objects != nil,
		services: !node.ServicesPending,
	})
}

// waiting returns the addresses that wait for a list. Once the policies hold without it, only their own pods do.
func (t *tiers) waiting(local map[netip.Addr]*localPod, impatient bool) (addrs []netip.Addr) {
	for addr := range local {
		isSubject := false
		for _, p := range t.selected {
			_, selected := p.subjects[addr]
			isSubject = isSubject || selected
		}
		if isSubject || !impatient {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}
