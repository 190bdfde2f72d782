package suggest

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	networkingv1 "k8s.io/api/networking/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/plait-net/plait/pkg/api"
)

func pod(name, node, address string) api.Party {
	return api.Party{Kind: api.PartyPod, Name: name, Node: node, Address: netip.MustParseAddr(address)}
}

var (
	web     = pod("shop/web-1", "east", "10.0.1.2")
	web2    = pod("shop/web-2", "west", "10.0.2.2")
	cache   = pod("shop/cache", "east", "10.0.1.3")
	db      = pod("shop/db-0", "west", "10.0.2.3")
	job     = pod("shop/once-x", "east", "10.0.1.4")
	proxy   = pod("edge/proxy", "west", "10.0.2.4")
	coreDNS = pod("kube-system/coredns", "east", "10.0.1.5")

	east    = api.Party{Kind: api.PartyNode, Name: "east", Address: netip.MustParseAddr("10.0.1.1")}
	outside = api.Party{Address: netip.MustParseAddr("2001:db8::1")}
)

func set(text string) labels.Set {
	parsed, _ := labels.ConvertSelectorToLabelsMap(text)
	return parsed
}

func podObject(party api.Party, podLabels string, owner Owner) Pod {
	namespace, name, _ := strings.Cut(party.Name, "/")
	return Pod{Namespace: namespace, Name: name, Labels: set(podLabels), Addresses: []netip.Addr{party.Address}, Owner: owner}
}

func owner(kind, name, selector string) Owner {
	return Owner{Kind: kind, Name: name, Selector: &metav1.LabelSelector{MatchLabels: set(selector)}}
}

func dnsService(name string, target intstr.IntOrString) corev1.Service {
	return corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: set("k8s-app=kube-dns")},
		Spec: corev1.ServiceSpec{
			Selector: set("app=" + name),
			Ports:    []corev1.ServicePort{{Port: 53, TargetPort: target}, {Port: 9153, TargetPort: intstr.FromInt32(9153)}},
		},
	}
}

func shop() Cluster {
	return Cluster{
		Namespace: "shop",
		Pods: []Pod{
			podObject(web, "app=web,version=1,pod-template-hash=a", owner("Deployment", "web", "app=web")),
			podObject(web2, "app=web,version=2,pod-template-hash=b", owner("Deployment", "web", "app=web")),
			podObject(cache, "app=cache,pod-template-hash=c", Owner{}),
			podObject(db, "app=db,apps.kubernetes.io/pod-index=0", owner("StatefulSet", "db", "app=db")),
			podObject(job, "job-name=once,controller-uid=1", owner("Job", "once", "controller-uid=1")),
			podObject(proxy, "app=proxy,controller-revision-hash=d", Owner{Kind: "DaemonSet", Name: "proxy"}),
			podObject(coreDNS, "app=kube-dns", Owner{}),
		},
		DNS: FindDNS([]corev1.Service{dnsService("kube-dns", intstr.FromInt32(5353))}, nil),
	}
}

// report is something that a node says.
type report func(*Traffic)

func callOf(from, to api.Party, port string) api.Call {
	protocol, number, _ := strings.Cut(port, "/")
	from.Port = 40000
	to.Port = uint16(intstr.Parse(number).IntVal)
	return api.Call{Protocol: protocol, Source: from, Destination: to}
}

func event(node string, verdict api.Verdict, reason string, call api.Call, decisions ...api.Decision) report {
	return func(t *Traffic) {
		e := api.Event{Time: time.Now(), Node: node, Verdict: verdict, Reason: reason, Call: call, Decisions: decisions}
		t.AddSighting(node, api.Sighting{Event: &e})
	}
}

func allowed(node string, call api.Call) report   { return event(node, api.VerdictAllowed, "", call) }
func forwarded(node string, call api.Call) report { return event(node, api.VerdictForwarded, "", call) }

func open(node string, call api.Call) report {
	return func(t *Traffic) {
		t.AddOpen(api.Connections{Node: node, Calls: []api.OpenCall{{Call: call, Count: 1}}})
	}
}

