package e2e

import (
	"fmt"
	"maps"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

const otherProxyLabel = "service.kubernetes.io/service-proxy-name"

// backendPorts are those on which every backend of the random Services answers.
var backendPorts = []int32{9001, 9002}

// randomBackend is a pod, or a node that stands for a pod on its host network.
type randomBackend struct {
	name, node string
	addresses  []netip.Addr
}

func (b randomBackend) in(family corev1.IPFamily) netip.Addr {
	if family == corev1.IPv4Protocol {
		return b.addresses[0]
	}
	return b.addresses[1]
}

// drawnService is a random Service with its slices. Its addresses and node ports follow from its number.
type drawnService struct {
	number   int
	families []corev1.IPFamily
	headless bool
	// otherProxy gives it the label that leaves it to another proxy.
	otherProxy bool
	// sticky gives it session affinity for the first half of each round.
	sticky  bool
	spec    corev1.ServiceSpec
	ingress []corev1.LoadBalancerIngress
	slices  []discoveryv1.EndpointSlice
}

func (s drawnService) name() string { return fmt.Sprint("random-", s.number) }

// labels returns those that the controller copies to the slices too.
func (s drawnService) labels() map[string]string {
	labels := map[string]string{discoveryv1.LabelServiceName: s.name()}
	if s.otherProxy {
		labels[otherProxyLabel] = "other"
	}
	if s.headless {
		labels[corev1.IsHeadlessService] = ""
	}
	return labels
}

// addresses returns one in each of the Service's families, from the given formats.
func (s drawnService) addresses(ipv4, ipv6 string, offset int) (all []string) {
	formats := map[corev1.IPFamily]string{corev1.IPv4Protocol: ipv4, corev1.IPv6Protocol: ipv6}
	for _, family := range s.families {
		all = append(all, fmt.Sprintf(formats[family], offset+s.number))
	}
	return all
}

func (s drawnService) clusterIPs() []string { return s.addresses("10.96.0.%d", "fd00:96::%d", 10) }

// publicIPs returns addresses that the outside routes to the first node.
func (s drawnService) publicIPs(offset int) []string {
	return s.addresses("203.0.113.%d", "2001:db8:e::%d", offset)
}

// serviceDice draws Services for a set of backends.
type serviceDice struct {
	dice
	backends []randomBackend
}

func (d serviceDice) oneIn(n int) bool { return d.IntN(n) == 0 }

// distinct returns so many of the choices, in a random order.
func distinct[T any](d dice, count int, choices ...T) (chosen []T) {
	for _, i := range d.Perm(len(choices))[:count] {
		chosen = append(chosen, choices[i])
	}
	return chosen
}

func (d serviceDice) service(number int) drawnService {
	s := drawnService{
		number:     number,
		families:   distinct(d.dice, one(d.dice, 1, 1, 2), corev1.IPv4Protocol, corev1.IPv6Protocol),
		headless:   d.oneIn(30),
		otherProxy: d.oneIn(20),
		sticky:     d.oneIn(5),
	}
	d.drawSpec(&s)
	d.drawSlices(&s)
	return s
}

// change returns what the Services are in the next round. Some are gone, and some are new.
func (d serviceDice) change(before []drawnService) (after []drawnService) {
	next := before[len(before)-1].number + 1
	var added []drawnService
	for _, s := range before {
		switch d.IntN(10) {
		case 0:
			added = append(added, d.service(next+len(added)))
			continue
		case 1:
			s.otherProxy = !s.otherProxy
		case 2, 3, 4:
			d.drawSpec(&s)
		case 5, 6, 7, 8:
			d.drawSlices(&s)
		}
		after = append(after, s)
	}
	return append(after, added...)
}

// randomPorts has the ports that a Service picks from. Two share a number, and two a protocol.
var randomPorts = []corev1.ServicePort{
	{Name: "web", Protocol: corev1.ProtocolTCP, Port: 80},
	{Name: "quic", Protocol: corev1.ProtocolUDP, Port: 80},
	{Name: "admin", Protocol: corev1.ProtocolTCP, Port: 81},
	{Name: "dns", Protocol: corev1.ProtocolUDP, Port: 53},
}

func (d serviceDice) drawSpec(s *drawnService) {
	s.ingress = nil
	s.spec = corev1.ServiceSpec{
		Type:           corev1.ServiceTypeClusterIP,
		ClusterIPs:     s.clusterIPs(),
		IPFamilies:     s.families,
		IPFamilyPolicy: new(corev1.IPFamilyPolicySingleStack),
		Ports:          distinct(d.dice, one(d.dice, 1, 1, 2), randomPorts...),
	}
	if len(s.families) == 2 {
		s.spec.IPFamilyPolicy = new(corev1.IPFamilyPolicyRequireDualStack)
	}
	if d.oneIn(3) {
		s.spec.ExternalIPs = s.publicIPs(100)
	}
	if s.headless {
		s.spec.ClusterIPs = []string{corev1.ClusterIPNone}
		s.spec.ExternalIPs = s.publicIPs(100) // it has no other address to call
	} else {
		s.spec.Type = one[corev1.ServiceType](d.dice, "ClusterIP", "NodePort", "LoadBalancer", "LoadBalancer")
	}
	s.spec.ClusterIP = s.spec.ClusterIPs[0]
	s.spec.InternalTrafficPolicy = new(one[corev1.ServiceInternalTrafficPolicy](d.dice, "Cluster", "Cluster", "Local"))
	hasNodePorts := s.spec.Type != corev1.ServiceTypeClusterIP
	if hasNodePorts || len(s.spec.ExternalIPs) > 0 {
		s.spec.ExternalTrafficPolicy = one[corev1.ServiceExternalTrafficPolicy](d.dice, "Cluster", "Local")
	}
	for i := range s.spec.Ports {
		if hasNodePorts {
			s.spec.Ports[i].NodePort = int32(30000 + 100*i + s.number)
		}
	}
	if s.spec.Type == corev1.ServiceTypeLoadBalancer {
		d.drawBalancer(s)
	}
}

func (d serviceDice) drawBalancer(s *drawnService) {
	if s.spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal {
		s.spec.HealthCheckNodePort = int32(31000 + s.number)
	}
	for _, ip := range s.publicIPs(1) {
		mode := one[corev1.LoadBalancerIPMode](d.dice, "VIP", "VIP", "VIP", "VIP", "Proxy")
		s.ingress = append(s.ingress, corev1.LoadBalancerIngress{IP: ip, IPMode: &mode})
	}
	if d.oneIn(2) {
		// Each family has one node's pods, all pods, one node, and the outside client.
		s.spec.LoadBalancerSourceRanges = distinct(d.dice, 1+d.IntN(4),
			"10.244.1.0/24", "10.244.0.0/16", "192.0.2.11/32", "192.0.2.0/30",
			"fd00:244:0:1::/64", "fd00:244::/48", "2001:db8::11/128", "2001:db8::/126")
	}
}

// drawSlices gives each family one or two. An endpoint that is in two has the same conditions
// and hints in both, since kube-proxy may otherwise take either version.
func (d serviceDice) drawSlices(s *drawnService) {
	s.slices = nil
	conditions := one(d.dice, d.readyConditions, d.anyConditions, d.anyConditions, d.unreadyConditions)
	hints := hintKinds{zones: d.oneIn(2), nodes: d.oneIn(3)}
	for _, family := range s.families {
		var endpoints []discoveryv1.Endpoint
		for _, backend := range distinct(d.dice, one(d.dice, 0, 1, 2, 2, 3, 3, 4, 4), d.backends...) {
			endpoints = append(endpoints, discoveryv1.Endpoint{
				Addresses:  []string{backend.in(family).String()},
				NodeName:   &backend.node,
				Conditions: conditions(),
				Hints:      d.hints(hints),
			})
		}
		parts := [][]discoveryv1.Endpoint{endpoints}
		if len(endpoints) > 1 && d.oneIn(2) {
			overlap := d.IntN(2)
			parts = [][]discoveryv1.Endpoint{endpoints[:1+overlap], endpoints[1:]}
		}
		for _, part := range parts {
			s.slices = append(s.slices, discoveryv1.EndpointSlice{
				ObjectMeta:  metav1.ObjectMeta{Name: fmt.Sprintf("%s-%d-%d", s.name(), len(s.slices), familyNumber(family))},
				AddressType: discoveryv1.AddressType(family),
				Ports:       d.slicePorts(),
				Endpoints:   part,
			})
		}
	}
}

func familyNumber(family corev1.IPFamily) int {
	if family == corev1.IPv4Protocol {
		return 4
	}
	return 6
}

// slicePorts gives each name a number of its own, as a named targetPort does, and now and then lacks one.
func (d serviceDice) slicePorts() (ports []discoveryv1.EndpointPort) {
	for _, p := range distinct(d.dice, len(randomPorts)-one(d.dice, 0, 0, 0, 1), randomPorts...) {
		number := one(d.dice, backendPorts...)
		ports = append(ports, discoveryv1.EndpointPort{Name: &p.Name, Protocol: &p.Protocol, Port: &number})
	}
	return ports
}

func (d serviceDice) readyConditions() discoveryv1.EndpointConditions {
	return one(d.dice,
		discoveryv1.EndpointConditions{},
		discoveryv1.EndpointConditions{Ready: new(true), Serving: new(true), Terminating: new(false)},
		// This is what publishNotReadyAddresses makes.
		discoveryv1.EndpointConditions{Ready: new(true), Serving: new(false), Terminating: new(d.oneIn(2))})
}

func (d serviceDice) unreadyConditions() discoveryv1.EndpointConditions {
	return discoveryv1.EndpointConditions{
		Ready:       new(false),
		Serving:     one(d.dice, nil, new(true), new(true), new(false)),
		Terminating: one(d.dice, nil, new(true), new(true), new(true), new(false)),
	}
}

func (d serviceDice) anyConditions() discoveryv1.EndpointConditions {
	return one(d.dice, d.readyConditions, d.readyConditions, d.unreadyConditions)()
}

// hintKinds says which hints the endpoints of a Service have, but for the odd one that lacks them.
type hintKinds struct{ zones, nodes bool }

func zoneOf(node string) string { return "zone-" + node }

func (d serviceDice) hints(kinds hintKinds) *discoveryv1.EndpointHints {
	if kinds == (hintKinds{}) || d.oneIn(10) {
		return nil
	}
	places := func() []string { return distinct(d.dice, one(d.dice, 1, 1, 1, 2), "east", "west", "north") }
	hints := &discoveryv1.EndpointHints{}
	if kinds.zones {
		for _, node := range places() {
			hints.ForZones = append(hints.ForZones, discoveryv1.ForZone{Name: zoneOf(node)})
		}
	}
	if kinds.nodes {
		for _, node := range places() {
			hints.ForNodes = append(hints.ForNodes, discoveryv1.ForNode{Name: node})
		}
	}
	return hints
}

// traits says which of the things that the test must cover a Service has.
func (s drawnService) traits() map[string]bool {
	// These look at the first family alone, so that they are all about one list of endpoints.
	var endpoints []discoveryv1.Endpoint
	addresses, numbers := map[string]bool{}, map[int32]bool{}
	for _, slice := range s.slices {
		if slice.AddressType != discoveryv1.AddressType(s.families[0]) {
			continue
		}
		for _, e := range slice.Endpoints {
			endpoints = append(endpoints, e)
			addresses[e.Addresses[0]] = true
		}
		for _, p := range slice.Ports {
			if *p.Name == s.spec.Ports[0].Name {
				numbers[*p.Port] = true
			}
		}
	}
	count := func(fits func(discoveryv1.Endpoint) bool) (n int) {
		for _, e := range endpoints {
			if fits(e) {
				n++
			}
		}
		return n
	}
	ready := count(func(e discoveryv1.Endpoint) bool { return orTrue(e.Conditions.Ready) })
	draining := count(isDraining)
	stopped := count(func(e discoveryv1.Endpoint) bool { return isTerminating(e) && !orTrue(e.Conditions.Serving) })
	staying := count(func(e discoveryv1.Endpoint) bool { return !isTerminating(e) && orTrue(e.Conditions.Serving) })
	unset := count(func(e discoveryv1.Endpoint) bool { return e.Conditions.Ready == nil })
	zoneHints := count(func(e discoveryv1.Endpoint) bool { return e.Hints != nil && len(e.Hints.ForZones) > 0 })
	nodeHints := count(func(e discoveryv1.Endpoint) bool { return e.Hints != nil && len(e.Hints.ForNodes) > 0 })
	hasMode := func(mode corev1.LoadBalancerIPMode) bool {
		return slices.ContainsFunc(s.ingress, func(i corev1.LoadBalancerIngress) bool { return *i.IPMode == mode })
	}
	fenced := hasMode(corev1.LoadBalancerIPModeVIP) && len(s.spec.LoadBalancerSourceRanges) > 0
	internalLocal := *s.spec.InternalTrafficPolicy == corev1.ServiceInternalTrafficPolicyLocal
	externalLocal := s.spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal
	// A trait shows only in a Service that is served, and most need endpoints to choose from.
	served := !s.headless && !s.otherProxy
	choice := served && ready > 1
	return map[string]bool{
		"headless":                           s.headless && ready > 0,
		"left to another proxy":              s.otherProxy && ready > 0,
		"TCP":                                choice && s.spec.Ports[0].Protocol == corev1.ProtocolTCP,
		"UDP":                                choice && s.spec.Ports[0].Protocol == corev1.ProtocolUDP,
		"IPv4":                               choice && s.families[0] == corev1.IPv4Protocol,
		"IPv6":                               choice && s.families[0] == corev1.IPv6Protocol,
		"two families":                       choice && len(s.families) == 2,
		"node port":                          choice && s.spec.Ports[0].NodePort != 0,
		"external IP":                        choice && len(s.spec.ExternalIPs) > 0,
		"load balancer's IP":                 choice && hasMode(corev1.LoadBalancerIPModeVIP),
		"ipMode Proxy":                       served && ready > 0 && hasMode(corev1.LoadBalancerIPModeProxy),
		"source ranges":                      served && ready > 0 && fenced,
		"internalTrafficPolicy Local":        choice && internalLocal,
		"externalTrafficPolicy Local":        choice && externalLocal,
		"session affinity":                   choice && s.sticky,
		"no endpoints":                       served && len(endpoints) == 0,
		"unset conditions":                   served && unset > 0,
		"an unready endpoint":                served && ready+draining < len(endpoints),
		"terminating beside ready endpoints": served && draining > 0 && ready > 0,
		"terminating endpoints alone":        served && draining > 0 && ready == 0,
		"none ready, and one has stopped":    served && stopped > 0 && ready == 0,
		"none ready, and one stays":          served && staying > 0 && ready == 0,
		"zone hints":                         choice && !internalLocal && zoneHints == len(endpoints),
		"node hints":                         choice && !internalLocal && nodeHints == len(endpoints),
		"hints on some endpoints":            choice && zoneHints > 0 && zoneHints < len(endpoints),
		"an endpoint in two slices":          choice && len(addresses) < len(endpoints),
		"a port with two numbers":            choice && len(numbers) > 1,
	}
}

func orTrue(condition *bool) bool { return condition == nil || *condition }

// isDraining reports whether an endpoint is unready and terminating, but still serves.
func isDraining(e discoveryv1.Endpoint) bool {
	return !orTrue(e.Conditions.Ready) && orTrue(e.Conditions.Serving) && isTerminating(e)
}

func isTerminating(e discoveryv1.Endpoint) bool {
	return e.Conditions.Terminating != nil && *e.Conditions.Terminating
}

// missingTraits returns those that none of the Services has.
func missingTraits(all []drawnService) []string {
	found := map[string]bool{}
	for _, s := range all {
		for trait, has := range s.traits() {
			found[trait] = found[trait] || has
		}
	}
	maps.DeleteFunc(found, func(_ string, has bool) bool { return has })
	return slices.Sorted(maps.Keys(found))
}
