package service

import (
	"cmp"
	"fmt"
	"math"
	"net/netip"
	"slices"
	"strings"
	"unique"

	"go4.org/netipx"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	netutils "k8s.io/utils/net"
	"k8s.io/utils/ptr"

	"github.com/plait-net/plait/flows"
)

// Service is what a node needs to know of a Service object.
type Service struct {
	name, uid string
	created   int64
	// clusterIPs is empty for a Service that is headless, or an ExternalName.
	clusterIPs      []netip.Addr
	loadBalancerIPs []netip.Addr
	externalIPs     []netip.Addr
	ports           []port
	sourceRanges    []netip.Prefix
	affinity        uint32
	healthPort      uint16
	// These are true for a traffic policy of Local.
	internalLocal, externalLocal bool
	// malformed says why it cannot be served.
	malformed string
}

// port is one of a Service's or of an EndpointSlice's.
type port struct {
	name     string
	protocol flows.Protocol
	number   uint16
	nodePort uint16
}

// Slice is what a node needs to know of an EndpointSlice.
type Slice struct {
	// Both names are namespace/name.
	name, service string
	ports         []port
	endpoints     []endpoint
}

type endpoint struct {
	address netip.Addr
	// zoneHints has the zones that it should serve, each between two commas. It is "" without such hints.
	zoneHints string
	// hasNodeHints is true if it should serve certain nodes, and hintedHere if this is one of them.
	hasNodeHints, hintedHere    bool
	ready, serving, terminating bool
	local                       bool
}

// shared returns the one copy of a text that many objects have.
func shared(text string) string { return unique.Make(text).Value() }

// ReadService takes what it needs from a Service.
func ReadService(object *corev1.Service) *Service {
	s := &Service{name: object.Namespace + "/" + object.Name, uid: string(object.UID), created: object.CreationTimestamp.Unix()}
	if object.Spec.Type == corev1.ServiceTypeExternalName || object.Spec.ClusterIP == corev1.ClusterIPNone {
		return s
	}
	if err := s.readSpec(&object.Spec); err != nil {
		s.malformed = err.Error()
	}
	for _, ingress := range object.Status.LoadBalancer.Ingress {
		// Clients must go through a balancer that is a proxy.
		isProxy := ptr.Deref(ingress.IPMode, corev1.LoadBalancerIPModeVIP) == corev1.LoadBalancerIPModeProxy
		if addr, err := parseAddress(ingress.IP); err == nil && !isProxy {
			s.loadBalancerIPs = append(s.loadBalancerIPs, addr)
		}
	}
	return s
}

func (s *Service) readSpec(spec *corev1.ServiceSpec) (err error) {
	s.internalLocal = ptr.Deref(spec.InternalTrafficPolicy, "") == corev1.ServiceInternalTrafficPolicyLocal
	s.externalLocal = spec.ExternalTrafficPolicy == corev1.ServiceExternalTrafficPolicyLocal
	s.healthPort = portNumber(spec.HealthCheckNodePort)
	s.affinity = affinityOf(spec)
	s.clusterIPs, err = parseAddresses(spec.ClusterIPs)
	if err != nil {
		return err
	}
	s.externalIPs, err = parseAddresses(spec.ExternalIPs)
	if err != nil {
		return err
	}
	s.sourceRanges, err = parseRanges(spec.LoadBalancerSourceRanges)
	if err != nil {
		return err
	}
	for _, p := range spec.Ports {
		read, ok := readPort(p.Name, p.Protocol, p.Port)
		if !ok {
			return fmt.Errorf("its port %d of protocol %.20q is not valid", p.Port, p.Protocol)
		}
		read.nodePort = portNumber(p.NodePort)
		s.ports = append(s.ports, read)
	}
	return nil
}