func live(node string) report {
	return func(t *Traffic) { t.AddSighting(node, api.Sighting{Live: time.Now()}) }
}

func suggestFor(cluster Cluster, reports ...report) Suggestion {
	traffic := NewTraffic()
	for _, r := range reports {
		r(traffic)
	}
	return Make(cluster, traffic)
}

// rulesOf returns a line for each rule, such as "app=web to app=db: TCP/80".
func rulesOf(policies []networkingv1.NetworkPolicy) []string {
	var lines []string
	for _, policy := range policies {
		add := func(direction string, peers []networkingv1.NetworkPolicyPeer, ports []networkingv1.NetworkPolicyPort) {
			line := metav1.FormatLabelSelector(&policy.Spec.PodSelector) + " " + direction
			for _, peer := range peers {
				line += " " + peerText(peer)
			}
			line += ":"
			for _, port := range ports {
				line += fmt.Sprintf(" %s/%s", *port.Protocol, port.Port)
			}
			lines = append(lines, line)
		}
		for _, rule := range policy.Spec.Ingress {
			add("from", rule.From, rule.Ports)
		}
		for _, rule := range policy.Spec.Egress {
			add("to", rule.To, rule.Ports)
		}
	}
	return lines
}

// ownRules returns those of the workloads' policies, less the one for DNS that each of them has.
func ownRules(s Suggestion) []string {
	lines := rulesOf(s.Policies[:len(s.Policies)-2])
	return slices.DeleteFunc(lines, func(line string) bool { return strings.HasSuffix(line, "UDP/5353 TCP/5353") })
}

func peerText(peer networkingv1.NetworkPolicyPeer) string {
	switch {
	case peer.IPBlock != nil:
		return peer.IPBlock.CIDR
	case peer.NamespaceSelector != nil:
		return peer.NamespaceSelector.MatchLabels[corev1.LabelMetadataName] + "/" + metav1.FormatLabelSelector(peer.PodSelector)
	}
	return metav1.FormatLabelSelector(peer.PodSelector)
}

func casesOf(s Suggestion, t topic) []string {
	for _, note := range slices.Concat(s.Missed, s.Remarks) {
		if note.Heading == string(t) {
			return note.Cases
		}
	}
	return nil
}

func mustEqual[T any](t *testing.T, want, got T) {
	t.Helper()
	if diff := cmp.Diff(want, got, cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("-want +got:\n%s", diff)
	}
}

func renamed(party api.Party, name string) api.Party {
	party.Name = name
	return party
}

