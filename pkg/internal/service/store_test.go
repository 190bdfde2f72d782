package service

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	"sigs.k8s.io/yaml"
)

var (
	east = Node{Name: "east", Zone: "a", Addresses: []netip.Addr{netip.MustParseAddr("192.0.2.11")}}
	pods = Subnets{Contain: netip.MustParsePrefix("10.244.0.0/16").Contains, Version: 1}
)

func parse[T any](t testing.TB, format string, args ...any) *T {
	t.Helper()
	object := new(T)
	if err := yaml.UnmarshalStrict(fmt.Appendf(nil, format, args...), object); err != nil {
		t.Fatal(err)
	}
	return object
}

// web is a Service with the port 80 at 10.96.0.1, and more fields in its spec.
func web(t testing.TB, spec, status string) *Service {
	return ReadService(parse[corev1.Service](t, `{metadata: {namespace: shop, name: web},
  spec: {clusterIPs: [10.96.0.1], ports: [{name: main, port: 80, nodePort: 30080}], %s}, status: {%s}}`, spec, status))
}

func slice(t testing.TB, name, service string, port int, endpoints ...string) *Slice {
	return ReadSlice(parse[discoveryv1.EndpointSlice](t, `{metadata: {namespace: shop, name: %s,
  labels: {kubernetes.io/service-name: %s}}, addressType: IPv4, ports: [{name: main, port: %d}, {name: other, port: 1}],
  endpoints: [%s]}`, name, service, port, strings.Join(endpoints, ", ")), east.Name)
}

// at is an endpoint with the last byte of its address, and more fields.
func at(host int, fields ...string) string {
	return fmt.Sprintf("{addresses: [10.244.1.%d], %s}", host, strings.Join(fields, ", "))
}

func compile(node Node, services []*Service, all []*Slice) []*Served {
	store := NewStore(func() {})
	store.Services().Replace(services)
	store.Slices().Replace(all)
	store.Compile(node, pods)
	return store.Served()
}

func describe(backends *Backends) string {
	var hosts []string
	for _, endpoint := range backends.Endpoints {
		hosts = append(hosts, strings.TrimSuffix(strings.TrimPrefix(endpoint.String(), "10.244.1."), ":8080"))
	}
	slices.Sort(hosts)
	switch {
	case backends.Drop:
		return "drop"
	case len(hosts) == 0:
		return "refuse"
	}
	return strings.Join(hosts, " ")
}

const (
	here     = "nodeName: east"
	unready  = "conditions: {ready: false, serving: false}"
	draining = "conditions: {ready: false, terminating: true}"
	gone     = "conditions: {ready: false, serving: false, terminating: true}"
	forEast  = "hints: {forNodes: [{name: east}], forZones: [{name: b}]}"
	forWest  = "hints: {forNodes: [{name: west}], forZones: [{name: a}]}"
	forZoneA = "hints: {forZones: [{name: c}, {name: a}]}"
	forOther = "hints: {forZones: [{name: aa}]}"
)

