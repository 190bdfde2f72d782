package suggest

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"
)

// namePrefix keeps the policies from replacing any that were written by hand.
const namePrefix = "suggested-"

// policies returns them in the order in which they are safe to apply. A pod is isolated by the first that selects it,
// so that one must allow all that it needs: each workload's has the rules for DNS too, and those for all pods come last.
func (p *plan) policies() []networkingv1.NetworkPolicy {
	var own []networkingv1.NetworkPolicy
	for _, w := range p.workloads {
		if len(p.ingress[w])+len(p.egress[w]) > 0 {
			own = append(own, p.policyFor(w))
		}
	}
	slices.SortFunc(own, func(a, b networkingv1.NetworkPolicy) int { return cmp.Compare(a.Name, b.Name) })
	if p.cluster.Namespace == DNSNamespace {
		own = append(own, p.dnsServers())
	}
	return append(own, p.dnsClients(), p.defaultDeny())
}

func (p *plan) newPolicy(name string, spec networkingv1.NetworkPolicySpec) networkingv1.NetworkPolicy {
	if spec.PolicyTypes == nil {
		spec.PolicyTypes = []networkingv1.PolicyType{networkingv1.PolicyTypeIngress, networkingv1.PolicyTypeEgress}
	}
	return networkingv1.NetworkPolicy{
		TypeMeta:   metav1.TypeMeta{APIVersion: networkingv1.SchemeGroupVersion.String(), Kind: "NetworkPolicy"},
		ObjectMeta: metav1.ObjectMeta{Namespace: p.cluster.Namespace, Name: namePrefix + name},
		Spec:       spec,
	}
}

func (p *plan) defaultDeny() networkingv1.NetworkPolicy {
	return p.newPolicy("default-deny", networkingv1.NetworkPolicySpec{})
}

func (p *plan) dnsClients() networkingv1.NetworkPolicy {
	dns := p.cluster.DNS
	servers := p.selectPods(DNSNamespace, metav1.LabelSelector{MatchLabels: dns.selector})
	rules := []networkingv1.NetworkPolicyEgressRule{
		{To: []networkingv1.NetworkPolicyPeer{servers}, Ports: dnsPorts(dns.ports...)},
	}
	if len(dns.caches) > 0 {
		rule := networkingv1.NetworkPolicyEgressRule{Ports: dnsPorts(intstr.FromInt32(dnsPort))}
		for _, addr := range dns.caches {
			rule.To = append(rule.To, selectAddress(addr))
		}
		rules = append(rules, rule)
	}
	onlyEgress := []networkingv1.PolicyType{networkingv1.PolicyTypeEgress}
	return p.newPolicy("dns", networkingv1.NetworkPolicySpec{PolicyTypes: onlyEgress, Egress: rules})
}

// dnsServers lets the servers answer the whole cluster, and ask any upstream server.
func (p *plan) dnsServers() networkingv1.NetworkPolicy {
	return p.newPolicy("dns-servers", networkingv1.NetworkPolicySpec{
		PodSelector: metav1.LabelSelector{MatchLabels: p.cluster.DNS.selector},
		Ingress:     []networkingv1.NetworkPolicyIngressRule{{Ports: dnsPorts(p.cluster.DNS.ports...)}},
		Egress:      []networkingv1.NetworkPolicyEgressRule{{Ports: dnsPorts(intstr.FromInt32(dnsPort))}},
	})
}

func dnsPorts(targets ...intstr.IntOrString) []networkingv1.NetworkPolicyPort {
	var ports []networkingv1.NetworkPolicyPort
	for _, target := range targets {
		for _, protocol := range dnsProtocols {
			ports = append(ports, networkingv1.NetworkPolicyPort{Protocol: &protocol, Port: &target})
		}
	}
	return ports
}

func (p *plan) policyFor(w *workload) networkingv1.NetworkPolicy {
	spec := networkingv1.NetworkPolicySpec{PodSelector: w.selector}
	for _, r := range p.rules(p.ingress[w], "to "+w.String()) {
		spec.Ingress = append(spec.Ingress, networkingv1.NetworkPolicyIngressRule{From: r.peers, Ports: r.ports})
	}
	for _, r := range p.rules(p.egress[w], "from "+w.String()) {
		spec.Egress = append(spec.Egress, networkingv1.NetworkPolicyEgressRule{To: r.peers, Ports: r.ports})
	}
	spec.Egress = append(spec.Egress, p.dnsClients().Spec.Egress...)
	if !slices.ContainsFunc(w.pods, func(pod Pod) bool { return !p.cluster.DNS.isServer(pod) }) {
		servers := p.dnsServers().Spec
		spec.Ingress = append(spec.Ingress, servers.Ingress...)
		spec.Egress = append(spec.Egress, servers.Egress...)
	}
	return p.newPolicy(p.nameFor(w), spec)
}

// nameFor returns the workload's kind and name. If that is not unique or not valid, a hash of its selector helps out.
func (p *plan) nameFor(w *workload) string {
	plainName := func(w *workload) string { return strings.ToLower(w.kind + "-" + w.name) }
	name := plainName(w)
	isShared := slices.ContainsFunc(p.workloads, func(other *workload) bool {
		return other != w && other.namespace == w.namespace && plainName(other) == name
	})
	if !isShared && isValidName(name) {
		return name
	}
	sum := sha256.Sum256([]byte(w.selectorText()))
	suffix := fmt.Sprintf("-%x", sum[:4])
	if isValidName(name + suffix) {
		return name + suffix
	}
	return "workload" + suffix
}

func isValidName(name string) bool { return len(validation.IsDNS1123Subdomain(namePrefix+name)) == 0 }

func (p *plan) selectPods(namespace string, selector metav1.LabelSelector) networkingv1.NetworkPolicyPeer {
	pods := networkingv1.NetworkPolicyPeer{PodSelector: &selector}
	if namespace != p.cluster.Namespace {
		pods.NamespaceSelector = &metav1.LabelSelector{MatchLabels: map[string]string{corev1.LabelMetadataName: namespace}}
	}
	return pods
}

func selectAddress(addr netip.Addr) networkingv1.NetworkPolicyPeer {
	return networkingv1.NetworkPolicyPeer{IPBlock: &networkingv1.IPBlock{CIDR: netip.PrefixFrom(addr, addr.BitLen()).String()}}
}