func TestOnlyCallsThatHavePassedGetRules(t *testing.T) {
	const ingress, egress = "ingress_policy", "egress_policy"
	audited := func(node, reason string, call api.Call) report { return event(node, api.VerdictAudited, reason, call) }
	drop := func(node, reason string, call api.Call) report { return event(node, api.VerdictDropped, reason, call) }
	denial := func(verdict api.Verdict, tier, cause string, call api.Call) report {
		deny := api.Decision{Direction: "egress", Tier: tier, Policy: "tenants", Rule: 1, Action: "Deny", Cause: cause}
		return event("east", verdict, "egress_cluster_policy", call, deny)
	}
	far, near := callOf(web, db, "TCP/80"), callOf(web, cache, "TCP/80")
	farRules := []string{"app=web to app=db: TCP/80", "app=db from app=web: TCP/80"}
	nearRules := []string{"app=web to app=cache: TCP/80", "app=cache from app=web: TCP/80"}
	probe := callOf(east, web, "TCP/80")
	masqueraded := func(t *Traffic) {
		e := api.Event{Node: "east", Verdict: api.VerdictAllowed, Call: probe, Masqueraded: true}
		t.AddSighting("east", api.Sighting{Event: &e})
	}
	unanswered := func(t *Traffic) {
		t.AddOpen(api.Connections{Node: "west", Calls: []api.OpenCall{{Call: far, Count: 1, Unanswered: 1}}})
	}
	tunnel := callOf(web, outside, "UDP/4789")
	service := api.Party{Kind: api.PartyService, Name: "shop/db", Address: netip.MustParseAddr("10.96.0.1")}

	for name, c := range map[string]struct {
		reports []report
		rules   []string
		note    topic
	}{
		"allowed on one node": {reports: []report{allowed("east", near)}, rules: nearRules},
		"allowed over two":    {reports: []report{forwarded("east", far), allowed("west", far)}, rules: farRules},
		"dropped":             {reports: []report{drop("east", egress, far)}, note: topicDropped},
		"forwarded only":      {reports: []report{forwarded("east", far)}, note: topicUnconfirmed},
		"forwarded and dropped": {
			reports: []report{forwarded("east", far), drop("west", ingress, callOf(renamed(web, ""), db, "TCP/80"))},
			note:    topicDropped,
		},
		"dropped, and later allowed": {reports: []report{drop("east", ingress, near), allowed("east", near)}, rules: nearRules},
		"dropped by the host": {
			reports: []report{allowed("east", tunnel), drop("east", "forged_tunnel", tunnel)},
			note:    topicDropped,
		},

		"audited": {reports: []report{audited("east", egress, near)}, rules: nearRules},
		"dropped, and later audited": {
			reports: []report{drop("east", egress, near), audited("east", egress, near)},
			rules:   nearRules,
		},
		"audited, and then dropped": {
			reports: []report{audited("east", egress, near), drop("east", ingress, near)},
			note:    topicDropped,
		},
		"audited on its way out": {
			reports: []report{live("east"), live("west"), audited("east", egress, far)},
			note:    topicUnconfirmed,
		},
		"the same in the history":   {reports: []report{audited("east", egress, far), live("west")}, rules: farRules},
		"without the other history": {reports: []report{audited("east", egress, far)}, note: topicUnconfirmed},

		"denied by Admin": {reports: []report{denial(api.VerdictDropped, "Admin", "", far)}, note: topicAdminDenied},
		"a lookup that Admin denies": {
			reports: []report{denial(api.VerdictDropped, "Admin", "", callOf(web, coreDNS, "UDP/5353"))},
			note:    topicAdminDenied,
		},
		"denied by Admin in audit mode": {
			reports: []report{denial(api.VerdictAudited, "Admin", "", far), allowed("west", far), open("west", far)},
			note:    topicAdminDenied,
		},
		"the same, and later allowed": {
			reports: []report{denial(api.VerdictAudited, "Admin", "", far), forwarded("east", far), allowed("west", far)},
			rules:   farRules,
		},
		"the same, by doubt": {reports: []report{denial(api.VerdictAudited, "Admin", "unsure", near)}, rules: nearRules},
		"open, and denied by Baseline since": {
			reports: []report{live("east"), open("east", near), denial(api.VerdictDropped, "Baseline", "", near)},
			note:    topicDropped,
		},
		"audited by Baseline": {reports: []report{denial(api.VerdictAudited, "Baseline", "", near)}, rules: nearRules},

		"open at both ends":      {reports: []report{open("east", far), open("west", far)}, rules: farRules},
		"open at the source":     {reports: []report{open("east", far)}, note: topicUnconfirmed},
		"open, and a stray drop": {reports: []report{open("west", far), drop("west", "invalid", far)}, rules: farRules},
		"open, and cut since": {
			reports: []report{live("west"), open("west", far), drop("west", ingress, far)},
			note:    topicDropped,
		},
		"dropped in the history, and open now": {
			reports: []report{drop("west", "address_unreported", far), live("west"), open("east", far), open("west", far)},
			rules:   farRules,
		},
		"dropped in the history, and unanswered now": {
			reports: []report{drop("west", ingress, far), live("west"), unanswered},
			note:    topicDropped,
		},

		"a nameless source in the history": {
			reports: []report{audited("west", ingress, callOf(renamed(web, ""), db, "TCP/80")), live("west")},
			note:    topicUnknownPod,
		},
		"a nameless source": {reports: []report{allowed("west", callOf(renamed(web, ""), db, "TCP/80"))}, rules: farRules},
		"a stale name": {
			reports: []report{forwarded("east", far), allowed("west", callOf(renamed(web, cache.Name), db, "TCP/80"))},
			rules:   farRules,
		},
		"an unknown pod": {
			reports: []report{allowed("west", callOf(pod("edge/gone", "east", "10.0.1.9"), db, "TCP/80"))},
			note:    topicUnknownPod,
		},
		"a pod without labels": {reports: []report{allowed("east", callOf(job, cache, "TCP/80"))}, note: topicNoLabels},
		"another namespace": {
			reports: []report{allowed("east", callOf(proxy, web, "SCTP/80"))},
			rules:   []string{"app=web from edge/app=proxy: SCTP/80"},
		},
		"between others": {reports: []report{allowed("east", callOf(proxy, coreDNS, "TCP/80"))}},
		"to itself":      {reports: []report{allowed("east", callOf(web, web, "TCP/80"))}},
		"to a replica": {
			reports: []report{allowed("west", callOf(web, web2, "TCP/80"))},
			rules:   []string{"app=web from app=web: TCP/80", "app=web to app=web: TCP/80"},
		},
		"a probe":                     {reports: []report{allowed("east", probe), open("east", probe)}},
		"open from its own node":      {reports: []report{open("east", probe)}, note: topicMaybeProbe},
		"the same, and a later probe": {reports: []report{open("east", probe), allowed("east", probe)}, note: topicMaybeProbe},
		"a node port's client": {
			reports: []report{open("east", probe), masqueraded},
			rules:   []string{"app=web from 10.0.1.1/32: TCP/80"},
			note:    topicNodes,
		},
		"from another node": {
			reports: []report{allowed("west", callOf(east, db, "TCP/80"))},
			rules:   []string{"app=db from 10.0.1.1/32: TCP/80"},
			note:    topicNodes,
		},
		"to the outside": {
			reports: []report{allowed("east", callOf(web, outside, "UDP/50000"))},
			rules:   []string{"app=web to 2001:db8::1/128: UDP/50000"},
			note:    topicHighPort,
		},
		"a lookup":    {reports: []report{allowed("east", callOf(web, coreDNS, "UDP/5353"))}},
		"a ping":      {reports: []report{allowed("east", callOf(web, cache, "ICMP"))}, note: topicProtocol},
		"a fragment":  {reports: []report{allowed("east", callOf(web, cache, "UDP"))}, note: topicProtocol},
		"no endpoint": {reports: []report{allowed("east", callOf(web, service, "TCP/80"))}, note: topicNoEndpoint},
	} {
		t.Run(name, func(t *testing.T) {
			s := suggestFor(shop(), c.reports...)
			mustEqual(t, c.rules, ownRules(s))
			var got topic
			for _, note := range slices.Concat(s.Missed, s.Remarks) {
				if note.Heading != string(topicIdle) && note.Heading != string(topicPodLabels) {
					got += topic(note.Heading)
				}
			}
			mustEqual(t, c.note, got)
		})
	}
}

