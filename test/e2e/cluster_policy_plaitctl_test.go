package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// tieredShop is the shop with policies in all three tiers.
type tieredShop struct {
	shop
	toDB    netip.AddrPort
	outside netip.AddrPort
}

// oddName is a rule's, and would clear a terminal.
const oddName = "\x1b[2J\nout"

func openTieredShop(t *testing.T) tieredShop {
	s := tieredShop{shop: openShop(t), outside: lab.Echo(lab.Router)}
	s.toDB = s.API.Service("db", "")[0]
	s.API.Endpoints("db", s.db.Endpoint())
	s.east.WaitEndpoints("db", s.db.Endpoint())

	const inShop = `{matchLabels: {kubernetes.io/metadata.name: shop}}`
	const probe = `{pods: {namespaceSelector: {matchLabels: {team: ops}}, podSelector: {matchLabels: {app: probe}}}}`
	s.API.InstallClusterPolicyCRD()
	s.API.Policy("shop/db-from-web", onlyWebReachesDB)
	s.API.ClusterPolicy("tenants", `{tier: Admin, priority: 10, subject: {namespaces: `+inShop+`}, ingress: [
		{name: no-probes, action: Deny, from: [`+probe+`]},
		{name: own, action: Pass, from: [{namespaces: `+inShop+`}]}]}`)
	s.API.ClusterPolicy("exits", `{tier: Admin, priority: 20,
		subject: {pods: {namespaceSelector: `+inShop+`, podSelector: {matchLabels: {app: web}}}}, egress: [
		{name: "\e[2J\nout", action: Deny, to: [{networks: [192.0.2.1/32]}]},
		{action: Accept, to: [{namespaces: `+inShop+`}]}]}`)
	s.API.ClusterPolicy("closed", `{tier: Baseline, priority: 5, subject: {namespaces: `+inShop+`},
		ingress: [{action: Deny, from: [{namespaces: {}}]}]}`)
	expect(t, "the policies are in force",
		allowed(s.web.Host, s.toDB), denied(s.web.Host, to(s.cache, 0)), denied(s.probe.Host, to(s.db, 0)),
		denied(s.web.Host, s.outside), denied(s.db.Host, to(s.web, 0)))
	return s
}

// ctl runs plaitctl off the nodes.
func (s tieredShop) ctl(t *testing.T, args string, status int, parts ...string) string {
	t.Helper()
	return ctl(t, s.Underlay, args+fromWorkstation(s.Lab), status, parts...)
}

// The rules of the tiered shop, as JSON has them.
var (
	exitsDeny   = api.Decision{Direction: "egress", Tier: "Admin", Policy: "exits", Rule: 1, RuleName: oddName, Action: "Deny"}
	exitsAccept = api.Decision{Direction: "egress", Tier: "Admin", Policy: "exits", Rule: 2, Action: "Accept"}
	tenantsPass = api.Decision{Direction: "ingress", Tier: "Admin", Policy: "tenants", Rule: 2, RuleName: "own", Action: "Pass"}
	dbAccept    = api.Decision{Direction: "ingress", Tier: "NetworkPolicy", Policy: "shop/db-from-web", Rule: 1, Action: "Accept"}
	closedDeny  = api.Decision{Direction: "ingress", Tier: "Baseline", Policy: "closed", Rule: 1, Action: "Deny"}
)

func mustDecide(t *testing.T, got []api.Decision, want ...api.Decision) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("the decisions differ, -want +got:\n%s", diff)
	}
}

// tracedDecisions returns those of all legs of the request in the JSON of a trace.
func tracedDecisions(t *testing.T, out string) (decisions []api.Decision) {
	t.Helper()
	var result struct {
		Request []struct{ Decisions []api.Decision }
	}
	lab.Must(t, json.Unmarshal([]byte(out), &result))
	for _, leg := range result.Request {
		decisions = append(decisions, leg.Decisions...)
	}
	return decisions
}

// The parts share one cluster, and run in order.
func TestPlaitctlNamesTheTierPolicyAndRuleThatDecide(t *testing.T) {
	s := openTieredShop(t)
	t.Run("trace", s.trace)
	t.Run("watch", s.watch)
	t.Run("flows", s.flows)
	t.Run("suggest", s.suggest)
	t.Run("bundle", s.bundle)
	t.Run("SCTP", s.sctp)
	t.Run("a rule that fails closed", s.failingRule)
	t.Run("audit mode", s.audit)
	t.Run("a dead agent", s.deadAgent)
}

