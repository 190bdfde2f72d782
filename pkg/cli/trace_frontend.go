package cli

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// service is the frontend of a Service that a packet is for.
type service struct {
	name     string
	frontend api.Frontend
	// missingPort is set if the Service has the packet's address, but not its port. frontend then only describes the packet.
	missingPort string
	// mode is that of the agent which has described it, or "" if the API server has.
	mode api.ServiceMode
}

func (s *service) fromAgent() bool { return s.mode != "" }

// serviceList is what is known of the Services on one node.
type serviceList struct {
	services []api.Service
	// mode is that of the node's agent if the list is from there, and "" if it is from the API server.
	mode api.ServiceMode
	// unknown says why neither can be asked.
	unknown error
}

// listServices asks a node's agent for the Services that a request selects.
// If that leaves them to kube-proxy or is down, it asks the API server for all.
func (t *tracer) listServices(ctx context.Context, node string, request inspect.Request) (serviceList, error) {
	agent, agentErr := t.ask(ctx, node, inspect.Request{Operation: inspect.OpStatus})
	if mode := agent.Status.ServiceMode; inspect.ListsServices(mode) {
		request.Operation = inspect.OpServices
		reply, err := t.ask(ctx, node, request)
		return serviceList{services: reply.Services, mode: mode}, err
	}
	c, err := t.cluster()
	if errors.Is(err, errNoCluster) {
		if agentErr == nil {
			agentErr = errors.New("the agent knows no Services")
		}
		return serviceList{unknown: fmt.Errorf("%w, and there is no kubeconfig", agentErr)}, nil
	}
	if err != nil {
		return serviceList{}, err
	}
	services, err := c.services(ctx)
	return serviceList{services: services}, err
}

// findService returns the Service behind a destination, or nil if there is none, or no way to know.
func (t *tracer) findService(ctx context.Context, from, to endpoint, called netip.AddrPort) (*service, error) {
	mayBeNode := to.kind == endpointNode || t.nodesErr != nil
	s, err := t.serviceOnNode(ctx, from.node, called, mayBeNode)
	if s == nil || !s.fromAgent() || t.nodesErr != nil {
		return s, err
	}
	if s.frontend.Kind != inspect.NodePort || s.frontend.Address == called {
		return s, nil
	}

	// A node port is served by the node that is called, which may have other endpoints and another proxy.
	if !t.reachesOtherNodes() && !t.isLocalName(ctx, to.node) {
		return nil, nil
	}
	s, err = t.serviceOnNode(ctx, to.node, called, mayBeNode)
	if s != nil && s.mode == api.ServicesForAll && s.frontend.Address != called {
		return nil, nil // unlike kube-proxy, Plait serves node ports on a node's primary addresses alone
	}
	return s, err
}

// serviceOnNode is findService as one node sees it.
func (t *tracer) serviceOnNode(ctx context.Context, node string, called netip.AddrPort, toNode bool) (*service, error) {
	list, err := t.listServices(ctx, node, inspect.Request{Called: called})
	if err != nil {
		return nil, fmt.Errorf("cannot tell whether %s is a Service's: list Services: %w", called.Addr(), err)
	}
	s := t.matchFrontend(list, called, toNode)
	if s == nil || s.fromAgent() || s.missingPort != "" {
		return s, nil
	}

	c, _ := t.cluster() // the list has come from there
	endpointSlices, err := c.endpointSlices(ctx, s.name)
	if err != nil {
		return nil, fmt.Errorf("list the backends of Service %s: %w", s.name, err)
	}
	s.frontend.Backends.Endpoints = readyBackends(endpointSlices, s.frontend.PortName, called.Addr().Is4())
	return s, nil
}

// matchFrontend returns the first frontend that a packet is for, so without --port a Service's first port.
// Node ports count only if toNode says that the address may be a node's.
func (t *tracer) matchFrontend(list serviceList, called netip.AddrPort, toNode bool) *service {
	var portless *service
	for _, s := range list.services {
		for _, frontend := range s.Frontends {
			atAddress := frontend.Kind != inspect.NodePort && frontend.Address.Addr() == called.Addr()
			atNodePort := toNode && isNodePort(frontend, called)
			if t.hasProtocol(frontend) && (atNodePort || atAddress && t.hasPort(frontend)) {
				return &service{name: s.Name, frontend: frontend, mode: list.mode}
			}
			// Several Services may share an address. A node that has it too may answer on other ports itself.
			if atAddress && portless == nil && (!toNode || frontend.Kind == inspect.ClusterIP) {
				asCalled := api.Frontend{Kind: frontend.Kind, Protocol: t.protocol, Address: called}
				portless = &service{name: s.Name, frontend: asCalled, missingPort: t.wantedPort(), mode: list.mode}
			}
		}
	}
	return portless
}

// isNodePort reports whether a frontend is a node port with the number and the family that are called, on any node.
func isNodePort(frontend api.Frontend, called netip.AddrPort) bool {
	addr := frontend.Address.Addr()
	hasFamily := !addr.IsValid() || addr.Is4() == called.Addr().Is4()
	return frontend.Kind == inspect.NodePort && hasFamily && frontend.Address.Port() == called.Port()
}
