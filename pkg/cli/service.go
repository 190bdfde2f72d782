package cli

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// service is a Service's port, and where kube-proxy sends it.
type service struct {
	name     string
	problem  string
	backends []netip.AddrPort
}

// findService returns nil unless an address is a Service's, or a node port on a node.
func (t *tracer) findService(ctx context.Context, to netip.AddrPort, onNode bool) *service {
	c, err := t.cluster()
	if err != nil {
		return nil
	}
	list, _ := get[corev1.ServiceList](ctx, c, "/api/v1/services")
	for _, s := range list.Items {
		own := slices.Contains(slices.Concat(s.Spec.ClusterIPs, s.Spec.ExternalIPs), to.Addr().String()) ||
			slices.ContainsFunc(s.Status.LoadBalancer.Ingress, func(i corev1.LoadBalancerIngress) bool { return i.IP == to.Addr().String() })
		i := slices.IndexFunc(s.Spec.Ports, func(p corev1.ServicePort) bool {
			return strings.EqualFold(string(p.Protocol), t.protocol) && (own && (int(p.Port) == int(to.Port()) || !t.portGiven) || onNode && int(p.NodePort) == int(to.Port()))
		})
		found := &service{name: s.Namespace + "/" + s.Name}
		if i < 0 && own {
			found.problem = fmt.Sprintf("has no %s port %d", t.protocol, to.Port())
			return found
		} else if i < 0 {
			continue
		}
		endpoints, err := get[discoveryv1.EndpointSliceList](ctx, c, "/apis/discovery.k8s.io/v1/namespaces/"+s.Namespace+"/endpointslices", "labelSelector", discoveryv1.LabelServiceName+"="+s.Name)
		if found.backends = backends(endpoints, s.Spec.Ports[i].Name, to.Addr()); err != nil {
			found.problem = "has backends that cannot be read: " + err.Error()
		} else if len(found.backends) == 0 {
			found.problem = "has no ready backend"
		}
		return found
	}
	return nil
}

func backends(list discoveryv1.EndpointSliceList, port string, like netip.Addr) (ready []netip.AddrPort) {
	for _, slice := range list.Items {
		i := slices.IndexFunc(slice.Ports, func(p discoveryv1.EndpointPort) bool {
			return p.Port != nil && (p.Name == nil && port == "" || p.Name != nil && *p.Name == port)
		})
		for _, e := range slice.Endpoints {
			if i < 0 || len(e.Addresses) == 0 || e.Conditions.Ready != nil && !*e.Conditions.Ready {
				continue
			}
			if addr, err := netip.ParseAddr(e.Addresses[0]); err == nil && addr.Is4() == like.Is4() {
				ready = append(ready, netip.AddrPortFrom(addr, uint16(*slice.Ports[i].Port)))
			}
		}
	}
	return ready
}

// throughService traces to the host, and from there to each backend, as kube-proxy would send it on.
func (t *tracer) throughService(ctx context.Context, from, to end, p inspect.Packet, s *service) (j journey, err error) {
	const most = 5
	j = journey{Outcome: inspect.ToHost, Source: p.Source, Destination: p.Destination}
	node, nodePort := t.nameOf(ctx, from.node), to.kind == endNode
	own := !nodePort || to.node == node // the client's own node translates it
	if nodePort {
		node = to.node
	}
	if from.kind == endPod {
		first := p
		if own { // and so judges it by the backend
			first.Client = netip.Addr{}
		} else {
			p.Client = netip.Addr{}
		}
		if j.Request, _, j.Verdict, err = t.follow(ctx, from.node, first); err != nil || j.Request[0].Outcome == inspect.Dropped {
			j.Outcome = inspect.Dropped
			return j, err
		}
	}
	j.Verdict = fmt.Sprintf("handed to the host %s, where kube-proxy takes over: Service %s ", node, s.name)
	if s.problem != "" {
		j.Verdict, j.Outcome = j.Verdict+s.problem, inspect.Dropped
		return j, nil
	}
	reached := 0
	for _, backend := range s.backends[:min(len(s.backends), most)] {
		onward, server := p, t.locate(ctx, backend.Addr())
		switch onward.Destination = backend; {
		case server.kind != endPod && onward.Client.IsValid(): // it never comes back into the switch, but its rules count
		case backend.Addr() == p.Source.Addr():
			onward.Side, onward.Client = inspect.FromHost, netip.Addr{}
		case nodePort && (from.kind != endNode || !own): // masqueraded
			onward.Side, onward.Source = inspect.FromGateway, t.viaGateway(ctx, node, inspect.Packet{Side: inspect.FromHost, Source: netip.AddrPortFrom(p.Destination.Addr(), p.Source.Port())}).Source
		case from.kind == endPod:
			onward.Side = inspect.FromGateway
		}
		b, err := t.travel(ctx, node, server, onward)
		if err != nil {
			return j, err
		}
		if j.Backends = append(j.Backends, b); b.Outcome != inspect.Dropped {
			reached++
		}
	}
	if j.Verdict += fmt.Sprintf("can reach %d of the %d backends traced", reached, len(j.Backends)); reached < len(j.Backends) {
		j.Outcome = inspect.Dropped
	}
	if len(s.backends) > most {
		j.Verdict += fmt.Sprintf(", of %d in all", len(s.backends))
	}
	return j, nil
}