func affinityOf(spec *corev1.ServiceSpec) uint32 {
	if spec.SessionAffinity != corev1.ServiceAffinityClientIP {
		return 0
	}
	seconds := corev1.DefaultClientIPServiceAffinitySeconds
	if config := spec.SessionAffinityConfig; config != nil && config.ClientIP != nil {
		seconds = ptr.Deref(config.ClientIP.TimeoutSeconds, seconds)
	}
	return uint32(max(seconds, 1))
}

// portNumber returns 0 for a number that is no port.
func portNumber(number int32) uint16 {
	if number < 0 || number > math.MaxUint16 {
		return 0
	}
	return uint16(number)
}

func readPort(name string, protocol corev1.Protocol, number int32) (port, bool) {
	p := port{name: shared(name), number: portNumber(number)}
	for known, text := range protocolNames {
		if text == string(cmp.Or(protocol, corev1.ProtocolTCP)) {
			p.protocol = known
		}
	}
	return p, p.number != 0 && p.protocol != 0
}

// parseAddress allows leading zeros, as the API server does in old objects.
func parseAddress(text string) (netip.Addr, error) {
	addr, ok := netipx.FromStdIP(netutils.ParseIPSloppy(text))
	if !ok {
		return netip.Addr{}, fmt.Errorf("%.50q is not an IP address", text)
	}
	return addr, nil
}

func parseAddresses(texts []string) (addrs []netip.Addr, err error) {
	for _, text := range texts {
		addr, err := parseAddress(text)
		if err != nil {
			return nil, err
		}
		addrs = append(addrs, addr)
	}
	return addrs, nil
}

func parseRanges(texts []string) (ranges []netip.Prefix, err error) {
	for _, text := range texts {
		_, network, err := netutils.ParseCIDRSloppy(strings.TrimSpace(text))
		if err != nil {
			return nil, fmt.Errorf("its source range %.50q is not a CIDR", text)
		}
		prefix, ok := netipx.FromStdIPNet(network)
		if !ok || !prefix.IsValid() {
			return nil, fmt.Errorf("its source range %.50q mixes IPv4 and IPv6", text)
		}
		ranges = append(ranges, prefix)
	}
	return ranges, nil
}

// ReadSlice takes what the node of the given name needs from an EndpointSlice.
// It leaves out the ports and endpoints that no connection could be sent to.
func ReadSlice(object *discoveryv1.EndpointSlice, node string) *Slice {
	s := &Slice{
		name:    object.Namespace + "/" + object.Name,
		service: object.Namespace + "/" + object.Labels[discoveryv1.LabelServiceName],
	}
	if object.AddressType == discoveryv1.AddressTypeFQDN {
		return s
	}
	for _, p := range object.Ports {
		if read, ok := readPort(ptr.Deref(p.Name, ""), ptr.Deref(p.Protocol, ""), ptr.Deref(p.Port, 0)); ok {
			s.ports = append(s.ports, read)
		}
	}
	s.endpoints = make([]endpoint, 0, len(object.Endpoints))
	for i := range object.Endpoints {
		if read := readEndpoint(&object.Endpoints[i], node); read.address.IsGlobalUnicast() {
			s.endpoints = append(s.endpoints, read)
		}
	}
	return s
}

func readEndpoint(object *discoveryv1.Endpoint, node string) endpoint {
	e := endpoint{
		ready:       ptr.Deref(object.Conditions.Ready, true),
		serving:     ptr.Deref(object.Conditions.Serving, true),
		terminating: ptr.Deref(object.Conditions.Terminating, false),
		local:       ptr.Deref(object.NodeName, "") == node,
	}
	// The API gives further addresses no meaning.
	if len(object.Addresses) > 0 {
		e.address, _ = parseAddress(object.Addresses[0])
	}
	if object.Hints == nil {
		return e
	}
	e.hasNodeHints = len(object.Hints.ForNodes) > 0
	e.hintedHere = slices.Contains(object.Hints.ForNodes, discoveryv1.ForNode{Name: node})
	for _, zone := range object.Hints.ForZones {
		e.zoneHints = shared(cmp.Or(e.zoneHints, ",") + zone.Name + ",")
	}
	return e
}
