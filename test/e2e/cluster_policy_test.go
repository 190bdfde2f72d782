package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// The shop's two namespaces, as subjects or peers.
const (
	shopPods = `{namespaces: {matchLabels: {kubernetes.io/metadata.name: shop}}}`
	opsPods  = `{namespaces: {matchLabels: {team: ops}}}`
)

func TestTrafficUnderClusterPolicies(t *testing.T) {
	s := openShop(t)
	s.API.InstallClusterPolicyCRD()
	s.west.Serve()
	s.throughTheTiers()
	s.byProtocolAndPort()
	s.toServicesAndNodes()
	s.examplesOfTheDocs()
}

// clearClusterPolicies deletes them all, and waits until no switch has any.
func (s shop) clearClusterPolicies() {
	s.t.Helper()
	s.API.Delete(lab.ClusterPoliciesPath)
	for _, n := range s.Nodes {
		lab.Eventually(s.t, n.Name+" has no cluster policy", func() error {
			return lab.Expect(len(linesLike(flowOfATier, n.Flows())) == 0, "it has")
		})
	}
}

func (s shop) throughTheTiers() {
	t, web, probe, twin := s.t, s.web.Host, s.probe.Host, s.twin.Host
	const probes, webs = `{pods: {podSelector: {matchLabels: {app: probe}}}}`, `{pods: {podSelector: {matchLabels: {app: web}}}}`
	s.API.Policy("shop/db", `{podSelector: {matchLabels: {app: db}},
  ingress: [{from: [{namespaceSelector: {matchLabels: {team: ops}}}]}]}`)
	s.API.ClusterPolicy("admin", `{tier: Admin, priority: 20, subject: `+shopPods+`,
  ingress: [{action: Accept, from: [`+shopPods+`]}, {action: Deny, from: [{namespaces: {}}]}]}`)
	s.API.ClusterPolicy("baseline", `{tier: Baseline, priority: 0, subject: `+shopPods+`,
  ingress: [{action: Accept, from: [`+probes+`]}, {action: Deny, from: [{namespaces: {}}]}]}`)
	expect(t, "the Admin tier overrules the others both ways, but not the probes of a pod's own node",
		allowed(web, to(s.db, 0)), allowed(web, to(s.cache, 1)), denied(twin, to(s.db, 1)), denied(probe, to(s.cache, 0)),
		allowed(s.west.Host, to(s.db, 0)), allowed(s.west.Host, to(s.cache, 1)), allowed(s.db.Host, to(s.probe, 0)))
	s.west.WaitDropped("ingress_cluster_policy", 1)

	stream, err := web.Dial("udp", 0, to(s.db, 0))
	lab.Must(t, err)
	defer stream.Close()
	_, err = lab.Exchange(stream, 5000) // in fragments
	lab.Must(t, err)
	s.API.ClusterPolicy("pass", `{tier: Admin, priority: 10, subject: `+shopPods+`,
  ingress: [{action: Pass, from: [`+webs+`, `+probes+`]}]}`)
	expect(t, "Pass leaves db to its NetworkPolicy, and cache to the Baseline tier",
		allowed(twin, to(s.db, 0)), denied(web, to(s.db, 1)), allowed(probe, to(s.cache, 1)), denied(twin, to(s.cache, 0)))
	if _, err := lab.Exchange(stream, 10); !lab.TimedOut(err) {
		t.Errorf("a connection that has lost its permission should stall, but gives %v", err)
	}
	s.API.Policy("shop/db", "")
	s.clearClusterPolicies()
}

func (s shop) byProtocolAndPort() {
	t, web, db := s.t, s.web.Host, s.db.Host
	s.API.ClusterPolicy("ports", `{tier: Admin, priority: 1, subject: {pods: {podSelector: {matchLabels: {app: web}}}}, egress: [
  {action: Accept, to: [`+shopPods+`], protocols: [{destinationNamedPort: main}, {sctp: {destinationPort: {number: 80}}}]},
  {action: Accept, to: [`+opsPods+`], protocols: [{udp: {destinationPort: {range: {start: 8000, end: 8080}}}}]},
  {action: Deny, to: [{networks: [0.0.0.0/0, "::/0"]}]}]}`)
	lab.Eventually(t, "a name stands for each pod's own port, and ICMP matches only the rule without protocols", func() error {
		return errors.Join(
			attempt([]string{"tcp"}, []call{allowed(web, to(s.db, 1)), denied(web, to(s.cache, 0)), denied(web, to(s.probe, 0))}),
			attempt([]string{"udp"}, []call{allowed(web, to(s.probe, 0)), denied(web, to(s.db, 0))}),
			attempt([]string{"icmp"}, []call{denied(web, to(s.db, 0)), denied(web, to(s.probe, 1)), allowed(db, to(s.web, 1))}))
	})

	client, server := openSCTP(t, s.web), openSCTP(t, s.db)
	const closed, open = 1, 2
	lab.Eventually(t, "SCTP reaches its port", func() error {
		lab.Must(t, client.sendInit(5000, netip.AddrPortFrom(s.db.Addresses[0], 81), closed))
		lab.Must(t, client.sendInit(5001, netip.AddrPortFrom(s.db.Addresses[0], 80), open))
		return lab.Expect(server.hasHeard(open), "not yet")
	})
	if server.hasHeard(closed) {
		t.Error("SCTP reaches another port too")
	}
	s.clearClusterPolicies()
}

