package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

func TestServicesOutlastTheAgentTheAPIServerAndDamage(t *testing.T) {
	s := startSwitched(t)
	service := s.API.Service("web", "")
	sticky := s.API.Service("sticky", "sessionAffinity: ClientIP")
	s.lead("web", s.near.Endpoint(), s.far.Endpoint(), s.client.Endpoint())
	s.lead("sticky", s.near.Endpoint(), s.far.Endpoint())
	stuckTo := s.servers(sticky[0], 1)
	s.east.Settle()
	stream := s.client.Stream(service[1])
	flows := s.east.Flows()
	mustServe := func() {
		t.Helper()
		if diff := cmp.Diff(flows, s.east.Flows()); diff != "" {
			t.Errorf("the flows have changed:\n%s", diff)
		}
		s.servers(service[0], 10)
		for server := range s.servers(sticky[0], 10) {
			if stuckTo[server] == 0 {
				t.Errorf("the client with affinity has moved to %s", server)
			}
		}
	}

	t.Log("the agent is down, and the next has no API server")
	gate := s.east.Gate()
	gate.Cut()
	s.east.Agent.Stop(syscall.SIGKILL)
	mustServe()
	s.east.StartAgent()
	s.east.WaitUnready("cannot read Services")
	s.east.WaitStatus("has taken over the switch", func(s api.Status) error { return lab.Expect(s.Peers > 0, "not yet") })
	mustServe()

	t.Log("flows are deleted, and a socket begins without them")
	lab.Must(t, s.east.Client.Pause(t.Context(), lab.Patience()))
	s.east.Ofctl("del-flows", "table=39")
	lab.Must(t, s.east.Client.Pause(t.Context(), 0))
	s.east.WaitLog("repaired the flows")
	gate.Mend()
	s.east.WaitReady()
	lab.Must(t, s.east.Client.Pause(t.Context(), lab.Patience()))
	s.east.Ofctl("del-flows", "table=36,udp")
	s.east.Settle()
	socket := s.dial(s.client.Host, "udp", 0, sticky[0])
	if _, err := lab.Exchange(socket, 10); err == nil {
		t.Fatal("the socket is answered without flows")
	}
	lab.Must(t, s.east.Client.Pause(t.Context(), 0))
	lab.Eventually(t, "the socket recovers", func() error { return goesOn(socket) })
	lab.Must(t, stream.Stop())

	t.Log("an endpoint and a Service go while the agent is down")
	s.lead("web", s.near.Endpoint())
	moved := s.dial(s.client.Host, "udp", 0, service[0])
	waitServer(t, moved, "near")
	s.east.Agent.Stop(syscall.SIGKILL)
	s.API.Endpoints("web", s.far.Endpoint())
	s.API.Delete(lab.ServicesPath + "/sticky")
	s.east.StartAgent()
	waitServer(t, moved, "far")
	lab.Eventually(t, "the deleted Service's socket reaches nobody", func() error {
		return lab.Expect(goesOn(socket) != nil, "it is answered")
	})

	t.Log("the switch restarts")
	s.east.Vswitchd.Stop(syscall.SIGKILL)
	s.east.StartVswitchd()
	s.client.Call(service[1])
}

func TestServiceThatIsWrongOrTooLargeHarmsOnlyItself(t *testing.T) {
	s := startSwitched(t)
	good := s.API.Service("good", "externalIPs: [203.0.113.7]")
	s.lead("good", s.near.Endpoint())

	thief := s.API.Service("thief", fmt.Sprintf("externalIPs: [%s, 203.0.113.8]", good[0].Addr()))
	s.API.Service("squatter", fmt.Sprintf("externalIPs: [%s]", s.far.Addresses[0]))
	s.lead("thief", s.far.Endpoint())
	s.east.WaitWarning("Service default/thief: its address "+good[0].String(), "since Service default/good has that",
		"Service default/squatter: its address 10.244.2.2 is refused")
	s.API.WaitEvent("east", "ServiceRefused", "default/squatter")

	huge := s.API.Service("huge", "sessionAffinity: ClientIP")
	var many []lab.Endpoint
	for i := range 700 {
		many = append(many, lab.Endpoint{Addresses: []netip.Addr{lab.Phantom(i).Address}, Node: "west"})
	}
	s.API.Endpoints("huge", many...)
	s.east.WaitWarning("Service default/huge: it is refused, since its ports have 2100 endpoints")

	// Another proxy serves this one, and a program on the host the next.
	other := s.API.Service("other", "")
	s.API.Patch(lab.ServicesPath+"/other", `{"metadata": {"labels": {"service.kubernetes.io/service-proxy-name": "x"}}}`)
	cached := s.API.Service("cached", "")
	s.lead("cached", s.near.Endpoint())
	s.east.Run("ip link add cache type veth; ip address add %s dev cache", cached[0].Addr())
	s.east.Run("ip link add kube-ipvs0 type veth; ip address add %s dev kube-ipvs0", good[0].Addr())
	lab.Eventually(t, "the switch leaves those alone", func() error {
		table := s.east.Ofctl("dump-flows", "table=36")
		for _, left := range []netip.AddrPort{huge[0], other[0], cached[0]} {
			if strings.Contains(table, left.Addr().String()+",") {
				return fmt.Errorf("it translates %s", left)
			}
		}
		return nil
	})

	s.east.Settle()
	s.east.WaitReady()
	client := s.client.Addresses[0]
	s.mustGet(good[0], lab.Answer{Server: "near", Client: client})
	s.mustGet(netip.MustParseAddrPort("203.0.113.7:80"), lab.Answer{Server: "near", Client: client})
	s.mustGet(thief[0], lab.Answer{Server: "far", Client: client})
	s.mustGet(netip.MustParseAddrPort("203.0.113.8:80"), lab.Answer{Server: "far", Client: client})

	for _, name := range []string{"thief", "squatter", "huge"} {
		s.API.Delete(lab.ServicesPath + "/" + name)
	}
	waitNoWarning(s.east)
}

