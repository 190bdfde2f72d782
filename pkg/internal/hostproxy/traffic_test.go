package hostproxy

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/service"
	"github.com/plait-net/plait/test/lab"
)

// addresses has those of a rig in one family.
type addresses struct{ service, outside, node, gateway, pod netip.Addr }

func addressesOf(service, outside, node, gateway, pod string) addresses {
	parse := netip.MustParseAddr
	return addresses{parse(service), parse(outside), parse(node), parse(gateway), parse(pod)}
}

var bothFamilies = []addresses{
	addressesOf("10.96.0.1", "192.0.2.1", "192.0.2.11", "10.244.1.1", "10.244.1.2"),
	addressesOf("fd00:96::1", "2001:db8::1", "2001:db8::11", "fd00:244::1", "fd00:244::2"),
}

// outcome makes one call, and says what becomes of it.
func outcome(from *lab.Host, protocol flows.Protocol, to netip.AddrPort) string {
	answer, err := from.Ask(strings.ToLower(service.ProtocolName(protocol)), to)
	switch {
	case err == nil:
		return fmt.Sprint(answer.Server, " sees ", answer.Client)
	case errors.Is(err, syscall.ECONNREFUSED):
		return "refused"
	case errors.Is(err, syscall.EPERM):
		return "not sent" // as a datagram of the node's own is, whether it is dropped or refused
	case lab.TimedOut(err):
		return "dropped"
	}
	return err.Error()
}

// trafficCase is a frontend without its key, and the outcome for each client.
type trafficCase struct {
	name                  string
	frontend              service.Frontend
	fromNode, fromOutside string
}

func trafficCases(a addresses) []trafficCase {
	pod, node := backends(lab.Echo(a.pod)), backends(lab.Echo(a.node))
	none, elsewhere := backends(), &service.Backends{Drop: true}
	only := func(addr netip.Addr) []netip.Prefix { return []netip.Prefix{netip.PrefixFrom(addr, addr.BitLen())} }
	masqueraded := fmt.Sprint("pods sees ", a.gateway)
	return []trafficCase{
		{"a pod", service.Frontend{Backends: pod}, masqueraded, masqueraded},
		{"the node itself", service.Frontend{Backends: node}, "node sees " + a.node.String(), "node sees " + a.outside.String()},
		{"no endpoints", service.Frontend{Backends: none}, "refused", "refused"},
		{"endpoints elsewhere alone", service.Frontend{Backends: elsewhere}, "dropped", "dropped"},
		{"policy Local", service.Frontend{Backends: pod, Outside: pod}, masqueraded, fmt.Sprint("pods sees ", a.outside)},
		{"policy Local, none here", service.Frontend{Backends: pod, Outside: elsewhere}, masqueraded, "dropped"},
		{"policy Local, none at all", service.Frontend{Backends: pod, Outside: none}, masqueraded, "refused"},
		{"outside in range", service.Frontend{Backends: pod, SourceRanges: only(a.outside)}, "dropped", masqueraded},
		{"node in range", service.Frontend{Backends: pod, Outside: pod, SourceRanges: only(a.node)}, masqueraded, "dropped"},
	}
}

func TestEachClientReachesTheRightEndpointUnderTheRightAddress(t *testing.T) {
	r := newRig(t)
	// The kernel would otherwise hold back some of the many refusals.
	r.node.Run("sysctl -w net.ipv4.icmp_ratelimit=0 net.ipv6.icmp.ratelimit=0")
	var calls []func()
	expect := func(name string, from *lab.Host, key service.Key, want string) {
		if from == r.node && key.Protocol == flows.UDP && !strings.Contains(want, " sees ") {
			want = "not sent"
		}
		calls = append(calls, func() {
			if got := outcome(from, key.Protocol, key.Address); got != want {
				t.Errorf("%s: %s calls %s: %s, in place of: %s", name, from.Name, key, got, want)
			}
		})
	}
	port := uint16(1000)
	for _, a := range bothFamilies {
		r.node.WaitPing(a.pod)
		r.node.WaitPing(a.outside)
		for _, c := range trafficCases(a) {
			for _, affinity := range []uint32{0, 86400} {
				port++
				served := &service.Served{Name: fmt.Sprint("default/", port), Affinity: affinity}
				for _, protocol := range []flows.Protocol{flows.TCP, flows.UDP} {
					f := c.frontend
					f.Key = service.Key{Address: netip.AddrPortFrom(a.service, port), Protocol: protocol}
					f.Backends = new(*f.Backends) // each port has its own
					if f.Outside != nil {
						f.Outside = new(*f.Outside)
					}
					served.Frontends = append(served.Frontends, f)
					expect(c.name, r.node, f.Key, c.fromNode)
					expect(c.name, r.outside, f.Key, c.fromOutside)
					expect(c.name, r.pods, f.Key, "dropped") // it goes untranslated to the outside, which does not forward
				}
				r.Set(served.Name, served)
			}
		}
	}
	r.outside.Run("sysctl -w net.ipv4.ip_forward=0 net.ipv6.conf.all.forwarding=0")
	r.keep()
	var running sync.WaitGroup
	for _, call := range calls {
		running.Go(call)
	}
	running.Wait()
}

