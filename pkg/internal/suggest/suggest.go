// Package suggest turns the calls that were seen in a namespace into NetworkPolicies that allow just those. It does no I/O.
package suggest

import (
	"net/netip"

	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/plait-net/plait/pkg/api"
)

// Cluster is what Kubernetes says.
type Cluster struct {
	// Namespace is the one that gets policies.
	Namespace string
	// Pods has all that were in it at any time, and those of other namespaces that a rule may select.
	Pods []Pod
	DNS  DNS
	// Endpoints has those behind each frontend that was called, with their own ports.
	Endpoints map[Frontend][]api.Party
	// Policies names those that the namespace has already.
	Policies []string
	// Failures says what could not be read.
	Failures []string
}

// Pod is one that is not on the host network.
type Pod struct {
	Namespace string
	Name      string
	Labels    map[string]string
	Addresses []netip.Addr
	// Owner is the zero value for a bare pod.
	Owner Owner
}

// Owner is the outermost controller of a pod, such as a Deployment.
type Owner struct {
	Kind string
	Name string
	// Selector is nil if the owner has none that its future pods will fit.
	Selector *metav1.LabelSelector
}

// Suggestion is the policies, and what their reviewer has to know. Its texts have other users' names, unescaped.
type Suggestion struct {
	Policies []networkingv1.NetworkPolicy
	// Missed has the reasons why a call that took place may have no rule.
	Missed []Note
	// Remarks has all else.
	Remarks []Note
}

// Note is a heading, and the sorted cases that it applies to.
type Note struct {
	Heading string
	Cases   []string
}

// Make returns the same for the same calls, in whatever order they were reported.
func Make(cluster Cluster, traffic *Traffic) Suggestion {
	p := newPlan(cluster)
	p.notes.addAll(topicFailure, cluster.Failures)
	p.notes.addAll(topicGap, traffic.gapTexts())
	for _, call := range traffic.calls() {
		p.add(call)
	}
	p.noteCallsWithoutRule()
	policies := p.policies()
	p.noteWorkloads()
	p.noteDNS()
	p.noteExisting(policies)
	return Suggestion{Policies: policies, Missed: p.notes.on(missedTopics), Remarks: p.notes.on(remarkTopics)}
}