func (s tieredShop) trace(t *testing.T) {
	s.ctl(t, "trace shop/web shop/cache", 1,
		"dropped on west in IngressPolicy: an ingress rule of a ClusterNetworkPolicy denies it",
		"on east, allowed in the Admin tier by egress rule 2 of ClusterNetworkPolicy exits (priority 20): ",
		`on west, passed on in the Admin tier by ingress rule 2 "own" of ClusterNetworkPolicy tenants (priority 10): `,
		"on west, denied in the Baseline tier by ingress rule 1 of ClusterNetworkPolicy closed (priority 5): ",
		"IngressBaseline  cluster-policy closed")
	mustDecide(t, tracedDecisions(t, s.ctl(t, "trace shop/web shop/cache -6 -o json", 1)), exitsAccept, tenantsPass, closedDeny)
	mustDecide(t, tracedDecisions(t, s.ctl(t, "trace shop/web default/svc/db --port tcp -o json", 0)),
		exitsAccept, tenantsPass, dbAccept)

	// The Admin tier has decided, so the NetworkPolicy is beside the point.
	mustLack(t, s.ctl(t, "trace ops/probe shop/db", 1, `denied in the Admin tier by ingress rule 1 "no-probes"`), "db-from-web")
	mustLack(t, s.ctl(t, "trace shop/web 192.0.2.1", 1, "dropped on east in EgressPolicy", `rule 1 "\x1b[2J\nout"`), "\x1b")
	mustLack(t, s.ctl(t, "trace west shop/db", 0, "delivered to shop/db"), " tier ")

	noList := failing(t, s.east, "/v1/cluster-policies")
	ctl(t, s.east.Host, "trace shop/web 192.0.2.1"+noList, 1, "ClusterNetworkPolicies cannot be named: "+injected)
	ctl(t, s.east.Host, "flows --policy cnp/exits"+noList, 2, injected)
}

func (s tieredShop) watch(t *testing.T) {
	mustDecide(t, awaitEvent(t, s.east, api.VerdictDropped, "egress_cluster_policy", s.web.Addresses[0], s.outside).Decisions,
		exitsDeny)
	drop := awaitEvent(t, s.west, api.VerdictDropped, "ingress_cluster_policy", s.web.Addresses[0], to(s.cache, 0))
	mustDecide(t, drop.Decisions, tenantsPass, closedDeny)

	w := startWatch(t, s.Underlay, fromWorkstation(s.Lab))
	line := func(text string) string { return regexp.QuoteMeta(text) + "$" }
	const passed = `(egress: Accept by Admin exits rule 2; ingress: Pass by Admin tenants rule 2 "own", then `
	w.await(line(`allowed    shop/web -> shop/db  UDP 8080  via Service default/db:80  `+
		passed+`Accept by NetworkPolicy shop/db-from-web rule 1)`), sending(t, s.web.Host, s.toDB, 1))
	w.await(line(`dropped    shop/web -> shop/cache  UDP 8080  ingress_cluster_policy  `+
		passed+`Deny by Baseline closed rule 1)`), sending(t, s.web.Host, to(s.cache, 1), 1))
	w.await(line(`egress_cluster_policy  (egress: Deny by Admin exits rule 1 "\x1b[2J\nout")`),
		sending(t, s.web.Host, s.outside, 1))

	lab.Must(t, s.API.PodObject("shop/starting", "east", app("web")))
	starting := s.east.Pod("shop/starting")
	w.await(`dropped    shop/starting .* address_unreported: .*postStart.*tenants rule 1 "no-probes", since the peer`,
		sending(t, starting.Host, to(s.db, 0), 1))
	w.mustLack("\x1b")
	w.Stop(syscall.SIGINT)
	s.ctl(t, fmt.Sprint("trace ", starting.Addresses[0], " shop/db"), 1, "no-probes", "on west, the peer might be a pod that")

	// Both pods are on east, and the drop counts for the one whose policy it is.
	expect(t, "it is denied", denied(s.probe.Host, to(s.web, 0)))
	counted(t, s.east, `plait_namespace_dropped_packets_total{pod_namespace="shop",reason="ingress_cluster_policy"}`)
	counted(t, s.east, `plait_dropped_packets_total{reason="egress_cluster_policy"}`)
}