func TestNoPeerGetsAnothersPortsInAnyOrderOfReports(t *testing.T) {
	reports := []report{
		allowed("west", callOf(web, db, "TCP/80")),
		allowed("west", callOf(web2, db, "UDP/80")),
		allowed("west", callOf(cache, db, "TCP/80")),
		allowed("west", callOf(proxy, db, "TCP/80")),
		allowed("west", callOf(outside, db, "TCP/80")),
	}
	cluster := shop()
	first := suggestFor(cluster, reports...)
	mustEqual(t, []string{
		"app=web to app=db: TCP/80 UDP/80",
		"app=cache to app=db: TCP/80",
		"app=db from edge/app=proxy app=cache 2001:db8::1/128: TCP/80",
		"app=db from app=web: TCP/80 UDP/80",
	}, ownRules(first))
	for range 20 {
		rand.Shuffle(len(reports), func(i, j int) { reports[i], reports[j] = reports[j], reports[i] })
		slices.Reverse(cluster.Pods)
		mustEqual(t, first, suggestFor(cluster, reports...))
	}
}

func TestTheReviewerIsToldWhatTheRulesDoNotShow(t *testing.T) {
	cluster := shop()
	cluster.Policies = []string{"allow-all", "suggested-dns"}
	cluster.Pods = append(cluster.Pods, podObject(pod("shop/canary", "east", "10.0.1.9"), "app=web,track=canary", Owner{}))
	gap := func(g api.Gap) report { return func(t *Traffic) { t.AddSighting("east", api.Sighting{Gap: &g}) } }
	s := suggestFor(cluster,
		allowed("west", callOf(web, db, "TCP/80")),
		gap(api.Gap{Cause: "too many", LeftOut: 3}),
		gap(api.Gap{Cause: "too many", LeftOut: 4}),
		gap(api.Gap{Cause: "a flood of drops", OnlyDrops: true}),
		func(t *Traffic) { t.AddOpen(api.Connections{Node: "west", LeftOut: 9}) })

	mustEqual(t, []string{"east: too many (7 left out)", "west: it has too many open connections to list (9 left out)"},
		casesOf(s, topicGap))
	mustEqual(t, []string{"Job shop/once", "Pod shop/cache", "Pod shop/canary"}, casesOf(s, topicIdle))
	mustEqual(t, []string{"app=web, for Deployment shop/web, matches Pod shop/canary"}, casesOf(s, topicOverlap))
	mustEqual(t, []string{"allow-all"}, casesOf(s, topicExisting))
	mustEqual(t, []string{"suggested-dns"}, casesOf(s, topicReplaced))
}

