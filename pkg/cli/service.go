package cli

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
)

// service is one port of a Service, and the backends that kube-proxy sends it to.
type service struct {
	name string
	// problem completes the sentence "Service NAME ...", if no backend can be reached.
	problem  string
	backends []netip.AddrPort
}

// findService returns the Service behind a destination, or nil if there is none, or no kubeconfig.
// Node ports count only if toNode says that the address is a node's.
func (t *tracer) findService(ctx context.Context, to netip.AddrPort, toNode bool) (*service, error) {
	c, err := t.cluster()
	if errors.Is(err, errNoCluster) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	list, err := get[corev1.ServiceList](ctx, c, "/api/v1/services", nil)
	if err != nil {
		return nil, fmt.Errorf("cannot tell whether %s is a Service's: list Services: %w", to, err)
	}
	for _, s := range list.Items {
		name := s.Namespace + "/" + s.Name
		toService := hasAddress(s, to.Addr())
		port, found := t.findPort(s, to.Port(), toService, toNode)
		if !found && toService {
			return &service{name: name, problem: fmt.Sprintf("has no %s port %d", t.protocol, to.Port())}, nil
		}
		if !found {
			continue
		}

		endpointSlices, err := c.endpointSlices(ctx, s)
		if err != nil {
			return nil, fmt.Errorf("list the backends of Service %s: %w", name, err)
		}
		backends := readyBackends(endpointSlices, port.Name, to.Addr().Is4())
		if len(backends) == 0 {
			return &service{name: name, problem: "has no ready backend"}, nil
		}
		return &service{name: name, backends: backends}, nil
	}
	return nil, nil
}

// hasAddress reports whether an address is a Service's cluster IP, external IP or load balancer IP.
func hasAddress(s corev1.Service, addr netip.Addr) bool {
	addresses := slices.Concat(s.Spec.ClusterIPs, s.Spec.ExternalIPs)
	for _, ingress := range s.Status.LoadBalancer.Ingress {
		addresses = append(addresses, ingress.IP)
	}
	return slices.Contains(addresses, addr.String())
}

// findPort returns the port of a Service that a packet is for, when sent to the Service's address or to a node's.
func (t *tracer) findPort(s corev1.Service, number uint16, toService, toNode bool) (corev1.ServicePort, bool) {
	for _, port := range s.Spec.Ports {
		if !strings.EqualFold(string(port.Protocol), t.protocol) {
			continue
		}
		// Without --port, the Service's first port is meant.
		isServicePort := port.Port == int32(number) || !t.portGiven
		if toService && isServicePort {
			return port, true
		}
		if toNode && port.NodePort == int32(number) {
			return port, true
		}
	}
	return corev1.ServicePort{}, false
}

func (c *cluster) endpointSlices(ctx context.Context, s corev1.Service) ([]discoveryv1.EndpointSlice, error) {
	path := "/apis/discovery.k8s.io/v1/namespaces/" + s.Namespace + "/endpointslices"
	selector := discoveryv1.LabelServiceName + "=" + s.Name
	list, err := get[discoveryv1.EndpointSliceList](ctx, c, path, query{"labelSelector": selector})
	return list.Items, err
}

// readyBackends returns the ready backends of a Service's port, in one address family.
func readyBackends(endpointSlices []discoveryv1.EndpointSlice, portName string, ipv4 bool) []netip.AddrPort {
	var backends []netip.AddrPort
	for _, slice := range endpointSlices {
		port, found := targetPort(slice, portName)
		if !found {
			continue
		}
		for _, e := range slice.Endpoints {
			// Kubernetes takes an unset condition as ready.
			isReady := e.Conditions.Ready == nil || *e.Conditions.Ready
			if !isReady || len(e.Addresses) == 0 {
				continue
			}
			addr, err := netip.ParseAddr(e.Addresses[0])
			if err == nil && addr.Is4() == ipv4 {
				backends = append(backends, netip.AddrPortFrom(addr, port))
			}
		}
	}
	return backends
}

// targetPort returns the number that a Service's port has on the backends of one slice.
func targetPort(slice discoveryv1.EndpointSlice, portName string) (uint16, bool) {
	for _, port := range slice.Ports {
		name := ""
		if port.Name != nil {
			name = *port.Name
		}
		if name == portName && port.Port != nil {
			return uint16(*port.Port), true
		}
	}
	return 0, false
}
