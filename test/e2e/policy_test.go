package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

func app(name string) map[string]string { return map[string]string{"app": name} }

// call is one connection, and whether it should work.
type call struct {
	from    *lab.Host
	to      netip.AddrPort
	allowed bool
}

func allowed(from *lab.Host, to netip.AddrPort) call { return call{from, to, true} }
func denied(from *lab.Host, to netip.AddrPort) call  { return call{from, to, false} }

// try makes the call once, and returns an error unless it turns out as it should.
func (c call) try(protocol string) error {
	switch {
	case protocol == "icmp" && c.allowed:
		return c.from.Ping(c.to.Addr(), 100)
	case protocol == "icmp":
		return c.from.PingDenied(c.to.Addr())
	case !c.allowed:
		return c.from.Denied(protocol, c.to)
	}
	_, err := c.from.Ask(protocol, c.to)
	return lab.Expect(err == nil, "%s cannot reach %s over %s: %v", c.from.Name, c.to, protocol, err)
}

// expect waits for a moment when all calls turn out as they should, over both TCP and UDP.
func expect(t *testing.T, what string, calls ...call) {
	t.Helper()
	lab.Eventually(t, what, func() error { return attempt([]string{"tcp", "udp"}, calls) })
}

func attempt(protocols []string, calls []call) error {
	var all sync.WaitGroup
	failures := make([]error, len(protocols)*len(calls))
	for i := range failures {
		c, protocol := calls[i/len(protocols)], protocols[i%len(protocols)]
		all.Go(func() { failures[i] = c.try(protocol) })
	}
	all.Wait()
	return errors.Join(failures...)
}

// shop is the cast of the policy tests:
//
//	shop/web, ops/probe ── east ══ tunnel ══ west ── shop/db, shop/cache, ops/web
type shop struct {
	*lab.Lab
	t                           *testing.T
	east, west                  *lab.Node
	web, probe, db, cache, twin *lab.Pod
}

func openShop(t *testing.T) shop {
	t.Parallel()
	s := shop{t: t, Lab: lab.Start(t, lab.Spec{Kubernetes: true, Families: lab.DualStack}, "east", "west")}
	s.east, s.west = s.Nodes[0], s.Nodes[1]
	s.API.Namespace("shop", nil)
	s.API.Namespace("ops", map[string]string{"team": "ops"})
	port := func(number int32) corev1.ContainerPort {
		return corev1.ContainerPort{Name: "main", Protocol: "TCP", ContainerPort: number}
	}
	s.web, s.probe = s.east.Schedule("shop/web", app("web")), s.east.Schedule("ops/probe", app("probe"))
	s.db = s.west.Schedule("shop/db", app("db"), port(lab.EchoPort))
	s.cache = s.west.Schedule("shop/cache", app("cache"), port(6379))
	s.twin = s.west.Schedule("ops/web", app("web"))
	s.web.MustReach(s.db.Addresses...)
	return s
}

// to returns the echo service of a pod in the given family.
func to(pod *lab.Pod, family int) netip.AddrPort { return lab.Echo(pod.Addresses[family]) }

func TestTrafficUnderNetworkPolicies(t *testing.T) {
	s := openShop(t)
	s.everydayCases()
	s.throughServices()
}