func (s shop) toServicesAndNodes() {
	t, web := s.t, s.web.Host
	toDB := s.API.Expose("db", "Cluster", s.west, s.db.Addresses).ClusterIPs
	toCache := s.API.Expose("cache", "Cluster", s.west, s.cache.Addresses).ClusterIPs
	toWeb := s.API.Expose("web", "Cluster", s.east, s.web.Addresses).ClusterIPs
	toHost := s.API.Expose("host", "Cluster", s.west, s.west.Addresses).ClusterIPs
	const subject = `{pods: {namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: shop}},
  podSelector: {matchLabels: {app: web}}}}`
	s.API.ClusterPolicy("out", fmt.Sprintf(`{tier: Admin, priority: 1, subject: %s, egress: [
  {action: Accept, to: [{pods: {podSelector: {matchLabels: {app: db}}}}, {nodes: {matchLabels: {open: "yes"}}}],
    protocols: [{tcp: {destinationPort: {number: %d}}}, {udp: {destinationPort: {number: %[2]d}}}]},
  {action: Accept, to: [{networks: [10.96.0.0/16, "fd00:96::/112"]}]},
  {action: Deny, to: [{networks: [0.0.0.0/0, "::/0"]}]}],
  ingress: [{action: Deny, from: [{namespaces: {}}]}]}`, subject, lab.EchoPort))
	expect(t, "a Service is judged by its backend and that one's port, and a pod may call itself",
		allowed(web, toDB[0]), allowed(web, toDB[1]), denied(web, toCache[0]), denied(web, toCache[1]), denied(web, toHost[0]),
		allowed(web, toWeb[0]), denied(s.db.Host, toWeb[1]), allowed(s.east.Host, to(s.web, 0)))
	s.API.Patch("/api/v1/nodes/west", `{"metadata": {"labels": {"open": "yes"}}}`)
	expect(t, "a Node's label opens the addresses of its status, and not its gateway",
		allowed(web, toHost[0]), allowed(web, lab.Echo(s.west.Addresses[0])), denied(web, lab.Echo(s.west.Gateways()[0])))
	s.clearClusterPolicies()
}

// examplesOfTheDocs has the shop as tenant a, and ops as tenant b.
func (s shop) examplesOfTheDocs() {
	t, web, probe := s.t, s.web.Host, s.probe.Host
	s.API.Namespace("shop", map[string]string{"tenant": "a"})
	s.API.Namespace("ops", map[string]string{"tenant": "b"})
	s.API.Namespace("monitoring", nil)
	monitor := s.east.Schedule("monitoring/prometheus", nil).Host
	resolver := s.west.Schedule("kube-system/dns", map[string]string{"k8s-app": "kube-dns"})
	resolver.ServeOn(53)
	dns := netip.AddrPortFrom(resolver.Addresses[0], 53)
	blocked, elsewhere := lab.Echo(s.Underlay.Addresses[0]), lab.Echo(s.Underlay.Addresses[1])

	page, err := os.ReadFile("../../docs/cluster-policy.md")
	lab.Must(t, err)
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllSubmatch(page, -1)
	if len(examples) != 4 {
		t.Fatalf("the page has %d examples, and this test knows four", len(examples))
	}
	for _, example := range examples {
		s.API.Create(lab.ClusterPoliciesPath, "%s", example[1])
	}
	expect(t, "all is denied by default, but for DNS and monitoring",
		denied(web, to(s.db, 0)), denied(web, elsewhere), denied(web, to(resolver, 0)), denied(resolver.Host, to(s.db, 1)),
		allowed(web, dns), allowed(monitor, to(s.db, 1)), allowed(monitor, elsewhere), denied(monitor, blocked))

	for _, namespace := range []string{"shop", "ops"} {
		s.API.Policy(namespace+"/own", `{podSelector: {}, ingress: [{}], egress: [{}]}`)
	}
	expect(t, "a tenant can lift the default, but neither admit another tenant nor reach the blocked range",
		allowed(web, to(s.db, 0)), allowed(web, elsewhere), allowed(probe, to(s.twin, 0)), allowed(resolver.Host, to(s.db, 1)),
		denied(probe, to(s.db, 0)), denied(s.twin.Host, to(s.db, 1)), denied(web, blocked))

	s.API.Policy("shop/own", `{podSelector: {}, policyTypes: [Ingress, Egress]}`)
	expect(t, "a tenant can close its own pods, but not to DNS and monitoring",
		denied(web, to(s.db, 0)), allowed(web, dns), allowed(monitor, to(s.db, 0)))
}
