package e2e

import (
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"sigs.k8s.io/network-policy-api/apis/v1beta1"
)

// world judges connections as the APIs of NetworkPolicy and ClusterNetworkPolicy word it.
// It shares no code with the agent, not even Kubernetes' label selectors.
type world struct {
	namespaces      map[string]map[string]string
	policies        map[string]networkingv1.NetworkPolicy
	clusterPolicies map[string]v1beta1.ClusterNetworkPolicySpec
	machines        map[string]*machine
}

// machine is a Node, with the addresses of its status.
type machine struct {
	labels    map[string]string
	addresses []netip.Addr
}

// party is one end of a connection. Without a namespace, it is no pod.
type party struct {
	namespace, name string
	labels          map[string]string
	ports           []corev1.ContainerPort
	address         netip.Addr
	// unreported is true for an address in a node's pod subnet that no Pod's status has.
	unreported bool
}

type connection struct {
	from, to party
	protocol corev1.Protocol
	port     int32
}

func fits(s *metav1.LabelSelector, labels map[string]string) bool {
	for key, want := range s.MatchLabels {
		if have, ok := labels[key]; !ok || have != want {
			return false
		}
	}
	for _, e := range s.MatchExpressions {
		value, has := labels[e.Key]
		in := has && slices.Contains(e.Values, value)
		if !map[metav1.LabelSelectorOperator]bool{"In": in, "NotIn": !in, "Exists": has, "DoesNotExist": !has}[e.Operator] {
			return false
		}
	}
	return true
}

func (c connection) String() string {
	describe := func(p party) string { return fmt.Sprintf("%s (%s, %v, %v)", p.name, p.address, p.labels, p.ports) }
	return fmt.Sprintf("%s %d from %s to %s", c.protocol, c.port, describe(c.from), describe(c.to))
}

// ends returns the party whose policies count on one side, "Ingress" or "Egress", and its peer.
func (c connection) ends(side networkingv1.PolicyType) (own, other party) {
	if side == "Egress" {
		return c.from, c.to
	}
	return c.to, c.from
}

// admits says whether the NetworkPolicies of one side let a connection through.
func (w world) admits(side networkingv1.PolicyType, c connection) bool {
	isolated, allowed := w.askNetworkPolicies(side, c)
	return !isolated || allowed
}

func (w world) askNetworkPolicies(side networkingv1.PolicyType, c connection) (isolated, allowed bool) {
	own, other := c.ends(side)
	for _, p := range w.policies {
		types := p.Spec.PolicyTypes
		if len(types) == 0 {
			if types = []networkingv1.PolicyType{"Ingress"}; len(p.Spec.Egress) > 0 {
				types = append(types, "Egress")
			}
		}
		if p.Namespace != own.namespace || !fits(&p.Spec.PodSelector, own.labels) || !slices.Contains(types, side) {
			continue
		}
		isolated = true
		for _, rule := range p.Spec.Ingress {
			if side == "Ingress" && w.anyPeer(rule.From, p.Namespace, other) && anyPort(rule.Ports, c) {
				return true, true
			}
		}
		for _, rule := range p.Spec.Egress {
			if side == "Egress" && w.anyPeer(rule.To, p.Namespace, other) && anyPort(rule.Ports, c) {
				return true, true
			}
		}
	}
	return isolated, false
}

func (w world) anyPeer(peers []networkingv1.NetworkPolicyPeer, namespace string, p party) bool {
	holds := func(cidr string) bool { return netip.MustParsePrefix(cidr).Contains(p.address) }
	return len(peers) == 0 || slices.ContainsFunc(peers, func(peer networkingv1.NetworkPolicyPeer) bool {
		switch {
		case peer.IPBlock != nil:
			return holds(peer.IPBlock.CIDR) && !slices.ContainsFunc(peer.IPBlock.Except, holds)
		case p.namespace == "" || peer.PodSelector != nil && !fits(peer.PodSelector, p.labels):
			return false
		case peer.NamespaceSelector != nil:
			return fits(peer.NamespaceSelector, w.namespaces[p.namespace])
		}
		return p.namespace == namespace
	})
}

func anyPort(ports []networkingv1.NetworkPolicyPort, c connection) bool {
	return len(ports) == 0 || slices.ContainsFunc(ports, func(p networkingv1.NetworkPolicyPort) bool {
		switch {
		case p.Protocol == nil && c.protocol != "TCP" || p.Protocol != nil && *p.Protocol != c.protocol:
			return false
		case p.Port == nil:
			return true
		case p.Port.Type == intstr.String:
			named := corev1.ContainerPort{Name: p.Port.StrVal, Protocol: c.protocol, ContainerPort: c.port}
			return slices.Contains(c.to.ports, named)
		case p.EndPort != nil:
			return p.Port.IntVal <= c.port && c.port <= *p.EndPort
		}
		return p.Port.IntVal == c.port
	})
}