func (s shop) everydayCases() {
	t, web, probe, db, twin := s.t, s.web.Host, s.probe.Host, s.db.Host, s.twin.Host
	s.API.Policy("shop/p", `{podSelector: {}}`)
	expect(t, "deny all closes ingress alone, and not to the pod's own node",
		denied(web, to(s.db, 0)), denied(twin, to(s.db, 1)), denied(s.east.Host, to(s.db, 0)),
		allowed(db, to(s.probe, 0)), allowed(db, to(s.twin, 1)),
		allowed(s.west.Host, to(s.db, 0)), allowed(s.west.Host, to(s.db, 1)))
	s.west.WaitDropped("ingress_policy", 1)
	refused, err := db.Dial("udp", 0, netip.AddrPortFrom(s.probe.Addresses[0], lab.ClosedPort))
	lab.Must(t, err)
	defer refused.Close()
	if _, err := lab.Exchange(refused, 10); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("an isolated pod calls a closed port, and gets %v in place of the ICMP error", err)
	}

	const ops, webs = `namespaceSelector: {matchLabels: {team: ops}}`, `podSelector: {matchLabels: {app: web}}`
	s.API.Policy("shop/p", `{podSelector: {}, ingress: [{from: [{`+ops+`}]}]}`)
	expect(t, "a namespace is allowed", allowed(probe, to(s.db, 0)), allowed(twin, to(s.db, 1)), denied(web, to(s.db, 0)))
	s.API.Policy("shop/p", `{podSelector: {}, ingress: [{from: [{`+ops+`, `+webs+`}]}]}`)
	expect(t, "both selectors of one peer must fit",
		allowed(twin, to(s.db, 0)), denied(probe, to(s.db, 0)), denied(web, to(s.db, 1)))
	s.API.Policy("shop/p", `{podSelector: {}, ingress: [{from: [{`+ops+`}, {`+webs+`}]}]}`)
	expect(t, "either of two peers will do",
		allowed(probe, to(s.db, 1)), allowed(web, to(s.db, 0)), denied(s.cache.Host, to(s.db, 0)))

	stream, err := web.Dial("udp", 0, to(s.db, 0))
	lab.Must(t, err)
	defer stream.Close()
	_, err = lab.Exchange(stream, 10)
	lab.Must(t, errors.Join(err, s.API.PodObject("shop/web", "east", app("other"))))
	s.API.Namespace("ops", nil)
	expect(t, "labels changed on a live pod and namespace count", denied(web, to(s.db, 0)), denied(probe, to(s.db, 0)))
	if _, err := lab.Exchange(stream, 10); !lab.TimedOut(err) {
		t.Errorf("a connection that has lost its permission should stall, but gives %v", err)
	}
	lab.Must(t, s.API.PodObject("shop/web", "east", app("web")))

	s.API.Policy("shop/p", `{podSelector: {}, ingress: [{ports: [{port: main}, {protocol: UDP, port: 8080}]}]}`)
	lab.Eventually(t, "a port's name stands for each pod's own number", func() error {
		return attempt([]string{"tcp"}, []call{allowed(web, to(s.db, 0)), denied(web, to(s.cache, 0))})
	})
	for family := range 2 {
		large, err := web.Dial("udp", 0, to(s.db, family))
		lab.Must(t, err)
		_, err = lab.Exchange(large, 5000)
		lab.Must(t, errors.Join(err, large.Close()))
	}
	s.API.Policy("shop/p", "")
}