func TestEndpointsAreChosenByConditionsPolicyAndHints(t *testing.T) {
	for name, c := range map[string]struct {
		endpoints      []string
		cluster, local string
	}{
		"none":                       {nil, "refuse", "refuse"},
		"unset conditions are ready": {[]string{at(1), at(2, here), at(3, unready)}, "1 2", "2"},
		"only elsewhere":             {[]string{at(1)}, "1", "drop"},
		"ready before terminating":   {[]string{at(1), at(2, here, draining)}, "1", "2"},
		"terminating as last resort": {[]string{at(1, draining), at(2, gone, here)}, "1", "drop"},
		"none serving":               {[]string{at(1, gone), at(2, unready, here)}, "refuse", "refuse"},
		"node hints before zones":    {[]string{at(1, forEast), at(2, forWest, here)}, "1", "2"},
		"zone if no node is ours":    {[]string{at(1, forWest), at(2, forOther)}, "1", "drop"},
		"zone hints":                 {[]string{at(1, forZoneA), at(2, forOther), at(3, unready)}, "1", "drop"},
		"one without a hint":         {[]string{at(1, forZoneA), at(2)}, "1 2", "drop"},
		"no hint for us":             {[]string{at(1, forOther), at(2, forZoneA, unready)}, "1", "drop"},
		"the better of two":          {[]string{at(1, unready), at(1, here), at(1)}, "1", "1"},
		"first address alone":        {[]string{"{addresses: [10.244.1.1, 10.244.1.2]}"}, "1", "drop"},
		"loopback":                   {[]string{"{addresses: [127.0.0.1]}"}, "refuse", "refuse"},
	} {
		service := web(t, "internalTrafficPolicy: Local, externalTrafficPolicy: Local", "")
		frontends := compile(east, []*Service{service}, []*Slice{slice(t, "a", "web", 8080, c.endpoints...)})[0].Frontends
		clusterIP, nodePort := frontends[0], frontends[1]
		got := []string{describe(nodePort.Backends), describe(nodePort.Outside), describe(clusterIP.Backends)}
		if want := []string{c.cluster, c.local, c.local}; !slices.Equal(got, want) {
			t.Errorf("%s: the node port from inside and outside, and the cluster IP, lead to %q, want %q", name, got, want)
		}
	}
}

func TestSlicesMayDifferInTheirPortsAndRepeatAnEndpoint(t *testing.T) {
	all := []*Slice{slice(t, "a", "web", 8080, at(1), at(2)), slice(t, "b", "web", 8080, at(2)), slice(t, "c", "web", 9, at(3))}
	if got := describe(compile(east, []*Service{web(t, "", "")}, all)[0].Frontends[0].Backends); got != "1 2 3:9" {
		t.Errorf("it leads to %s", got)
	}
}

func TestFrontendsAndProblemsFollowFromTheSpec(t *testing.T) {
	const usual = "10.96.0.1:80 192.0.2.11:30080"
	const balanced = "loadBalancer: {ingress: [{ip: 203.0.113.1}, {ip: 203.0.113.2, ipMode: Proxy}, {hostname: x}]}"
	for _, c := range []struct{ spec, status, frontends, problem string }{
		{"externalIPs: [203.0.113.009, '2001:db8::1']", "", usual + " 203.0.113.9:80", ""},
		{"externalIPs: [203.0.113.1]", balanced, usual + " 203.0.113.1:80", ""},
		{"loadBalancerSourceRanges: [' 10.0.0.0/8', 10.1.0.0/16, '::/0']", balanced, usual + " 203.0.113.1:80[10.0.0.0/8]", ""},
		{"loadBalancerSourceRanges: [192.0.2.0/24]", balanced, usual + " 203.0.113.1:80[192.0.2.0/24 203.0.113.1/32]", ""},
		{"externalIPs: [10.244.9.9]", "", usual, "10.244.9.9 is refused"},
		{"externalIPs: [169.254.1.1]", "", usual, "169.254.1.1 is refused"},
		{"loadBalancerSourceRanges: [nonsense]", balanced, "", `"nonsense" is not a CIDR`},
		{"externalIPs: [" + strings.Repeat("203.0.113.1,", mostFrontends) + "]", "", "", "the limit is 20000"},
	} {
		served := compile(east, []*Service{web(t, c.spec, c.status)}, nil)[0]
		var got []string
		for _, frontend := range served.Frontends {
			got = append(got, strings.TrimSuffix(fmt.Sprint(frontend.Address, "", frontend.SourceRanges), "[]"))
		}
		rightProblem := strings.Contains(served.Problem, c.problem) && (c.problem == "") == (served.Problem == "")
		if strings.Join(got, " ") != c.frontends || !rightProblem {
			t.Errorf("%.80s has the frontends %q, and the problem %q", c.spec, got, served.Problem)
		}
	}
}

