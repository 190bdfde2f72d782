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
	if len(t.staleSubjects) > 0 {
		for name, p := range s.clusterPolicies.objects {
			if s.anySubjectDiffers(p, local) {
				t.stalePolicies[name] = true
			}
		}
		clear(t.staleSubjects)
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

// anySubjectDiffers looks only at the local addresses whose pods have changed.
func (s *Store) anySubjectDiffers(p *ClusterPolicy, local map[netip.Addr]*localPod) bool {
	for addr := range s.tiers.staleSubjects {
		old, was := s.tiers.selected[p.name].subjects[addr]
		if next, is := s.asSubject(p, local[addr]); is != was || !next.equal(old) {
			return true
		}
	}
	return false
}

// subjectsOf takes nil for a policy that has gone.
func (s *Store) subjectsOf(p *ClusterPolicy, local map[netip.Addr]*localPod) map[netip.Addr]subject {
	subjects := map[netip.Addr]subject{}
	for addr, pod := range local {
		if subject, is := s.asSubject(p, pod); is {
			subjects[addr] = subject
		}
	}
	return subjects
}

// asSubject reports whether a policy might select a pod. Either may be nil.
func (s *Store) asSubject(p *ClusterPolicy, pod *localPod) (subject, bool) {
	if p == nil || pod == nil || pod.Namespace == "" {
		return subject{}, false
	}
	applies, mightSelect := p.appliesTo(pod.Pod, s.namespaces.objects[pod.Namespace].Labels)
	if !mightSelect {
		return subject{}, false
	}
	return subject{ports: pod.Ports, unsure: !applies}, true
}