func (s shop) throughServices() {
	t, web := s.t, s.web.Host
	s.west.Serve()
	toDB := s.API.Expose("db", "Cluster", s.west, s.db.Addresses)
	toProbe := s.API.Expose("probe", "Cluster", s.east, s.probe.Addresses)
	toWeb := s.API.Expose("web", "Cluster", s.east, s.web.Addresses)
	toHost := s.API.Expose("host", "Cluster", s.west, s.west.Addresses)
	s.StartProxies("--proxy-mode=nftables", "--cluster-cidr=10.244.0.0/16,fd00:244::/48")
	kubernetes := netip.MustParseAddrPort("10.96.0.1:443")
	trace := "trace --kubeconfig " + s.API.Kubeconfig + " --via " + s.Via() + " shop/web "

	s.API.Policy("shop/out", `{podSelector: {matchLabels: {app: web}}, policyTypes: [Egress],
  egress: [{to: [{podSelector: {matchLabels: {app: db}}}], ports: [{protocol: UDP, port: 8080}]}]}`)
	lab.Eventually(t, "the kubernetes Service is closed to web alone", func() error {
		return errors.Join(web.Unanswered("tcp", kubernetes), s.probe.Handshake(kubernetes))
	})
	lab.Eventually(t, "egress to DNS alone goes by the backend and its port", func() error {
		return errors.Join(
			attempt([]string{"udp"}, []call{
				allowed(web, toDB.ClusterIPs[0]), allowed(web, toDB.ClusterIPs[1]), allowed(web, to(s.db, 0)),
				denied(web, toProbe.ClusterIPs[0]),
			}),
			attempt([]string{"tcp"}, []call{denied(web, toDB.ClusterIPs[0]), denied(web, to(s.db, 1))}))
	})
	expect(t, "hosts are judged too", denied(web, toHost.ClusterIPs[0]), denied(web, lab.Echo(s.Underlay.Addresses[1])),
		allowed(web, toWeb.ClusterIPs[0]), allowed(s.db.Host, toWeb.ClusterIPs[0]))
	ctl(t, s.east.Host, trace+toDB.ClusterIPs[0].Addr().String()+" --port 53 --protocol udp", 0,
		"Service default/db can reach 1", "allowed by egress rule 1 of NetworkPolicy shop/out")
	ctl(t, s.east.Host, trace+"10.96.0.1 --port 443", 1, "dropped on east in EgressPolicy",
		"shop/out isolates 10.244.1.2 for egress, and allows to pods with app=db in shop on UDP 8080")
	s.API.Policy("shop/out", `{podSelector: {matchLabels: {app: web}}, policyTypes: [Egress],
  egress: [{to: [{ipBlock: {cidr: 192.0.2.0/24, except: [192.0.2.12/32]}}]}]}`)
	lab.Eventually(t, "the kubernetes Service is open", func() error { return web.Handshake(kubernetes) })
	expect(t, "an exception holds for a backend on the host network", denied(web, toHost.ClusterIPs[0]))
	s.API.Policy("shop/out", "")

	s.API.Policy("shop/in", `{podSelector: {}, ingress: [{from: [{podSelector: {matchLabels: {app: cache}}}]}]}`)
	nodePort := netip.AddrPortFrom(s.west.Addresses[0], toDB.NodePort)
	expect(t, "a masqueraded client does not pass for the node",
		denied(web, toDB.ClusterIPs[0]), denied(web, nodePort), denied(s.twin.Host, nodePort), denied(s.Underlay, nodePort),
		allowed(s.cache.Host, toDB.ClusterIPs[0]), allowed(s.cache.Host, toWeb.ClusterIPs[1]),
		allowed(s.west.Host, nodePort), allowed(s.west.Host, toDB.ClusterIPs[1]), allowed(s.db.Host, toDB.ClusterIPs[0]))
	ctl(t, s.east.Host, trace+"shop/db", 1, "dropped on west in IngressPolicy",
		"shop/in isolates 10.244.2.2 for ingress, and allows from pods with app=cache in shop on any port")
	ctl(t, s.east.Host, fmt.Sprint(trace, "west --port ", toDB.NodePort), 1, "dropped on west in IngressPolicy")
	ctl(t, s.west.Host, "trace shop/cache shop/db", 0, "allowed by ingress rule 1 of NetworkPolicy shop/in")
	ctl(t, s.west.Host, "trace west shop/db", 0, "delivered")
	out := ctl(t, s.west.Host, "flows --policy shop/in", 0, "policy shop/in", "conjunction(", "drop ingress_policy")
	if strings.Contains(out, "Guard") {
		t.Errorf("the filter lets other flows through:\n%s", out)
	}
}

// intrude calls a pod all the time, and fails the test if it ever gets through.
// Each target must listen by the time of stop.
func intrude(t *testing.T, from *lab.Host, targets ...netip.AddrPort) (stop func()) {
	var done atomic.Bool
	var callers sync.WaitGroup
	for _, target := range targets {
		conn, err := from.Dial("udp", 0, target)
		lab.Must(t, err)
		callers.Go(func() {
			defer conn.Close()
			for !done.Load() {
				if lab.Knock(conn) {
					t.Errorf("%s got through to %s", from.Name, target)
					return
				}
			}
		})
	}
	return func() {
		done.Store(true)
		callers.Wait()
		for _, target := range targets {
			if err := from.Listening("udp", target); err != nil {
				t.Error(err)
			}
		}
	}
}

