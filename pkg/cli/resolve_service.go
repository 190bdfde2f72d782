package cli

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// resolveDestination is resolve for the end at which a Service stands for its cluster IPs, and not for its pods.
// It then sets the port and the protocol too. askedNode is asked for Services if the source is on no node.
func (t *tracer) resolveDestination(ctx context.Context, text string, from endpoint, askedNode string) ([]endpoint, error) {
	ref, err := parseReference(text)
	if err != nil || ref.resource != serviceResource {
		return t.resolve(ctx, text)
	}
	node := from.node
	if from.kind == endpointOutside {
		node = askedNode
	}
	return t.unlessPod(ctx, ref, func() ([]endpoint, error) {
		fullName, err := t.fullNameNear(ref, from)
		if err != nil {
			return nil, err
		}
		found, err := t.resolveService(ctx, node, fullName)
		return []endpoint{found}, err
	})
}

// fullNameNear is fullNameOf, but without --namespace it takes that of the source, as the source's own lookup in DNS would.
func (t *tracer) fullNameNear(ref reference, from endpoint) (string, error) {
	if namespace, _, isPod := strings.Cut(from.name, "/"); isPod {
		ref.namespace = cmp.Or(ref.namespace, t.namespace, namespace)
	}
	return t.fullNameOf(ref)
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
