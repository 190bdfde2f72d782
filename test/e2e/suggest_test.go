package e2e

import (
	"fmt"
	"net/netip"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// tiers is an application in the default namespace, and the pods of others around it.
type tiers struct {
	*lab.Lab
	t         *testing.T
	fullNames map[*lab.Pod]string

	web, api, db, report *lab.Pod
	proxy, dns, vault    *lab.Pod
	// The frontends of Services.
	apiService, dbService, dnsService netip.AddrPort
}

const (
	webNodePort = 30080
	// ownedBy is the part of an object's metadata that names its controller, by API version, kind and name.
	ownedBy = `"ownerReferences": [{"apiVersion": %q, "kind": %q, "name": %q, "uid": "1", "controller": true}]`
)

// controller makes an object with a selector. The lab runs no controller, so it makes no pod.
func (s *tiers) controller(namespace, kind, name, selector, moreMetadata string) {
	s.t.Helper()
	s.API.Create(fmt.Sprintf("/apis/apps/v1/namespaces/%s/%ss", namespace, strings.ToLower(kind)), `
metadata: {name: %s, %s}
spec:
  selector: {matchLabels: {%s}}
  template: {metadata: {labels: {%[3]s}}, spec: {containers: [{name: main, image: none}]}}`, name, moreMetadata, selector)
}

// pod starts namespace/name with labels in YAML, and an owner as ownedBy gives it.
func (s *tiers) pod(n *lab.Node, full, labels, owner string) *lab.Pod {
	s.t.Helper()
	namespace, name, _ := strings.Cut(full, "/")
	s.API.Create("/api/v1/namespaces/"+namespace+"/pods",
		"{metadata: {name: %s, labels: {%s}, %s}, spec: {nodeName: %s, containers: [{name: main, image: none}]}}",
		name, labels, owner, n.Name)
	pod := n.Pod(full)
	s.fullNames[pod] = full
	lab.Must(s.t, s.API.PodStatus(full, pod.Addresses...))
	return pod
}

func (s *tiers) remove(pods ...*lab.Pod) {
	s.t.Helper()
	for _, pod := range pods {
		lab.Must(s.t, pod.Del())
		s.API.Delete(lab.PodPath(s.fullNames[pod]))
	}
}

// rollOut starts one revision of each workload. Only the controllers' selectors tell that the label release is not stable.
func (s *tiers) rollOut(revision string, first, second *lab.Node) {
	s.t.Helper()
	replica := func(n *lab.Node, app string) *lab.Pod {
		selector := fmt.Sprintf("app: %s, pod-template-hash: %s", app, revision)
		set := app + "-" + revision
		s.controller("default", "ReplicaSet", set, selector, fmt.Sprintf(ownedBy, "apps/v1", "Deployment", app))
		return s.pod(n, "default/"+set+"-x", selector+", release: "+revision, fmt.Sprintf(ownedBy, "apps/v1", "ReplicaSet", set))
	}
	labels := fmt.Sprintf("controller-revision-hash: %s, release: %[1]s, app: ", revision)
	s.web = replica(first, "web")
	s.api = replica(second, "api")
	s.db = s.pod(first, "default/db-"+revision, labels+"db", fmt.Sprintf(ownedBy, "apps/v1", "StatefulSet", "db"))
	s.proxy = s.pod(second, "edge/proxy-"+revision, labels+"proxy", fmt.Sprintf(ownedBy, "apps/v1", "DaemonSet", "proxy"))
	s.dns = s.pod(second, "kube-system/dns-"+revision, "app: dns, pod-template-hash: "+revision, "")

	const slice = "metadata: {name: dns, labels: {kubernetes.io/service-name: kube-dns}}, addressType: IPv4, " +
		"endpoints: [{addresses: [%s]}], ports: [{name: udp, port: %d, protocol: UDP}, {name: tcp, port: %[2]d}]"
	lab.Must(s.t, s.API.Apply("/apis/discovery.k8s.io/v1/namespaces/kube-system/endpointslices", "dns",
		"discovery.k8s.io/v1", "EndpointSlice", fmt.Sprintf(slice, s.dns.Addresses[0], lab.EchoPort)))
	for name, pod := range map[string]*lab.Pod{"web": s.web, "api": s.api, "db": s.db} {
		s.API.Endpoints(name, pod.Endpoint())
		for _, n := range s.Nodes {
			n.WaitEndpoints(name, pod.Endpoint())
		}
	}
}

// runReport starts the pod of a CronJob's run.
func (s *tiers) runReport(run string, n *lab.Node) {
	s.t.Helper()
	s.API.Create("/apis/batch/v1/namespaces/default/jobs", `
metadata: {name: report-%s, %s}
spec: {template: {spec: {restartPolicy: Never, containers: [{name: main, image: none}]}}}`,
		run, fmt.Sprintf(ownedBy, "batch/v1", "CronJob", "report"))
	labels := fmt.Sprintf("app: report, job-name: report-%s, batch.kubernetes.io/controller-uid: %[1]s", run)
	s.report = s.pod(n, "default/report-"+run+"-x", labels, fmt.Sprintf(ownedBy, "batch/v1", "Job", "report-"+run))
}

func startTiers(t *testing.T) *tiers {
	spec := lab.Spec{Kubernetes: true, Flags: []string{"--replace-kube-proxy"}}
	s := &tiers{Lab: lab.Start(t, spec, "east", "west"), t: t, fullNames: map[*lab.Pod]string{}}
	s.dnsService = netip.MustParseAddrPort("10.96.0.10:53")
	s.API.Namespace("edge", nil)
	s.controller("default", "Deployment", "web", "app: web", "")
	s.controller("default", "Deployment", "api", "app: api", "")
	s.controller("default", "StatefulSet", "db", "app: db", "")
	s.controller("edge", "DaemonSet", "proxy", "app: proxy", "")
	s.API.Create("/api/v1/namespaces/kube-system/services", `
metadata: {name: kube-dns}
spec:
  clusterIP: %s
  selector: {app: dns}
  ports: [{name: udp, port: 53, targetPort: %d, protocol: UDP}, {name: tcp, port: 53, targetPort: %[2]d}]`,
		s.dnsService.Addr(), lab.EchoPort)
	s.API.Create(lab.ServicesPath,
		"{metadata: {name: web}, spec: {type: NodePort, ports: [{name: tcp, port: 80, nodePort: %d}]}}", webNodePort)
	s.apiService = s.API.Service("api", "")[0]
	s.dbService = s.API.Service("db", "")[0]
	s.vault = s.pod(s.Nodes[1], "edge/vault", "app: vault", "")
	return s
}

// reaches waits until a call is answered.
func (s *tiers) reaches(from *lab.Host, protocol string, to netip.AddrPort) {
	s.t.Helper()
	lab.Eventually(s.t, fmt.Sprintf("%s reaches %s over %s", from.Name, to, protocol), func() error {
		_, err := from.Ask(protocol, to)
		return err
	})
}

// use makes the application's calls, except for the one from api to db.
func (s *tiers) use() {
	s.t.Helper()
	s.reaches(s.Underlay, "tcp", netip.AddrPortFrom(s.Nodes[0].Addresses[0], webNodePort))
	s.reaches(s.proxy.Host, "tcp", to(s.web, 0))
	s.reaches(s.web.Host, "udp", s.dnsService)
	s.reaches(s.web.Host, "tcp", s.apiService)
	s.reaches(s.api.Host, "tcp", s.apiService) // itself
	s.reaches(s.api.Host, "udp", lab.Echo(s.Underlay.Addresses[0]))
	s.reaches(s.report.Host, "tcp", s.dbService)
	s.reaches(s.db.Node.Host, "tcp", to(s.db, 0)) // a probe
}

// suggest returns the arguments with which a workstation reaches the lab.
func (s *tiers) suggest() string {
	return fmt.Sprintf("suggest --kubeconfig %s --via %s", s.API.Kubeconfig, s.Via())
}

// apply creates each document of a suggestion. The server refuses any field that it does not know.
func (s *tiers) apply(suggestion string) {
	s.t.Helper()
	for _, document := range strings.Split(suggestion, "\n---\n")[1:] {
		request := s.API.Client.Post().AbsPath("/apis/networking.k8s.io/v1/namespaces/default/networkpolicies").
			Param("fieldValidation", "Strict").SetHeader("Content-Type", "application/yaml").Body([]byte(document))
		lab.Must(s.t, s.API.Try(request, nil))
	}
}

// Neighbours in the application are on different nodes.
//
//	outside, by a node port ──┐                 ┌──> outside
//	           edge/proxy ──> web ──> Service ──> api ──> Service ──> db <── report
//	                          └──> kube-system/dns, and in vain edge/vault
func TestSuggestedPoliciesAllowTheSameCallsAfterEveryPodIsReplaced(t *testing.T) {
	t.Parallel()
	s := startTiers(t)
	east, west := s.Nodes[0], s.Nodes[1]
	s.rollOut("a", east, west)
	s.API.Policy("edge/closed", "{podSelector: {matchLabels: {app: vault}}}")
	s.reaches(s.web.Host, "udp", s.dnsService)
	expect(t, "the vault is closed", denied(s.web.Host, to(s.vault, 0)))
	pool := s.api.Stream(s.dbService)
	ctl(t, s.Underlay, s.suggest()+" -n shpo", 2, `no namespace is named "shpo"`)

	t.Log("While it watches, a Job comes and goes. The connection from api to db is open already.")
	file := filepath.Join(s.Dir(), "suggested.yaml")
	command := fmt.Sprintf("exec %s %s -n default --for 1h >%s", lab.Program("plaitctl"), s.suggest(), file)
	watch := s.Underlay.Start("sh", "-c", command)
	lab.Eventually(t, "the watch is live", func() error { return lab.Holds(watch.Log(), "Watching default on 2 of 2 nodes") })
	s.runReport("a", west)
	s.use()
	s.remove(s.report)
	s.pod(west, "edge/twin", "app: proxy, track: twin", "")
	canary := s.pod(east, "default/canary", "app: canary", "").Endpoint()
	canary.More = "targetRef: {kind: Pod, name: canary}, conditions: {ready: false}"
	s.API.Endpoints("api", s.api.Endpoint(), canary)
	lab.Must(t, s.API.PodObject("default/far", "north", nil))
	s.API.Create("/api/v1/nodes", "{metadata: {name: south}}")
	s.web.WaitPing(s.api.Addresses[0])
	s.web.MustNotReach(to(s.vault, 0))
	watch.Signal(syscall.SIGINT)
	waitForEnd(t, watch, 0)
	lab.Must(t, pool.Stop())

	suggestion, err := s.Underlay.ReadFile(file)
	lab.Must(t, err)
	t.Log(suggestion)
	header, policies, _ := strings.Cut(suggestion, "\n---\n")
	lab.Must(t, lab.Holds(header,
		"Deployment default/web -> Pod edge/vault, TCP 8080", "Deployment default/web -> Deployment default/api, ICMP"))
	lab.Must(t, lab.Holds(header, "north: not watched", "south: not watched", "matches Pod edge/twin"))
	lab.Must(t, lab.Holds(policies, "name: suggested-cronjob-report", "name: suggested-deployment-web"))
	lab.Must(t, lab.Holds(policies, "name: suggested-pod-canary"))
	s.API.Delete("/api/v1/nodes/south")
	for _, unwanted := range []string{"hash", "release", "job-name", "null", "status", "vault"} {
		if strings.Contains(policies, unwanted) {
			t.Errorf("the policies have %q", unwanted)
		}
	}
	// One is for the node port's client, and one for the outside. The probe has none.
	lab.Must(t, lab.Holds(policies, east.Gateways()[0].String()+"/32", s.Underlay.Addresses[0].String()+"/32"))
	if blocks := strings.Count(policies, "cidr:"); blocks != 2 {
		t.Errorf("the policies have %d ipBlocks", blocks)
	}

	t.Log("Every pod is replaced by one on the other node.")
	s.apply(suggestion)
	s.API.Policy("edge/closed", "")
	s.remove(s.web, s.api, s.db, s.proxy, s.dns)
	s.rollOut("b", west, east)
	s.runReport("b", east)
	impostor := s.pod(east, "edge/impostor", "app: web", "")
	newcomer := s.pod(west, "default/newcomer", "app: new", "")
	s.use()
	s.reaches(s.api.Host, "tcp", s.dbService)
	s.reaches(s.db.Host, "tcp", s.dnsService)
	s.reaches(newcomer.Host, "udp", s.dnsService)
	s.reaches(impostor.Host, "tcp", to(s.vault, 0))
	expect(t, "other calls are dropped",
		denied(s.web.Host, to(s.db, 0)),
		denied(s.db.Host, to(s.api, 0)),
		denied(s.web.Host, to(s.vault, 0)),
		denied(s.web.Host, lab.Echo(s.Underlay.Addresses[0])),
		denied(s.proxy.Host, to(s.api, 0)),
		denied(impostor.Host, to(s.api, 0)),
		denied(s.vault.Host, to(s.web, 0)),
		denied(newcomer.Host, to(s.db, 0)),
		denied(east.Host, to(s.db, 0)))
	lab.Must(t, s.web.Denied("udp", to(s.api, 0)))

	t.Log("The history has what audit mode has let through, and a node that cannot be watched is named.")
	west.RestartAgent(syscall.SIGTERM, "--audit-namespaces", "default")
	s.reaches(newcomer.Host, "tcp", to(s.vault, 0))
	lab.Eventually(t, "the audited call gets a rule", func() error {
		return lab.Holds(ctl(t, s.Underlay, s.suggest()+" --for 0s --since 1h", 0), "name: suggested-pod-newcomer", "app: vault")
	})
	west.Agent.Stop(syscall.SIGKILL)
	ctl(t, s.Underlay, s.suggest()+" --for 0s", 0, "on 1 of 2 nodes", "MAY HAVE BEEN MISSED", "west: not watched all the time")
	ctl(t, s.Underlay, s.suggest()+" --node west", 2, "no node can be watched")
}