func TestIsolatedPodIsNeverOpen(t *testing.T) {
	s := openShop(t)
	s.API.Policy("shop/p", `{podSelector: {}, ingress: [{from: [{podSelector: {matchLabels: {app: web}}}]}],
  egress: [{to: [{podSelector: {}}]}]}`)
	outside := lab.Echo(s.Underlay.Addresses[0])
	whole := []call{allowed(s.web.Host, to(s.db, 0)), denied(s.probe.Host, to(s.db, 0)), denied(s.db.Host, outside)}
	expect(t, "the policy is in force", whole...)
	next := lab.Echo(s.twin.Addresses[0].Next())
	defer intrude(t, s.probe.Host, to(s.db, 0), next)()
	defer intrude(t, s.db.Host, outside, to(s.twin, 0))()

	t.Log("a new pod is closed from its first moment, and waits for its labels")
	fresh := s.west.Sandbox("shop/fresh")
	fresh.Serve()
	mustHaveCode(t, fresh.Add(), 11, "the labels of pod shop/fresh have not arrived")
	lab.Must(t, s.API.PodObject("shop/fresh", "west", nil))
	fresh.Runtime.Args = append(fresh.Runtime.Args, [2]string{"K8S_POD_UID", "that-of-a-later-pod-of-this-name"})
	mustHaveCode(t, fresh.Add(), 11, "have not arrived")
	fresh.Runtime.Args = fresh.Runtime.Args[:3]
	lab.Must(t, fresh.Add())
	lab.Must(t, attempt([]string{"udp"}, []call{denied(fresh.Host, outside)}))
	lab.Must(t, s.API.PodStatus("shop/fresh", fresh.Addresses...))
	expect(t, "it has the address that the intruder calls", allowed(s.web.Host, next))
	s.west.Pod("ops/no-object")

	t.Log("restarts and outages, alone and together")
	s.west.RestartAgent(syscall.SIGKILL)
	s.API.Stop()
	s.west.Agent.Stop(syscall.SIGKILL)
	s.west.StartAgent()
	restartSwitch := func() {
		s.west.Vswitchd.Stop(syscall.SIGKILL)
		s.west.StartVswitchd()
	}
	s.west.WaitStatus("has read the switch", func(s api.Status) error { return lab.Expect(s.Peers > 0, "not yet") })
	restartSwitch()
	expect(t, "the agent puts back the rules that it read", whole...)
	s.west.Agent.Stop(syscall.SIGKILL)
	restartSwitch()
	s.west.StartAgent()
	expect(t, "with nothing to read, isolated pods are closed and others are not",
		allowed(s.west.Host, to(s.db, 0)), allowed(s.twin.Host, outside), denied(s.twin.Host, to(s.db, 0)))
	s.API.Start()
	expect(t, "all is as before", whole...)
}

func TestAddressThatPassesToAnotherPodLeavesItsPermissionsBehind(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	east, west := l.AddNode("east"), l.AddNode("west")
	east.Member.Subnets = []netip.Prefix{netip.MustParsePrefix("10.244.1.0/29")}
	l.Register(east.Member, west.Member)
	for _, n := range l.Nodes {
		n.StartAgent()
		n.WaitReady()
	}
	lab.Must(t, together(sandboxes(east, 3), (*lab.Pod).Add))
	near, far := east.Schedule("default/near", app("db")), west.Schedule("default/far", app("db"))
	trusted := east.Schedule("default/trusted", app("web"))
	l.API.Policy("default/p", `{podSelector: {matchLabels: {app: db}},
  ingress: [{from: [{podSelector: {matchLabels: {app: web}}}]}]}`)
	expect(t, "the policy is in force", allowed(trusted.Host, to(near, 0)), allowed(trusted.Host, to(far, 0)),
		denied(near.Host, to(far, 0)), denied(far.Host, to(near, 0)))

	lab.Must(t, errors.Join(trusted.Del(), l.API.PodObject("default/stranger", "east", nil)))
	stranger := east.Pod("default/stranger") // while the old Pod still reports the address
	lab.Must(t, lab.Expect(stranger.Addresses[0] == trusted.Addresses[0], "%s has another address", stranger))
	stranger.MustNotReach(to(near, 0))
	lab.Must(t, l.API.PodStatus("default/stranger", stranger.Addresses...))
	expect(t, "the other node learns of it", denied(stranger.Host, to(far, 0)))
}

