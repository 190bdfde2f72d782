package lab

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"github.com/plait-net/plait/pkg/api"
)

// The collections of the default namespace.
const (
	ServicesPath = "/api/v1/namespaces/default/services"
	SlicesPath   = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"
)

// ServicePort is the port of each Service that API.Service makes, over TCP, UDP and SCTP. It leads to EchoPort.
const ServicePort = 80

// Service makes or changes a Service of the lab's families, and returns its cluster IPs with ServicePort.
// spec has more fields of its spec, as YAML without braces.
func (a *API) Service(name, spec string) (clusterIPs []netip.AddrPort) {
	a.lab.t.Helper()
	families := map[Families]string{
		IPv4:      "ipFamilies: [IPv4]",
		IPv6:      "ipFamilies: [IPv6]",
		DualStack: "ipFamilyPolicy: RequireDualStack",
	}
	ports := fmt.Sprintf("ports: [{name: tcp, port: %d, protocol: TCP}, {name: udp, port: %[1]d, protocol: UDP},"+
		" {name: sctp, port: %[1]d, protocol: SCTP}]", ServicePort)
	fields := fmt.Sprintf("metadata: {name: %s}, spec: {%s, %s, %s}", name, families[a.lab.Families], ports, spec)
	Must(a.lab.t, a.Apply(ServicesPath, name, "v1", "Service", fields))
	var made corev1.Service
	a.Get(ServicesPath+"/"+name, &made)
	for _, ip := range made.Spec.ClusterIPs {
		if ip != corev1.ClusterIPNone {
			clusterIPs = append(clusterIPs, netip.AddrPortFrom(netip.MustParseAddr(ip), ServicePort))
		}
	}
	return clusterIPs
}

// Endpoint is an echo service behind a Service.
type Endpoint struct {
	Addresses []netip.Addr
	Node      string
	// More has further fields of its entry in a slice, as YAML without braces.
	More string
}

// Endpoint returns the pod as one, with further fields of its entry.
func (p *Pod) Endpoint(more ...string) Endpoint {
	return Endpoint{Addresses: p.Addresses, Node: p.Node.Name, More: strings.Join(more, ", ")}
}

// Endpoints sets the EndpointSlices of a Service that API.Service makes, as a controller would.
func (a *API) Endpoints(name string, endpoints ...Endpoint) {
	a.lab.t.Helper()
	ports := fmt.Sprintf("[{name: tcp, port: %d, protocol: TCP}, {name: udp, port: %[1]d, protocol: UDP},"+
		" {name: sctp, port: %[1]d, protocol: SCTP}]", EchoPort)
	for _, family := range []string{"IPv4", "IPv6"} {
		var entries []string
		for _, e := range endpoints {
			for _, addr := range e.Addresses {
				if addr.Is4() == (family == "IPv4") {
					entries = append(entries, fmt.Sprintf(`{addresses: ["%s"], nodeName: %s, %s}`, addr, e.Node, e.More))
				}
			}
		}
		slice := name + "-" + strings.ToLower(family)
		fields := fmt.Sprintf("metadata: {name: %s, labels: {kubernetes.io/service-name: %s}}, "+
			"addressType: %s, ports: %s, endpoints: [%s]", slice, name, family, ports, strings.Join(entries, ", "))
		Must(a.lab.t, a.Apply(SlicesPath, slice, "discovery.k8s.io/v1", "EndpointSlice", fields))
	}
}

// WaitService waits until the agent has a Service of the default namespace that check accepts,
// and the datapath has followed.
func (n *Node) WaitService(name string, check func(api.Service) error) {
	n.t.Helper()
	Eventually(n.t, fmt.Sprintf("%s has the Service %s", n.Name, name), func() error {
		found, err := n.Client.Services(Context(n.t), "default/"+name)
		if err != nil || len(found) == 0 {
			return errors.Join(errors.New("it has none"), err)
		}
		return check(found[0])
	})
	// The agent answers this between two steps, so after the commit.
	_, err := n.Client.Flows(Context(n.t))
	Must(n.t, err)
	n.Settle()
}

// WaitEndpoints waits until each cluster IP of a Service leads to just the given endpoints.
func (n *Node) WaitEndpoints(name string, endpoints ...Endpoint) {
	n.t.Helper()
	n.WaitService(name, func(service api.Service) error {
		for _, frontend := range service.Frontends {
			var want []netip.AddrPort
			for _, e := range endpoints {
				for _, addr := range e.Addresses {
					if addr.Is4() == frontend.Address.Addr().Is4() {
						want = append(want, Echo(addr))
					}
				}
			}
			have := slices.SortedFunc(slices.Values(frontend.Backends.Endpoints), netip.AddrPort.Compare)
			slices.SortFunc(want, netip.AddrPort.Compare)
			if frontend.Kind == "ClusterIP" && !slices.Equal(have, want) {
				return fmt.Errorf("%s leads to %v, and not to %v", frontend.Address, have, want)
			}
		}
		return nil
	})
}