func (s tieredShop) flows(t *testing.T) {
	mustList(t, s.ctl(t, "flows -o json --policy cnp/exits", 0), "node table kind clusterPolicies policies",
		"east EgressAdmin cluster-policy [exits] <nil>",
		"east EgressPolicy cluster-policy [exits] <nil>",
		"east EgressPolicy drop [exits] <nil>")
	mustList(t, s.ctl(t, "flows -o json --policy clusternetworkpolicy/closed --table IngressBaseline", 0), "node owner",
		"east closed", "west closed")
	out := ctl(t, s.west.Host, "flows --policy cnp/tenants", 0,
		"cluster-policy closed,tenants", "drop ingress_cluster_policy", "conjunction(", "conj_id=", "\n  reg12 ")
	mustLack(t, out, "db-from-web", "\nIngressPeer\n", "\nIngressBaseline\n")
	mustLack(t, ctl(t, s.west.Host, "flows --policy shop/db-from-web", 0, "drop ingress_policy"), "cluster")
	mustLack(t, ctl(t, s.west.Host, "flows --graph", 0, "│ IngressAdmin", "drop: ingress_cluster_policy"), "elsewhere")

	s.API.ClusterPolicy("unused", `{tier: Admin, priority: 1, subject: {namespaces: {matchLabels: {team: none}}}}`)
	s.ctl(t, "flows --policy cnp/unused", 2, "ClusterNetworkPolicy unused selects no pod")
	s.ctl(t, "flows --policy cnp/tenant", 2, `no ClusterNetworkPolicy is named "tenant"; the closest names are "tenants"`)
	ctl(t, s.west.Host, "flows --policy cnp/tenant", 2, `the closest names are "ClusterNetworkPolicy/tenants"`)
	s.ctl(t, "pods cnp/tenants", 2, "names a ClusterNetworkPolicy, and a pod")
	for typed, want := range map[string]string{"cnp/t": "cnp/tenants\n", "cn": "cnp/closed\ncnp/exits\n"} {
		ctl(t, s.Underlay, "__complete"+fromWorkstation(s.Lab)+" flows --policy "+typed, 0, want)
	}

	t.Log("a namespace that is called cnp comes first")
	s.API.Namespace("cnp", nil)
	s.west.Schedule("cnp/web", nil)
	s.API.Policy("cnp/exits", `{podSelector: {}}`)
	ctl(t, s.west.Host, "watch --pod cnp/web --since 1s", 0)
	waitForCtl(t, s.Underlay, "flows --policy cnp/exits"+fromWorkstation(s.Lab), "# node west", "drop ingress_policy")
	s.ctl(t, "flows --policy ClusterNetworkPolicy/exits", 0, "# node east", "cluster-policy exits")

	t.Log("a diff has the policy's missing flows")
	ctl(t, s.west.Host, "pause 10m", 0)
	s.west.Ofctl("del-flows", "table=63")
	ctl(t, s.west.Host, "flows --diff --policy cnp/closed", 1, "- cluster-policy closed")
	ctl(t, s.west.Host, "flows --diff --policy cnp/tenants", 0, "holds what the agent wants")
	ctl(t, s.west.Host, "pause 0", 0)
	waitForCtl(t, s.west.Host, "flows --diff", "holds what the agent wants")
}

func (s tieredShop) suggest(t *testing.T) {
	s.ctl(t, "suggest -n shop --for 0s --since 1h", 0,
		"of the Admin tier denies these", "ops/probe -> Pod shop/db, TCP 8080, by ingress rule 1 of tenants",
		"192.0.2.1, TCP 8080, by egress rule 1 of exits")
}

func (s tieredShop) bundle(t *testing.T) {
	ctl(t, s.west.Host, "bundle /run/b.tgz", 0)
	lab.Must(t, lab.Holds(s.west.Run("tar xOf /run/b.tgz plait-bundle/west/cluster-policies.json"), `"name": "no-probes"`))
	lab.Must(t, lab.Holds(s.west.Run("tar xOf /run/b.tgz plait-bundle/west/policies.json"), "shop/db-from-web"))
}