func TestPolicyFlowsGrowWithTheSumAndOnlyWhereTheyAreNeeded(t *testing.T) {
	s := openShop(t)
	watchers := func(want int) {
		t.Helper()
		lab.Eventually(t, "the right number of agents watch Pods", func() error {
			text, _ := s.API.Client.Get().AbsPath("/metrics").DoRaw(lab.Context(t))
			// The server has one watch of its own, and each agent one of its node's Pods.
			const series = `resource="pods",scope="cluster",subresource="",verb="WATCH",version="v1"} %d`
			return lab.Holds(string(text), fmt.Sprintf(series, 3+want))
		})
	}
	east, west := s.east.Status(), s.west.Status()
	watchers(0)
	for i := range 100 {
		name := fmt.Sprint("shop/client-", i)
		lab.Must(t, s.API.PodObject(name, "far", app("client")))
		lab.Must(t, s.API.PodStatus(name, netip.AddrFrom4([4]byte{10, 9, 0, byte(i)})))
	}
	const spec = `{podSelector: {matchExpressions: [{key: app, operator: In, values: [db, cache]}]},
		ingress: [{from: [{podSelector: {matchLabels: {app: client}}}],
		ports: [{port: 1}, {port: 3}, {port: 5}, {port: 7}, {port: %d}]}]}`
	s.API.Policy("shop/one", fmt.Sprintf(strings.ReplaceAll(spec, "\n\t\t", " "), 9))
	s.API.Policy("shop/two", fmt.Sprintf(strings.ReplaceAll(spec, "\n\t\t", " "), 11))
	// 100 peers, 4 addresses of pods twice, 6 ports in 2 families, 2 rules, and 6 for any isolation.
	const sum = 100 + 2*4 + 2*6 + 2 + 6
	before := s.west.WaitStatus("has the sum", func(s api.Status) error {
		return lab.Expect(s.Flows == west.Flows+sum, "it has %d more", s.Flows-west.Flows)
	})
	watchers(1)
	lab.Must(t, s.API.PodObject("shop/client-7", "far", nil))
	after := s.west.WaitStatus("drops one peer", func(s api.Status) error {
		return lab.Expect(s.Flows == before.Flows-1, "not yet")
	})
	if sent := after.Counters.FlowChanges - before.Counters.FlowChanges; sent != 1 {
		t.Errorf("one pod's label took %d flow changes", sent)
	}
	if now := s.east.Status(); now.Counters.FlowChanges != east.Counters.FlowChanges {
		t.Errorf("a node without selected pods went from %+v to %+v", east.Counters, now.Counters)
	}
	s.API.Policy("shop/one", "")
	s.API.Policy("shop/two", "")
	watchers(0)
	s.west.WaitStatus("is as before", func(s api.Status) error {
		return lab.Expect(s.Flows == west.Flows, "it has %d flows", s.Flows)
	})
}

