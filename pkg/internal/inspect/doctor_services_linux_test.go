package inspect

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/plait-net/plait/pkg/api"
)

func TestDoctorNamesAFewOfManyServicesWithoutEndpoints(t *testing.T) {
	empty := api.Frontend{Kind: ClusterIP, Protocol: "TCP", Address: netip.MustParseAddrPort("10.96.0.7:81")}
	served := empty
	served.Backends.Endpoints = []netip.AddrPort{netip.MustParseAddrPort("10.244.1.2:8080")}
	services := []api.Service{
		{Name: "a/well", Frontends: []api.Frontend{served}},
		{Name: "a/partly", Frontends: []api.Frontend{served, empty}},
	}
	for i := range 10_000 {
		services = append(services, api.Service{Name: fmt.Sprint("b/", i), Frontends: []api.Frontend{empty}})
	}
	d := &doctor{noted: map[string]bool{}, node: &node{
		status:   func() (api.Status, error) { return api.Status{ServiceMode: api.ServicesForPods}, nil },
		services: func() ([]api.Service, error) { return services, nil },
	}}
	d.checkServices()

	const want = ": a/partly (at 10.96.0.7:81/TCP), b/0, b/1, b/2, b/3, b/4, b/5, b/6, and 9993 more"
	if len(d.checks) != 1 || d.checks[0].Result != Pass || !d.checks[0].Note || !strings.HasSuffix(d.checks[0].Detail, want) {
		t.Errorf("got %+v, want one note that passes", d.checks)
	}
}