func TestACrowdOfClientsIsBoundedAndPushesOutNoWorkload(t *testing.T) {
	reports := []report{allowed("west", callOf(web, db, "TCP/80"))}
	client := outside
	for range maxRoutes {
		client.Address = client.Address.Next()
		reports = append(reports, allowed("west", callOf(client, db, "TCP/80")))
	}
	s := suggestFor(shop(), reports...)
	peers := s.Policies[1].Spec.Ingress[0].From
	mustEqual(t, maxGrants, len(peers))
	mustEqual(t, "app=web", peerText(peers[0]))
	mustEqual(t, []string{"only 50000 different calls are kept (1 left out)"}, casesOf(s, topicGap))
	mustEqual(t, 1, len(casesOf(s, topicTooMany)))
}

func TestPoliciesHaveValidNamesOfTheirOwn(t *testing.T) {
	cluster := shop()
	var reports []report
	for i, name := range []string{"same", "same", "Not\nValid", strings.Repeat("long", 63)} {
		party := pod(fmt.Sprint("shop/pod-", i), "east", fmt.Sprint("10.0.1.1", i))
		cluster.Pods = append(cluster.Pods, podObject(party, fmt.Sprint("role=", i), Owner{Kind: "Cluster", Name: name}))
		reports = append(reports, allowed("east", callOf(party, outside, "TCP/80")))
	}
	names := map[string]bool{}
	for _, policy := range suggestFor(cluster, reports...).Policies {
		names[policy.Name] = true
		if problems := validation.IsDNS1123Subdomain(policy.Name); problems != nil {
			t.Errorf("%q: %s", policy.Name, problems)
		}
	}
	mustEqual(t, 2+len(reports), len(names))
}

func TestDNSIsAllowedWhereverItRuns(t *testing.T) {
	var nodeLocal appsv1.DaemonSet
	nodeLocal.Spec.Template.Labels = set("k8s-app=node-local-dns")
	nodeLocal.Spec.Template.Spec.Containers = []corev1.Container{{Args: []string{"-localip", "169.254.20.10,10.96.0.10"}}}
	withCache := FindDNS([]corev1.Service{dnsService("rke2", intstr.FromString("dns"))}, []appsv1.DaemonSet{nodeLocal})
	lookup := allowed("east", callOf(web, api.Party{Address: netip.MustParseAddr("169.254.20.10")}, "UDP/53"))
	mustEqual(t, []string{
		"<none> to kube-system/app=rke2: UDP/dns TCP/dns",
		"<none> to 10.96.0.10/32 169.254.20.10/32: UDP/53 TCP/53",
	}, rulesOf(suggestFor(Cluster{Namespace: "shop", Pods: shop().Pods, DNS: withCache}, lookup).Policies))

	guessed := suggestFor(Cluster{Namespace: DNSNamespace, DNS: FindDNS(nil, nil)})
	mustEqual(t, []string{
		"k8s-app=kube-dns from: UDP/53 TCP/53",
		"k8s-app=kube-dns to: UDP/53 TCP/53",
		"<none> to k8s-app=kube-dns: UDP/53 TCP/53",
	}, rulesOf(guessed.Policies))
	mustEqual(t, 1, len(casesOf(guessed, topicDNS)))
}

