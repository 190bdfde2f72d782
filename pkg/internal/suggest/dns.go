package suggest

import (
	"net/netip"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
)

const (
	// DNSNamespace has the Services and DaemonSets that FindDNS looks at.
	DNSNamespace = metav1.NamespaceSystem

	dnsPort  = 53
	dnsLabel = "k8s-app"
	dnsName  = "kube-dns"
)

var (
	dnsProtocols = []corev1.Protocol{corev1.ProtocolUDP, corev1.ProtocolTCP}
	// cacheNames are the values of dnsLabel for NodeLocal DNSCache.
	cacheNames = []string{"node-local-dns", "nodelocaldns"}
)

// DNS says where pods send their lookups.
type DNS struct {
	// selector and ports are those of the servers, which are pods in DNSNamespace.
	selector map[string]string
	ports    []intstr.IntOrString
	// guessed is true if no Service has given them.
	guessed bool
	// caches has the addresses at which NodeLocal DNSCache listens on each node.
	caches []netip.Addr
}

// FindDNS takes the objects of DNSNamespace.
func FindDNS(services []corev1.Service, daemonSets []appsv1.DaemonSet) DNS {
	dns := DNS{
		selector: map[string]string{dnsLabel: dnsName},
		ports:    []intstr.IntOrString{intstr.FromInt32(dnsPort)},
		guessed:  true,
	}
	for _, service := range services {
		isNamed := service.Name == dnsName
		isLabelled := service.Labels[dnsLabel] == dnsName
		ports := dnsTargets(service)
		if (isNamed || isLabelled && dns.guessed) && len(service.Spec.Selector) > 0 && len(ports) > 0 {
			dns = DNS{selector: service.Spec.Selector, ports: ports}
		}
	}
	for _, daemonSet := range daemonSets {
		if slices.Contains(cacheNames, daemonSet.Spec.Template.Labels[dnsLabel]) {
			dns.caches = append(dns.caches, cacheAddresses(daemonSet.Spec.Template.Spec)...)
		}
	}
	slices.SortFunc(dns.caches, netip.Addr.Compare)
	dns.caches = slices.Compact(dns.caches)
	return dns
}

// dnsTargets returns the pods' ports that a Service's port 53 leads to. Policies judge those.
func dnsTargets(service corev1.Service) []intstr.IntOrString {
	var targets []intstr.IntOrString
	for _, port := range service.Spec.Ports {
		if port.Port == dnsPort && !slices.Contains(targets, port.TargetPort) {
			targets = append(targets, port.TargetPort)
		}
	}
	return targets
}

// cacheAddresses reads the flag -localip, which is a list with commas.
func cacheAddresses(spec corev1.PodSpec) []netip.Addr {
	var words []string
	for _, container := range spec.Containers {
		for _, arg := range slices.Concat(container.Command, container.Args) {
			words = append(words, strings.Split(arg, "=")...)
		}
	}
	flag := slices.IndexFunc(words, func(word string) bool { return word == "-localip" || word == "--localip" })
	if flag < 0 || flag+1 == len(words) {
		return nil
	}
	var addresses []netip.Addr
	for text := range strings.SplitSeq(words[flag+1], ",") {
		if addr, err := netip.ParseAddr(text); err == nil {
			addresses = append(addresses, addr)
		}
	}
	return addresses
}

// isServer reports whether the DNS Service selects a pod.
func (d DNS) isServer(pod Pod) bool {
	return pod.Namespace == DNSNamespace && labels.SelectorFromSet(d.selector).Matches(labels.Set(pod.Labels))
}

// isLookup reports whether the policy for DNS allows every pod a call.
func (d DNS) isLookup(to end, p port) bool {
	if !slices.Contains(dnsProtocols, p.protocol) {
		return false
	}
	if to.workload == nil {
		return p.number == dnsPort && slices.Contains(d.caches, to.address)
	}
	return d.isServer(to.pod) && slices.Contains(d.ports, intstr.FromInt32(p.number))
}