func TestTableOutranksAnotherAndLeavesItsConnectionsAlone(t *testing.T) {
	r := newRig(t)
	r.node.Run(`nft 'table ip other {
		chain in { type nat hook prerouting priority -100; tcp dport { 80, 90 } dnat to 10.244.1.2:8080; }
		chain out { type nat hook output priority -100; tcp dport { 80, 90 } dnat to 10.244.1.2:8080; }
	}'`)
	endpoints := whoEndpoints(1)
	r.keep(tcpService("default/web", "10.96.0.1:80", endpoints...))
	for _, from := range []*lab.Host{r.node, r.outside} {
		if got := r.who(from, "10.96.0.1:80"); got != endpoints[0] {
			t.Errorf("%s reaches %s", from.Name, got)
		}
	}
	if got := outcome(r.outside, flows.TCP, netip.MustParseAddrPort("10.96.0.1:90")); got != "pods sees 192.0.2.1" {
		t.Errorf("through the other table: %s", got)
	}
}

func TestEndpointsGetEqualShares(t *testing.T) {
	r := newRig(t)
	r.keep()
	// The numbers just above a bound are the hardest to draw evenly.
	for _, count := range []int{2, 3, 5, fewEndpoints + 1, usualBound + 1} {
		const share = 150
		endpoints := whoEndpoints(count)
		r.change(tcpService("default/web", "10.96.0.1:80", endpoints...))
		calls := map[netip.AddrPort]int{}
		for range share * count {
			calls[r.who(r.outside, "10.96.0.1:80")]++
		}
		for _, endpoint := range endpoints {
			// This allows six standard deviations.
			if got := calls[endpoint]; got < share/2 || got > share*3/2 {
				t.Errorf("one of %d endpoints gets %d calls in place of %d", count, got, share)
			}
		}
	}
}

func stickyService(seconds uint32, endpoints []netip.AddrPort) *service.Served {
	shared := backends(endpoints...)
	return &service.Served{Name: "default/sticky", Affinity: seconds, Frontends: []service.Frontend{
		frontend("10.96.0.1:80", flows.TCP, shared),
		frontend("192.0.2.11:30080", flows.TCP, shared),
	}}
}

func TestClientSticksToItsEndpointUntilThatGoes(t *testing.T) {
	r := newRig(t)
	mustStick := func(when string, to netip.AddrPort) {
		t.Helper()
		for range 10 {
			for _, frontend := range []string{"10.96.0.1:80", "192.0.2.11:30080"} {
				if got := r.who(r.outside, frontend); got != to {
					t.Fatalf("%s, the client moves from %s to %s", when, to, got)
				}
			}
		}
	}
	all := whoEndpoints(100)
	r.keep(stickyService(86400, all[50:]))
	first := r.who(r.outside, "10.96.0.1:80")
	mustStick("at first", first)
	r.change(stickyService(86400, all))
	mustStick("with more endpoints", first)
	r.restart()
	r.keep(stickyService(86400, all))
	mustStick("after a restart", first)

	isFirst := func(endpoint netip.AddrPort) bool { return endpoint == first }
	others := slices.DeleteFunc(slices.Clone(all), isFirst)
	r.change(stickyService(86400, others))
	second := r.who(r.outside, "10.96.0.1:80")
	if second == first {
		t.Fatalf("the client stays with %s, which has gone", first)
	}
	r.change(stickyService(86400, append([]netip.AddrPort{first}, others...)))
	mustStick("when its first endpoint is back", second)
}

func TestClientIsForgottenAfterItsTime(t *testing.T) {
	r := newRig(t)
	r.keep(stickyService(1, whoEndpoints(3)))
	r.who(r.outside, "10.96.0.1:80")
	const client = "192.0.2.1 timeout 1s"
	lab.Must(t, lab.Holds(r.node.Run("nft list ruleset"), client))
	lab.Eventually(t, "the client is forgotten", func() error {
		return lab.Expect(!strings.Contains(r.node.Run("nft list ruleset"), client), "it is not")
	})
}

func TestNewClientsUnderAffinitySpreadOverAllEndpoints(t *testing.T) {
	r := newRig(t)
	endpoints := whoEndpoints(3)
	r.keep()
	calls := map[netip.AddrPort]int{}
	for range 60 {
		r.change(stickyService(100, endpoints))
		calls[r.who(r.node, "10.96.0.1:80")]++
		r.change(stickyService(200, endpoints)) // another timeout makes it a new client
	}
	if len(calls) != len(endpoints) {
		t.Errorf("the calls go to %v", calls)
	}
}