// sctp expects a fault where doctor has named the limit before. Another test holds that against real packets.
func (s tieredShop) sctp(t *testing.T) {
	hasLimit := strings.Contains(ctl(t, s.east.Host, "doctor", 0, "ok    ovs-faults"), "every SCTP port")
	s.API.ClusterPolicy("signalling", `{tier: Admin, priority: 1, subject: {namespaces: {}},
		ingress: [{action: Deny, from: [{namespaces: {}}], protocols: [{sctp: {destinationPort: {number: 80}}}]}]}`)
	waitForCtl(t, s.east.Host, "flows --policy cnp/signalling", "sctp_dst=80")
	if hasLimit {
		ctl(t, s.east.Host, "doctor", 1, "FAIL  ovs-faults", "has an SCTP rule", "Faults found: 1.")
	} else {
		ctl(t, s.east.Host, "doctor", 0, "ok    ovs-faults")
	}
	s.API.ClusterPolicy("signalling", "")
}

func (s tieredShop) failingRule(t *testing.T) {
	s.API.ClusterPolicy("by-name", `{tier: Admin, priority: 1, subject: {namespaces: {matchLabels: {team: ops}}}, egress: [
		{action: Accept, to: [{domainNames: [example.com]}]},
		{action: Deny, to: [{networks: [192.0.2.1/32]}]}]}`)
	waitForCtl(t, s.east.Host, "trace ops/probe 192.0.2.1", "egress rule 2 of ClusterNetworkPolicy by-name", "domainNames")
	waitForCtl(t, s.east.Host, "doctor", "FAIL  ready", "by-name", "domainNames")
	mustLack(t, ctl(t, s.east.Host, "trace shop/web 192.0.2.1", 1), "domainNames")
	s.API.ClusterPolicy("by-name", "")
}

func (s tieredShop) audit(t *testing.T) {
	s.west.RestartAgent(syscall.SIGTERM, "--audit-namespaces=shop")
	expect(t, "west only counts", allowed(s.probe.Host, to(s.db, 0)), allowed(s.web.Host, to(s.cache, 0)))
	s.ctl(t, "trace ops/probe shop/db", 0, "delivered to shop/db", `denied in the Admin tier by ingress rule 1 "no-probes"`,
		"it passes the policies of shop only because that namespace is in auditNamespaces")
	event := awaitEvent(t, s.west, api.VerdictAudited, "ingress_cluster_policy", s.web.Addresses[0], to(s.cache, 0))
	mustDecide(t, event.Decisions, tenantsPass, closedDeny)
	counted(t, s.west, `plait_audited_packets_total{reason="ingress_cluster_policy"}`)

	// A NetworkPolicy can override the Baseline tier, but not the Admin tier.
	out := s.ctl(t, "suggest -n shop --for 0s --since 1h", 0, "by ingress rule 1 of tenants", "name: suggested-pod-cache")
	mustLack(t, out, "app: probe")
}

func (s tieredShop) deadAgent(t *testing.T) {
	s.east.Agent.Stop(syscall.SIGKILL)
	ctl(t, s.east.Host, "trace shop/web 192.0.2.1 --port 81", 1,
		"denied in the Admin tier by egress rule 1 of a ClusterNetworkPolicy with priority 20")
	ctl(t, s.east.Host, "flows --policy cnp/exits", 2, "cannot tell which flows belong to")

	t.Log("the next agent has no API server, and the switch has lost its flows")
	const shut = "the switch has lost the ClusterNetworkPolicies' rules"
	s.API.Stop()
	s.east.Ofctl("del-flows")
	s.east.StartAgent()
	waitForCtl(t, s.east.Host, "trace ops/probe shop/web", "dropped on east in IngressPolicy", shut)
	w := startWatch(t, s.east.Host, "--dropped")
	w.await("ingress_cluster_policy: "+shut, sending(t, s.probe.Host, to(s.web, 0), 1))
}

func TestPlaitctlNeedsNoClusterPoliciesFromAnAgentThatEnforcesNone(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true})
	east.Schedule("default/web", nil)
	east.Schedule("default/db", nil)
	l.API.Policy("default/closed", `{podSelector: {}}`)
	noRoute := failing(t, east, "/v1/cluster-policies")
	waitForCtl(t, east.Host, "flows --policy default/closed"+noRoute, "drop ingress_policy")
	mustLack(t, ctl(t, east.Host, "trace web db"+noRoute, 1, "default/closed isolates"), injected)
	ctl(t, east.Host, "flows --policy cnp/tenants"+noRoute, 2, "this switch has no flows of the policy")
	ctl(t, east.Host, "doctor"+noRoute, 0)
}
