package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// serviceWord marks a Service's name, as in kubectl: svc/NAME, or NAMESPACE/svc/NAME.
const serviceWord = "svc"

// resolveDestination is resolve for an end that may also be a Service. It then sets the port and the protocol too.
// askedNode is asked for Services if the source is on no node.
func (t *tracer) resolveDestination(ctx context.Context, text string, from endpoint, askedNode string) (endpoint, error) {
	node := from.node
	if from.kind == endpointOutside {
		node = askedNode
	}
	switch parts := strings.Split(text, "/"); {
	case len(parts) == 3 && parts[1] == serviceWord:
		return t.resolveService(ctx, node, parts[0]+"/"+parts[2])
	case len(parts) != 2 || parts[0] != serviceWord:
		return t.resolve(ctx, text)
	}

	// svc is a valid namespace too, and a pod there comes first.
	pod, podErr := t.searchPod(ctx, text)
	if podErr == nil {
		return pod, nil
	}
	fullName, err := t.qualifyNear(strings.TrimPrefix(text, serviceWord+"/"), from)
	if err != nil {
		return endpoint{}, err
	}
	found, err := t.resolveService(ctx, node, fullName)
	if err != nil && !errors.Is(podErr, errNoPod) {
		return endpoint{}, fmt.Errorf("%w. It may be a pod: %w", err, podErr)
	}
	return found, err
}

// qualifyNear is qualify, but without --namespace it takes that of the source, as the source's own lookup in DNS would.
func (t *tracer) qualifyNear(name string, from endpoint) (string, error) {
	if namespace, _, isPod := strings.Cut(from.name, "/"); isPod && t.namespace == "" {
		return namespace + "/" + name, nil
	}
	return t.qualify(name)
}

// resolveService returns the cluster IPs of the Service namespace/name, as a node knows them.
func (t *tracer) resolveService(ctx context.Context, node, fullName string) (endpoint, error) {
	list, err := t.listServices(ctx, node, inspect.Request{Service: fullName})
	if err = cmp.Or(err, list.unknown); err != nil {
		return endpoint{}, fmt.Errorf("look for Service %s: %w", fullName, err)
	}
	i := slices.IndexFunc(list.services, func(s api.Service) bool { return s.Name == fullName })
	if i < 0 {
		// The suggestions are a courtesy, so an incomplete list will do.
		all, _ := t.listServices(ctx, node, inspect.Request{})
		return endpoint{}, noSuchService(fullName, all.services)
	}

	s := list.services[i]
	frontends := filter(s.Frontends, func(frontend api.Frontend) bool { return frontend.Kind == inspect.ClusterIP })
	if len(frontends) == 0 {
		why := cmp.Or(s.Problem, "it is headless, or left to another program")
		return endpoint{}, fmt.Errorf("the Service %s has no cluster IP to trace: %s", fullName, why)
	}
	found := endpoint{name: "Service " + fullName, kind: endpointOutside}
	for _, frontend := range frontends {
		found.addresses = append(found.addresses, frontend.Address.Addr())
	}
	slices.SortFunc(found.addresses, netip.Addr.Compare)
	found.addresses = slices.Compact(found.addresses)
	return found, t.choosePort(fullName, frontends)
}

// serviceReferences lists the Services as a trace takes them.
func (o *options) serviceReferences(ctx context.Context) ([]string, error) {
	names, err := o.serviceNames(ctx)
	for i, name := range names {
		names[i] = strings.Replace(name, "/", "/"+serviceWord+"/", 1)
	}
	return names, err
}
