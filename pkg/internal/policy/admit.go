package policy

import (
	"fmt"

	"github.com/plait-net/plait/pkg/internal/podname"
)

// Knows returns an error unless it can be said which of the known policies select a
// new pod. That needs the labels of the pod and of its namespace only if a policy hangs on them.
func (s *Store) Knows(namespace, name, uid string) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.policies.objects == nil || s.clusterPolicies.objects == nil {
		return ErrNotLoaded
	}
	full := podname.Of(namespace, name)
	pod := s.own.objects[full]
	if pod == nil || uid != "" && uid != pod.UID {
		pod = &Pod{}
	}
	if !pod.Labels.known() && s.hasPolicies(namespace) {
		return fmt.Errorf("namespace %s has NetworkPolicies, and the labels of pod %s have not arrived from the API server",
			namespace, full)
	}
	namespaceLabels := s.namespaces.objects[namespace].Labels
	if namespace == "" || pod.Labels.known() && namespaceLabels.known() {
		return nil // it is no Pod, or there is nothing more to learn of it
	}
	for _, p := range s.clusterPolicies.objects {
		if applies, mightSelect := p.appliesTo(pod, namespaceLabels); mightSelect && !applies {
			return fmt.Errorf("ClusterNetworkPolicy %s might select pod %s, "+
				"and that Pod or its Namespace has not arrived from the API server", p.name, full)
		}
	}
	return nil
}

func (s *Store) hasPolicies(namespace string) bool {
	for _, p := range s.policies.objects {
		if p.namespace == namespace {
			return true
		}
	}
	return false
}
