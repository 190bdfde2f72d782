package suggest

import (
	"maps"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/pkg/api"
)

// Frontend is the port of a Service that a call went through.
type Frontend struct {
	// Service is namespace/name.
	Service  string
	Protocol string
	Address  netip.AddrPort
}

// serviceUse is a frontend, and its caller's name. Another caller may have had the same address.
type serviceUse struct {
	caller   string
	frontend Frontend
}

// Frontends returns those whose endpoints Make needs, in no order.
func (t *Traffic) Frontends() []Frontend {
	frontends := map[Frontend]bool{}
	for _, p := range t.passes {
		for use := range p.services {
			frontends[use.frontend] = true
		}
	}
	return slices.Collect(maps.Keys(frontends))
}

// frontendsOf returns those through which a source has taken the route.
func (p *passes) frontendsOf(source api.Party) []Frontend {
	var frontends []Frontend
	for use := range p.services {
		if use.caller == source.Name {
			frontends = append(frontends, use.frontend)
		}
	}
	return frontends
}

// addEndpoints allows a call to all endpoints of its Services, since the next one may go to any of them.
func (p *plan) addEndpoints(c call) {
	for _, frontend := range c.frontends {
		for _, endpoint := range p.cluster.Endpoints[frontend] {
			other := c
			other.destination = p.partyOf(endpoint, c.destination)
			p.addCall(other)
		}
	}
}

// partyOf tells whether an endpoint that names no pod is one all the same.
func (p *plan) partyOf(endpoint, reached api.Party) api.Party {
	switch {
	case endpoint.Kind == api.PartyPod:
	case endpoint.Address == reached.Address:
		endpoint.Kind = reached.Kind
		endpoint.Name = reached.Name
	case len(p.byAddress[endpoint.Address]) > 0:
		endpoint.Kind = api.PartyPod
	}
	return endpoint
}
