package services

import (
	"net/http"
	"net/netip"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/server"
	"github.com/plait-net/plait/pkg/internal/service"
)

func (s *services) AddRoutes(mux *http.ServeMux) {
	mux.Handle("GET /v1/services", server.JSON(s.list))
}

func (s *services) list(r *http.Request) ([]api.Service, error) {
	all := []api.Service{}
	if !s.listing.Load() {
		return all, nil
	}
	name := r.URL.Query().Get("name")
	for _, served := range s.store.Served() {
		if name == "" || name == served.Name {
			all = append(all, describe(served))
		}
	}
	return all, nil
}

func describe(served *service.Served) api.Service {
	described := api.Service{
		Name:            served.Name,
		UID:             served.UID,
		Frontends:       make([]api.Frontend, len(served.Frontends)),
		AffinitySeconds: int(served.Affinity),
		HealthPort:      int(served.HealthPort),
		Problem:         served.Problem,
	}
	for i, frontend := range served.Frontends {
		described.Frontends[i] = api.Frontend{
			Kind:         frontend.Kind.String(),
			Protocol:     service.ProtocolName(frontend.Protocol),
			Address:      frontend.Address,
			PortName:     frontend.PortName,
			Backends:     describeBackends(frontend.Backends),
			SourceRanges: frontend.SourceRanges,
		}
		if frontend.Outside != nil {
			described.Frontends[i].Outside = new(describeBackends(frontend.Outside))
		}
	}
	return described
}

func describeBackends(backends *service.Backends) api.Backends {
	described := api.Backends{Endpoints: backends.Endpoints, Drop: backends.Drop}
	if described.Endpoints == nil {
		described.Endpoints = []netip.AddrPort{} // JSON has an empty list then, not null
	}
	return described
}
