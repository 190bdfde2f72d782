package cli

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/plait-net/plait/pkg/api"
)

// nodeServing is fakeNode for an agent that lists the given Services, whatever it is asked for.
func nodeServing(t *testing.T, services ...api.Service) string {
	t.Helper()
	agent := healthyAgent()
	agent["/v1/status"] = api.Status{Node: "east", ServiceMode: api.ServicesForPods}
	agent["/v1/services"] = services
	return fakeNode(t, agent)
}

func clusterIP(address, portName string, endpoints int) api.Frontend {
	frontend := api.Frontend{Kind: "ClusterIP", Protocol: "TCP", Address: netip.MustParseAddrPort(address), PortName: portName}
	for i := range endpoints {
		addr := netip.AddrFrom4([4]byte{10, 244, 1, byte(endpoints - i)})
		frontend.Backends.Endpoints = append(frontend.Backends.Endpoints, netip.AddrPortFrom(addr, 8080))
	}
	return frontend
}

// mustPrint checks that a command succeeds and prints all of parts, and returns its output.
func mustPrint(t *testing.T, args string, parts ...string) string {
	t.Helper()
	out, err := plaitctl(t, args)
	for _, part := range parts {
		if err != nil || !strings.Contains(out, part) {
			t.Errorf("%s lacks %q, with the error %v:\n%s", args, part, err, out)
		}
	}
	return out
}

func TestLongListsOfEndpointsAreSortedAndCut(t *testing.T) {
	node := nodeServing(t, api.Service{Name: "shop/db", Frontends: []api.Frontend{clusterIP("10.96.0.7:80", "", 200)}})
	mustPrint(t, "services"+node, "10.244.1.1:8080,10.244.1.2:8080 +198")
	mustPrint(t, "services shop/db"+node, "10.244.1.32:8080\n", "and 168 more; -o wide lists all")
	mustPrint(t, "services db -n shop -o wide"+node, "10.244.1.200:8080\n")
	mustPrint(t, "services -n other -o json"+node, "[]\n")
}

func TestServicesArePrintedAsText(t *testing.T) {
	const evil = "evil\x1b[2J\u009b"
	node := nodeServing(t, api.Service{
		Name:      "shop/" + evil,
		Problem:   "problem " + evil,
		Frontends: []api.Frontend{clusterIP("10.96.0.7:80", evil, 1)},
	})
	for _, args := range []string{"services", "services any", "services -o json", "services -o yaml"} {
		if out := mustPrint(t, args+node, `shop/evil\`, `problem evil\`); strings.ContainsAny(out, "\x1b\u009b") {
			t.Errorf("%s prints %q", args, out)
		}
	}
}

func TestServicesSaysWhyAnAgentHasNone(t *testing.T) {
	settings := map[string]string{"replaceKubeProxy": "false"}
	for want, status := range map[string]api.Status{
		"may not read Services":         {Ready: true, Settings: settings, ServiceMode: api.ServicesLeft},
		"has not read any Services yet": {Settings: settings},
		"follows a nodes file":          {Ready: true, Settings: settings},
		"older release, v1":             {Ready: true, Version: "v1"},
	} {
		mustRefuse(t, want, "services"+fakeNode(t, routes{"/v1/status": status}), want)
	}
}

func TestTraceRefusesAServiceThatItCannotPinDown(t *testing.T) {
	node := nodeServing(t,
		api.Service{Name: "default/db", Frontends: []api.Frontend{
			clusterIP("10.96.0.7:80", "http", 1),
			clusterIP("10.96.0.7:443", "https", 1),
		}},
		api.Service{Name: "default/huge", Problem: "it has too many endpoints"},
	)
	mustRefuse(t, "two ports", "trace web svc/db"+node, "with --port: http 80/TCP, https 443/TCP")
	mustRefuse(t, "protocol", "trace web svc/db --port http --protocol udp"+node, "has no such port")
	mustRefuse(t, "number", "trace web svc/db --port 65536"+node, "up to 65535")
	mustRefuse(t, "refused", "trace web svc/huge"+node, "too many endpoints")

	unlisted := healthyAgent()
	unlisted["/v1/status"] = api.Status{Node: "east", ServiceMode: api.ServicesForPods}
	mustRefuse(t, "failed list", "trace web 10.96.0.7"+fakeNode(t, unlisted), injected)
}
