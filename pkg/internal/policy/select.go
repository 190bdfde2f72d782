package policy

import (
	"net/netip"
	"slices"
	"strings"
)

// localPod is a pod of this node, with the policies that hold for it.
type localPod struct {
	*Pod
	// selectedBy has the policies whose rules are for it. isolatedBy has those, and the ones that might select it.
	selectedBy, isolatedBy []*Policy
	// lacksPeers is true if its rules miss peers, because the list of all Pods has not arrived.
	lacksPeers bool
}

// selectPods finds each local pod's labels, and the policies that select it.
func (s *Store) selectPods(node Node) []*localPod {
	byNamespace := map[string][]*localPod{}
	pods := make([]*localPod, len(node.Pods))
	for i, local := range node.Pods {
		pods[i] = &localPod{Pod: s.describe(local)}
		byNamespace[pods[i].Namespace] = append(byNamespace[pods[i].Namespace], pods[i])
	}
	for _, p := range s.policies.objects {
		for _, pod := range byNamespace[p.namespace] {
			selected := p.pods.selects(pod.Labels)
			if selected {
				pod.selectedBy = append(pod.selectedBy, p)
			}
			// A pod whose labels are unknown might be selected, so it is isolated.
			if selected || !pod.Labels.known() {
				pod.isolatedBy = append(pod.isolatedBy, p)
			}
		}
	}
	return pods
}

// describe adds to a local pod what its object says.
func (s *Store) describe(local Local) *Pod {
	namespace, _, _ := strings.Cut(local.Name, "/")
	pod := &Pod{Namespace: namespace, Name: local.Name, UID: local.UID, Addresses: local.Addresses}
	object := s.own.objects[local.Name]
	if object == nil || local.UID != "" && local.UID != object.UID {
		// It may outlive its object, as after a forced delete.
		last := s.compiled.earlier(pod)
		if last == nil {
			return pod
		}
		object = last.Pod
	}
	pod.Labels = object.Labels
	pod.Ports = object.Ports
	return pod
}

// earlier returns a pod as it was compiled, or nil if it is new.
func (c *compiled) earlier(pod *Pod) *localPod {
	last := c.local[pod.Addresses[0]]
	if last == nil || last.Name != pod.Name || last.UID != pod.UID {
		return nil
	}
	return last
}

// awaitPeers is for while the list of all Pods or Namespaces is missing. Policies without their peers would cut
// connections that they allow, so a running pod that needs the list keeps the policies that it has, if patient is true.
// It returns the addresses of all pods that need the list.
func (s *Store) awaitPeers(pods []*localPod, patient bool) (waiting []netip.Addr) {
	for _, pod := range pods {
		if !slices.ContainsFunc(pod.selectedBy, s.needsPods) {
			continue
		}
		waiting = append(waiting, pod.Addresses...)
		last := s.compiled.earlier(pod.Pod)
		if patient && last != nil && !last.lacksPeers {
			pod.selectedBy = last.selectedBy
			pod.isolatedBy = last.isolatedBy
		} else {
			pod.lacksPeers = true
		}
	}
	return waiting
}

func (s *Store) needsPods(p *Policy) bool { return s.refusalOf(p) == nil && p.expand().needsPods }

// targetsOf returns the pods that each policy's rules are for, leaving out the policies that are refused.
func (s *Store) targetsOf(pods []*localPod) map[*Policy][]*Pod {
	targets := map[*Policy][]*Pod{}
	for _, pod := range pods {
		for _, p := range pod.selectedBy {
			if s.refusalOf(p) == nil {
				targets[p] = append(targets[p], pod.Pod)
			}
		}
	}
	return targets
}
