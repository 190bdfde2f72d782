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
	"k8s.io/apimachinery/pkg/labels"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/suggest"
)

// readEndpoints returns the endpoints behind some frontends, and records their pods.
func (r *podRecord) readEndpoints(ctx context.Context, frontends []suggest.Frontend) map[suggest.Frontend][]api.Party {
	endpoints := map[suggest.Frontend][]api.Party{}
	for _, frontend := range frontends {
		var err error
		endpoints[frontend], err = r.endpointsOf(ctx, frontend)
		r.fail("read the endpoints of the Service "+frontend.Service+", so only those that were reached are allowed", err)
	}
	return endpoints
}

func (r *podRecord) endpointsOf(ctx context.Context, frontend suggest.Frontend) ([]api.Party, error) {
	namespace, name, _ := strings.Cut(frontend.Service, "/")
	if unfitForPath(namespace) || unfitForPath(name) {
		return nil, errors.New("that cannot be the name of a Service")
	}
	service, err := get[corev1.Service](ctx, r.cluster, serviceResource.path(namespace)+"/"+name, nil)
	if err != nil {
		return nil, err
	}
	portName, err := portNameOf(service, frontend)
	if err != nil {
		return nil, err
	}
	endpointSlices, err := r.cluster.endpointSlices(ctx, frontend.Service)
	if err != nil {
		return nil, err
	}
	var pods []corev1.Pod
	if len(service.Spec.Selector) > 0 {
		if pods, err = r.list(ctx, namespace, labels.Set(service.Spec.Selector).String()); err != nil {
			return nil, err
		}
	}
	onHost := map[string]bool{}
	for _, pod := range pods {
		onHost[pod.Namespace+"/"+pod.Name] = pod.Spec.HostNetwork
	}
	return endpointParties(endpointSlices, portName, frontend.Address.Addr().Is4(), onHost), nil
}

// portNameOf returns the name of the Service's port that a frontend belongs to.
func portNameOf(service corev1.Service, called suggest.Frontend) (string, error) {
	frontends := frontendsOf(service)
	asNodePort := netip.AddrPortFrom(netip.Addr{}, called.Address.Port())
	for _, address := range []netip.AddrPort{called.Address, asNodePort} {
		fits := func(f api.Frontend) bool { return f.Protocol == called.Protocol && f.Address == address }
		if i := slices.IndexFunc(frontends, fits); i >= 0 {
			return frontends[i].PortName, nil
		}
	}
	return "", fmt.Errorf("it no longer has %s %s", called.Protocol, called.Address)
}

// endpointParties also returns those that are not ready yet. No selector fits the pods in onHost, so they get no name.
func endpointParties(endpointSlices []discoveryv1.EndpointSlice, portName string, ipv4 bool, onHost map[string]bool) []api.Party {
	var parties []api.Party
	for _, slice := range endpointSlices {
		port, hasPort := targetPort(slice, portName)
		for _, e := range slice.Endpoints {
			if !hasPort || len(e.Addresses) == 0 {
				continue
			}
			addr, err := netip.ParseAddr(e.Addresses[0])
			if err != nil || addr.Is4() != ipv4 {
				continue
			}
			party := api.Party{Address: addr, Port: port}
			if ref := e.TargetRef; ref != nil && ref.Kind == "Pod" && !onHost[slice.Namespace+"/"+ref.Name] {
				party.Kind = api.PartyPod
				party.Name = slice.Namespace + "/" + ref.Name
			}
			parties = append(parties, party)
		}
	}
	return parties
}