func TestAgentThatMayNotReadServicesLeavesThemToKubeProxy(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true, ServicesForbidden: true})
	web, db, cache := east.Schedule("default/web", app("web")), east.Schedule("default/db", app("db")), east.Pod("cache")
	toDB := l.API.Expose("db", "Cluster", east, db.Addresses).ClusterIPs[0]
	toCache := l.API.Expose("cache", "Cluster", east, cache.Addresses).ClusterIPs[0]
	toWeb := l.API.Expose("web", "Cluster", east, web.Addresses).ClusterIPs[0]
	l.StartProxies("--proxy-mode=nftables")
	l.API.Policy("default/web", `{podSelector: {matchLabels: {app: web}}, policyTypes: [Ingress, Egress],
  egress: [{to: [{podSelector: {matchLabels: {app: db}}}]}]}`)
	outside := lab.Echo(l.Underlay.Addresses[0])
	waitMode := func(mode api.ServiceMode) {
		t.Helper()
		east.WaitStatus(fmt.Sprint("is in mode ", mode), func(s api.Status) error {
			hasTable := strings.Contains(east.Run("nft list tables"), "plait-policy")
			return errors.Join(
				lab.Expect(s.Ready && s.ServiceMode == mode, "it is in mode %q; %s", s.ServiceMode, s.Reason),
				lab.Expect(hasTable == (mode == api.ServicesLeft), "the host has a policy table: %t", hasTable))
		})
		expect(t, "policy goes by the backend",
			allowed(web.Host, toDB), allowed(web.Host, toWeb), denied(web.Host, toCache), denied(web.Host, outside))
	}
	waitMode(api.ServicesLeft)
	east.WaitWarning("Services are left to kube-proxy", "list and watch services and endpointslices", "forbidden")
	suggest := fmt.Sprintf("suggest --for 0s --kubeconfig %s --via %s", l.API.Kubeconfig, l.Via())
	ctl(t, l.Underlay, suggest, 0, "MAY HAVE BEEN MISSED", "east: it leaves Services to kube-proxy")
	east.Run("nft flush chain inet plait-policy egress")
	east.WaitLog("repaired the policy rules")

	t.Log("it is given the right, and what kube-proxy has translated goes on")
	streams := []*lab.Stream{web.Stream(toDB), web.Stream(toWeb)}
	stopIntruder := intrude(t, web.Host, outside, toCache)
	l.API.AllowServices(true)
	waitMode(api.ServicesForPods)
	waitNoWarning(east)

	t.Log("it loses the right, and what the switch has translated goes on")
	streams = append(streams, web.Stream(toDB), web.Stream(toWeb))
	l.API.AllowServices(false)
	east.RestartAgent(syscall.SIGTERM)
	waitMode(api.ServicesLeft)
	stopIntruder()
	for _, stream := range streams {
		lab.Must(t, stream.Stop())
	}
}

func TestEgressThroughAHostPortIsJudgedByBothAddresses(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true})
	web, db := east.Schedule("default/web", app("web")), east.Schedule("default/db", app("db"))
	east.Run("nft 'table ip ports { chain c { type nat hook prerouting priority dstnat; tcp dport 81 dnat to %s; }; }'",
		to(db, 0))
	hostPort := netip.AddrPortFrom(east.Addresses[0], 81)
	const node, pod = "{ipBlock: {cidr: 192.0.2.11/32}}", "{podSelector: {matchLabels: {app: db}}}"
	for _, peers := range []string{node, node + "," + pod, pod} {
		l.API.Policy("default/web", "{podSelector: {matchLabels: {app: web}}, egress: [{to: ["+peers+"]}]}")
		lab.Eventually(t, "the verdict fits "+peers, func() error {
			if peers == node+","+pod {
				return web.Handshake(hostPort)
			}
			return web.Unanswered("tcp", hostPort)
		})
	}
}

func TestNewPodUnderAnEgressRuleWithManyPeersWaitsOnlyForItsOwnFlows(t *testing.T) {
	const peers = 10_000
	l, east := single(t, lab.Spec{Kubernetes: true})
	var blocks []string
	for i := range peers {
		blocks = append(blocks, fmt.Sprintf("{ipBlock: {cidr: %s}}", lab.Phantom(i).Subnets[0]))
	}
	east.Schedule("default/first", nil)
	l.API.Policy("default/p", "{podSelector: {}, egress: [{to: ["+strings.Join(blocks, ",")+"]}]}")
	before := east.WaitStatus("has the peers", func(s api.Status) error { return lab.Expect(s.Flows > peers, "not yet") })
	east.Schedule("default/second", nil)
	sent := east.Status().Counters.FlowChanges - before.Counters.FlowChanges
	if tables := east.Run("nft list tables"); sent > 20 || strings.Contains(tables, "policy") {
		t.Errorf("the pod has taken %d flow changes, and the host has:\n%s", sent, tables)
	}
}