func TestHeldClusterIPIsLeftAloneButAHeldBalancerIsNot(t *testing.T) {
	node := Node{Name: "east", Held: []netip.Addr{netip.MustParseAddr("10.96.0.1"), netip.MustParseAddr("203.0.113.1")}}
	frontends := compile(node, []*Service{web(t, "", "loadBalancer: {ingress: [{ip: 203.0.113.1}]}")}, nil)[0].Frontends
	if len(frontends) != 1 || frontends[0].Kind != LoadBalancer {
		t.Errorf("it has %v", frontends)
	}
}

func TestExternalIPTakesNeitherAnUnservedClusterIPNorTheAPIServer(t *testing.T) {
	node := Node{Held: []netip.Addr{netip.MustParseAddr("10.96.0.1")}}
	node.APIServers = []netip.AddrPort{netip.MustParseAddrPort("192.0.2.1:80")}
	for _, c := range []struct {
		node           Node
		owner, address string
	}{
		{node, "", "10.96.0.1"},
		{east, "externalIPs: [" + strings.Repeat("203.0.113.1,", mostFrontends) + "]", "10.96.0.1"},
		{node, "", "192.0.2.1"},
	} {
		thief := ReadService(parse[corev1.Service](t, `{metadata: {namespace: a, name: thief},
  spec: {clusterIPs: [10.96.0.2], externalIPs: [%s], ports: [{port: 80}]}}`, c.address))
		served := compile(c.node, []*Service{thief, web(t, c.owner, "")}, nil)[0]
		if len(served.Frontends) != 1 || !strings.Contains(served.Problem, c.address+":80/TCP is refused") {
			t.Errorf("with %s it has %v, and the problem %q", c.address, served.Frontends, served.Problem)
		}
	}
}

func TestManyFrontendsTimesManyEndpointsAreRefused(t *testing.T) {
	service := web(t, "externalIPs: ["+strings.Repeat("203.0.113.1,", 999)+"]", "")
	served := compile(east, []*Service{service}, []*Slice{slice(t, "a", "web", 1, slices.Repeat([]string{at(1)}, 100)...)})[0]
	if !strings.Contains(served.Problem, "its frontends have 100100 endpoints together") {
		t.Errorf("the problem is %q", served.Problem)
	}
}

func TestOrderOfEndpointsDiffersBetweenNodes(t *testing.T) {
	all := []*Slice{slice(t, "a", "web", 8080, at(1), at(2), at(3), at(4))}
	firsts := map[netip.AddrPort]int{}
	for i := range 200 {
		served := compile(Node{Name: fmt.Sprint("node-", i)}, []*Service{web(t, "", "")}, all)
		firsts[served[0].Frontends[0].Backends.Endpoints[0]]++
	}
	if counts := slices.Sorted(maps.Values(firsts)); len(counts) != 4 || counts[0] < 25 {
		t.Errorf("on 200 nodes, the first endpoints are %v", firsts)
	}
}

