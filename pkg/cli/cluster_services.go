package cli

import (
	"context"
	"net/netip"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// services lists the Services of all namespaces as an agent would, but without backends.
func (c *cluster) services(ctx context.Context) ([]api.Service, error) {
	list, err := get[corev1.ServiceList](ctx, c, "/api/v1/services", nil)
	var services []api.Service
	for _, s := range list.Items {
		services = append(services, api.Service{Name: s.Namespace + "/" + s.Name, Frontends: frontendsOf(s)})
	}
	return services, err
}

// frontendsOf gives a node port no address, since it is on every node.
func frontendsOf(s corev1.Service) []api.Frontend {
	var frontends []api.Frontend
	for _, port := range s.Spec.Ports {
		add := func(kind string, addr netip.Addr, number int32) {
			frontends = append(frontends, api.Frontend{
				Kind:     kind,
				Protocol: string(port.Protocol),
				Address:  netip.AddrPortFrom(addr, uint16(number)),
				PortName: port.Name,
			})
		}
		addAll := func(kind string, ips ...string) {
			for _, ip := range ips {
				if addr, err := netip.ParseAddr(ip); err == nil {
					add(kind, addr, port.Port)
				}
			}
		}
		addAll(inspect.ClusterIP, s.Spec.ClusterIPs...)
		addAll(inspect.ExternalIP, s.Spec.ExternalIPs...)
		for _, ingress := range s.Status.LoadBalancer.Ingress {
			addAll(inspect.LoadBalancer, ingress.IP)
		}
		if port.NodePort != 0 {
			add(inspect.NodePort, netip.Addr{}, port.NodePort)
		}
	}
	return frontends
}

// endpointSlices returns those of the Service namespace/name.
func (c *cluster) endpointSlices(ctx context.Context, fullName string) ([]discoveryv1.EndpointSlice, error) {
	namespace, name, _ := strings.Cut(fullName, "/")
	path := "/apis/discovery.k8s.io/v1/namespaces/" + namespace + "/endpointslices"
	selector := discoveryv1.LabelServiceName + "=" + name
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