func TestAuditOnlyCountsAndOffDoesNothing(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true})
	web, db, outside := east.Schedule("default/web", nil), east.Schedule("default/db", nil), lab.Echo(l.Underlay.Addresses[0])
	plain := east.Flows()
	l.API.Policy("default/p", `{podSelector: {}, policyTypes: [Ingress, Egress]}`)
	expect(t, "it is enforced", denied(web.Host, to(db, 0)), denied(web.Host, outside))
	counted(t, east, `plait_dropped_packets_total{reason="egress_policy"}`)

	configure(east, "networkPolicy: audit")
	east.RestartAgent(syscall.SIGTERM, "--config", settingsFile)
	expect(t, "all passes", allowed(web.Host, to(db, 0)), allowed(web.Host, outside))
	counted(t, east, `plait_audited_packets_total{reason="ingress_policy"}`)
	ctl(t, east.Host, "trace web db", 0, "only because networkPolicy is set to audit")
	ctl(t, east.Host, "status", 0, "audit mode", "all namespaces")
	doctor, _ := east.Plaitctl("doctor")
	lab.Must(t, lab.Holds(doctor, "audit mode", "set networkPolicy to enforce"))
	lab.Must(t, lab.Holds(metrics(east), "plait_policy_audit 1\n"))

	configure(east, "networkPolicy: off")
	lab.Eventually(t, "nothing of the policy is left", func() error {
		return lab.Expect(slices.Equal(plain, east.Flows()), "some is")
	})
	configure(east, "")
	expect(t, "it is enforced again", denied(web.Host, to(db, 0)), denied(web.Host, outside))
}

func TestPoliciesHoldWhereTheAgentCannotSeeThem(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	east := l.AddNode("east")
	gate, outside := east.Gate(), lab.Echo(l.Underlay.Addresses[0])
	l.Register(east.Member)
	east.StartAgent()
	east.WaitReady()

	t.Log("a policy and its pod are made while the agent's watch backs off")
	gate.Cut()
	east.WaitStatus("has noticed", func(s api.Status) error { return lab.Expect(len(s.Warnings) > 0, "not yet") })
	east.Pod("during-the-outage")
	l.API.Policy("default/p", `{podSelector: {matchLabels: {app: web}}, policyTypes: [Egress]}`)
	lab.Must(t, l.API.PodObject("default/web", "east", app("web")))
	for requests, i := gate.Throttle(), 0; i < 2; i++ {
		lab.Receive(t, "the agent asks for Nodes", requests)
	}
	web := east.Sandbox("web")
	mustHaveCode(t, web.Add(), 11, "have yet to be read again")
	gate.Mend()
	lab.Eventually(t, "the pod is added", web.Add)
	web.MustNotReach(outside)

	t.Log("the policy's flows are deleted, and the next agent has no API server")
	gate.Cut()
	east.Agent.Stop(syscall.SIGKILL)
	east.Ofctl("del-flows", "table=50,ip,ip_src="+web.Addresses[0].String())
	web.MustReach(outside.Addr())
	east.StartAgent()
	expect(t, "the pod is closed again", denied(web.Host, outside))
}

// Without WatchList, a watch is a second request after the list. A slow API server always opens it late.
func TestPodsStartUnderTheirPoliciesWhileTheAPIServerIsSlow(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	east, outside := l.AddNode("east"), lab.Echo(l.Underlay.Addresses[0])
	east.Gate().Delay(1200 * time.Millisecond)
	l.Register(east.Member)
	l.API.Policy("default/web", `{podSelector: {matchLabels: {app: web}}, policyTypes: [Egress]}`)
	east.StartAgentWithEnv("KUBE_FEATURE_WatchListClient=false")
	east.WaitReady()

	web, db := east.Sandbox("web"), east.Sandbox("db")
	lab.Must(t, l.API.PodObject("default/web", "east", app("web")))
	lab.Must(t, l.API.PodObject("default/db", "east", app("db")))
	lab.Eventually(t, "web is added", web.Add)
	web.MustNotReach(outside)
	lab.Eventually(t, "db is added", db.Add)
	db.MustReach(outside.Addr())

	l.API.Policy("default/db", `{podSelector: {matchLabels: {app: db}}, policyTypes: [Egress]}`)
	expect(t, "a later policy comes into force", denied(db.Host, outside))
}