func TestACallThroughAServiceIsAllowedToAllItsEndpoints(t *testing.T) {
	at := func(party api.Party, port uint16) api.Party {
		party.Port = port
		return party
	}
	server := api.Party{Address: netip.MustParseAddr("192.0.2.1")}
	server2 := api.Party{Address: netip.MustParseAddr("192.0.2.2")}
	for name, c := range map[string]struct {
		reached   api.Party
		endpoints []api.Party
		rules     []string
	}{
		"servers outside": {
			reached:   server,
			endpoints: []api.Party{at(server, 80), at(server2, 80)},
			rules:     []string{"app=web to 192.0.2.1/32 192.0.2.2/32: TCP/80"},
		},
		"two workloads with their own ports": {
			reached:   db,
			endpoints: []api.Party{at(db, 80), {Address: proxy.Address, Port: 81}},
			rules:     []string{"app=web to edge/app=proxy: TCP/81", "app=web to app=db: TCP/80", "app=db from app=web: TCP/80"},
		},
		"only itself": {
			reached:   web,
			endpoints: []api.Party{at(web, 80), at(web2, 80)},
			rules:     []string{"app=web from app=web: TCP/80", "app=web to app=web: TCP/80"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			frontend := Frontend{Service: "shop/any", Protocol: "TCP", Address: netip.MustParseAddrPort("10.96.0.1:443")}
			cluster := shop()
			cluster.Endpoints = map[Frontend][]api.Party{frontend: c.endpoints}
			arrived := callOf(web, c.reached, "TCP/80")
			sent := arrived
			sent.Service = frontend.Service
			sent.Frontend = frontend.Address
			mustEqual(t, c.rules, ownRules(suggestFor(cluster, forwarded("east", sent), allowed(c.reached.Node, arrived))))
			mustEqual(t, nil, ownRules(suggestFor(cluster, event("east", api.VerdictDropped, "egress_policy", sent))))
		})
	}
}

func TestOnlyAControllersSelectorKeepsVersionsAndRoles(t *testing.T) {
	cluster := Cluster{Namespace: "shop", DNS: shop().DNS, Pods: []Pod{
		podObject(web, "app=web,version=1", owner("Deployment", "web", "app=web,version=1")),
		podObject(db, "app=db,role=primary,helm.sh/chart=db-1,app.kubernetes.io/version=1", Owner{Kind: "Cluster", Name: "db"}),
	}}
	s := suggestFor(cluster, allowed("west", callOf(web, db, "TCP/80")))
	mustEqual(t, []string{"app=db from app=web,version=1: TCP/80", "app=web,version=1 to app=db: TCP/80"}, ownRules(s))
	mustEqual(t, []string{"app=db, for Cluster shop/db"}, casesOf(s, topicPodLabels))
}

func TestTheFirstPolicyThatSelectsAPodAllowsAllItNeeds(t *testing.T) {
	cluster := shop()
	cluster.Namespace = DNSNamespace
	s := suggestFor(cluster, allowed("east", callOf(coreDNS, outside, "TCP/443")))
	var names []string
	for _, policy := range s.Policies {
		names = append(names, strings.TrimPrefix(policy.Name, namePrefix))
	}
	mustEqual(t, []string{"pod-coredns", "dns-servers", "dns", "default-deny"}, names)
	mustEqual(t, []string{
		"app=kube-dns from: UDP/5353 TCP/5353",
		"app=kube-dns to 2001:db8::1/128: TCP/443",
		"app=kube-dns to app=kube-dns: UDP/5353 TCP/5353",
		"app=kube-dns to: UDP/53 TCP/53",
	}, rulesOf(s.Policies[:1]))
}
