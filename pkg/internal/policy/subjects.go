package policy

import (
	"net/netip"
	"slices"
)

// subject is a local address that a cluster policy selects.
type subject struct {
	ports []NamedPort
	// unsure is true if it only might, since labels or ports are unknown. Its rules then fail closed for that address.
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

// selectSubjects is the first step. It takes the local pods, and returns the lists that their policies need.
func (s *Store) selectSubjects(local map[netip.Addr]*localPod) (needs lists) {
	t := &s.tiers
	if t.subjectsStale {
		for name := range s.clusterPolicies.objects {
			t.stalePolicies[name] = true
		}
		t.subjectsStale = false
	}
	for name := range t.stalePolicies {
		t.staleSelections[name] = true
		delete(t.selected, name)
		p := s.clusterPolicies.objects[name]
		if subjects := s.subjectsOf(p, local); len(subjects) > 0 {
			t.selected[name] = selection{ClusterPolicy: p, subjects: subjects}
			s.noteNeeds(name, p.needs)
		}
	}
	clear(t.stalePolicies)
	for _, p := range t.selected {
		needs = needs.with(p.needs)
	}
	return needs
}

// subjectsOf takes nil for a policy that has gone.
func (s *Store) subjectsOf(p *ClusterPolicy, local map[netip.Addr]*localPod) map[netip.Addr]subject {
	subjects := map[netip.Addr]subject{}
	for addr, pod := range local {
		if p == nil || pod.Namespace == "" {
			continue
		}
		if applies, mightSelect := p.appliesTo(pod.Pod, s.namespaces.objects[pod.Namespace].Labels); mightSelect {
			subjects[addr] = subject{ports: pod.Ports, unsure: !applies}
		}
	}
	return subjects
}
