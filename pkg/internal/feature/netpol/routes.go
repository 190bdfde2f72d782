package netpol

import (
	"net/http"
	"strings"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/policy"
	"github.com/plait-net/plait/pkg/internal/server"
)

func (n *netpol) AddRoutes(mux *http.ServeMux) {
	mux.Handle("GET /v1/policies", server.JSON(n.listPolicies))
	mux.Handle("GET /v1/cluster-policies", server.JSON(n.listClusterPolicies))
	mux.Handle("POST /v1/egress-rule", server.JSON(n.egressRule))
}

func (n *netpol) listPolicies(*http.Request) ([]api.Policy, error) {
	if src := n.source.Load(); src != nil {
		return src.store.InForce(), nil
	}
	return []api.Policy{}, nil
}

func (n *netpol) listClusterPolicies(*http.Request) ([]api.ClusterPolicy, error) {
	if src := n.source.Load(); src != nil {
		return src.store.ClusterInForce(), nil
	}
	return []api.ClusterPolicy{}, nil
}

func (n *netpol) egressRule(r *http.Request) (uint32, error) {
	c, err := server.Decode[api.Connection](r)
	src := n.source.Load()
	if err != nil || src == nil {
		return 0, err
	}
	return src.store.Allows(c.Source, c.Destination, policy.ParseProtocol(strings.ToUpper(c.Protocol))), nil
}