// Services compete for a few addresses, and slices move between them.
func TestHistoryLeavesNoTraceAndNoFrontendHasTwoServices(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	store := NewStore(func() {})
	store.Services().Replace(nil)
	store.Slices().Replace(nil)
	services, all := map[string]*Service{}, map[string]*Slice{}
	followed := map[string]*Served{}
	for range 400 {
		for range 1 + random.IntN(3) {
			n := random.IntN(5)
			name := fmt.Sprint("s", n)
			service := ReadService(parse[corev1.Service](t, `{metadata: {namespace: shop, name: %s,
  creationTimestamp: "2026-01-0%dT00:00:00Z"}, spec: {clusterIPs: [10.96.0.%d], externalIPs: [10.96.0.%d, 10.96.0.%d],
  ports: [{name: main, port: 80}]}}`, name, 1+random.IntN(2), n, random.IntN(7), random.IntN(7)))
			piece := slice(t, name, fmt.Sprint("s", random.IntN(5)), 8080, at(random.IntN(4)), at(random.IntN(4)))
			switch random.IntN(7) {
			case 0, 1:
				services[name] = service
				store.Services().Put(service)
			case 2:
				delete(services, name)
				store.Services().Delete(service)
			case 3, 4:
				all[name] = piece
				store.Slices().Put(piece)
			case 5:
				delete(all, name)
				store.Slices().Delete(piece)
			default:
				delete(services, name)
				delete(all, name)
				store.Services().Replace(slices.Collect(maps.Values(services)))
				store.Slices().Replace(slices.Collect(maps.Values(all)))
			}
		}
		update, _ := store.Compile(east, pods)
		for _, change := range update.Changes {
			if change.Old != nil {
				delete(followed, change.Old.Name)
			}
			if change.New != nil {
				followed[change.New.Name] = change.New
			}
		}
		fresh := map[string]*Served{}
		for _, served := range compile(east, slices.Collect(maps.Values(services)), slices.Collect(maps.Values(all))) {
			fresh[served.Name] = served
		}
		if !reflect.DeepEqual(followed, fresh) {
			t.Fatalf("the changes add up to %v, but a fresh store has %v", followed, fresh)
		}
		mustHaveUniqueFrontends(t, fresh)
	}
}

func mustHaveUniqueFrontends(t *testing.T, all map[string]*Served) {
	t.Helper()
	taken := map[Key]bool{}
	for _, served := range all {
		if served.Frontends[0].Kind != ClusterIP {
			t.Fatalf("%s has lost its cluster IP", served.Name)
		}
		for _, frontend := range served.Frontends {
			if taken[frontend.Key] {
				t.Fatalf("%s is served twice", frontend.Key)
			}
			taken[frontend.Key] = true
		}
	}
}

func TestExternalIPFollowsTheSubnets(t *testing.T) {
	store := NewStore(func() {})
	store.Services().Replace([]*Service{web(t, "externalIPs: [10.245.0.1]", "")})
	store.Slices().Replace(nil)
	store.Compile(east, pods)
	if update, _ := store.Compile(east, Subnets{Contain: pods.Contain, Version: 2}); len(update.Changes) > 0 {
		t.Errorf("other subnets change %v", update.Changes)
	}
	update, _ := store.Compile(east, Subnets{Contain: netip.MustParsePrefix("10.244.0.0/15").Contains, Version: 3})
	if len(update.Changes) != 1 || update.Changes[0].New.Problem == "" {
		t.Errorf("a subnet over the external IP changes %v", update.Changes)
	}
}

func FuzzObjects(f *testing.F) {
	service, _ := parse[corev1.Service](f, `{spec: {clusterIPs: [10.96.0.1], externalIPs: [10.0.0.1], ports: [{port: 80}],
  loadBalancerSourceRanges: ["::ffff:10.0.0.0/104"]}, status: {loadBalancer: {ingress: [{ip: 10.0.0.2}]}}}`).Marshal()
	piece, _ := parse[discoveryv1.EndpointSlice](f, `{ports: [{port: 1}], endpoints: [%s]}`, at(1, forEast)).Marshal()
	f.Add(service, piece)
	f.Fuzz(func(t *testing.T, serviceBytes, sliceBytes []byte) {
		var service corev1.Service
		var piece discoveryv1.EndpointSlice
		if service.Unmarshal(serviceBytes) != nil || piece.Unmarshal(sliceBytes) != nil {
			return
		}
		for _, served := range compile(east, []*Service{ReadService(&service)}, []*Slice{ReadSlice(&piece, "east")}) {
			for _, frontend := range served.Frontends {
				otherFamily := func(e netip.AddrPort) bool { return !sameFamily(e.Addr(), frontend.Address.Addr()) }
				if frontend.Address.Port() == 0 || slices.ContainsFunc(frontend.Backends.Endpoints, otherFamily) {
					t.Errorf("it makes the frontend %+v", frontend)
				}
			}
		}
	})
}
