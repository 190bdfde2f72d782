package e2e

import (
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
)

// world judges connections as the NetworkPolicy API's documentation words it. It
// shares no code with the agent, not even Kubernetes' label selectors.
type world struct {
	namespaces map[string]map[string]string
	policies   map[string]networkingv1.NetworkPolicy
}

// party is one end of a connection. Without a namespace, it is no pod.
type party struct {
	namespace, name string
	labels          map[string]string
	ports           []corev1.ContainerPort
	address         netip.Addr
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

// admits says whether the policies of one end, "Ingress" or "Egress", let a connection through.
func (w world) admits(side networkingv1.PolicyType, c connection) bool {
	own, other := c.to, c.from
	if side == "Egress" {
		own, other = c.from, c.to
	}
	isolated := false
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
				return true
			}
		}
		for _, rule := range p.Spec.Egress {
			if side == "Egress" && w.anyPeer(rule.To, p.Namespace, other) && anyPort(rule.Ports, c) {
				return true
			}
		}
	}
	return !isolated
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
