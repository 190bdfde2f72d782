//go:build kind

package kind

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// One cluster lives through all steps, each of which builds on those before.
func TestLifeOfACluster(t *testing.T) {
	c := newCluster(t, withKubeProxy)
	s := &story{cluster: c, dir: t.TempDir()}
	c.runSteps([]step{
		{"one apply makes all nodes Ready", s.install},
		{"pods reach each other over VXLAN", s.podToPod},
		{"a Service and a host port work", s.serviceAndHostPort},
		{"the node's own nft lists Plait's table, and the image has no nft", s.nftables},
		{"plaitctl works from a workstation", s.workstation},
		{"plaitctl takes kubectl's names, and answers for the cluster", s.wholeCluster},
		{"a NetworkPolicy is enforced", s.policy},
		{"a capture comes through pods/exec, and ends with its client", s.capture},
		{"watch and suggest see all nodes through pods/exec", s.watchAndSuggest},
		{"an agent may change only what is Plait's on its own Node", s.admission},
		{"an upgrade and its rollback lose no packet", s.upgrade},
		{"OVS comes back when its pod is deleted", s.restartOVS},
		{"a good change of settings applies, and a bad one does not", s.settings},
		{"pods reach each other over GRE", s.switchToGRE},
		{"uninstalling cleans every node", s.uninstall},
	})
}

// web ── worker ══ tunnel ══ worker2 ── db
type story struct {
	*cluster
	web, db string
	// dir lasts through all steps.
	dir string
}

func (s *story) podToPod() {
	s.annotated("tunnel", "vxlan:4789")
	s.web, s.db = s.pod("web", s.nodes[1]), s.pod("db", s.nodes[2])
	s.fetch("web", s.db+":8080", "db")
	s.fetch("db", s.web+":8080", "web")
	const usage = "for p in plaitd ovs-vswitchd ovsdb-server; do ps -C $p -o comm=,rss=,time=,etime=; done"
	s.t.Log(s.run("docker exec %s sh -c '%s'", s.nodes[1], usage))
}

func (s *story) serviceAndHostPort() {
	s.run("kubectl expose pod db --port 80 --target-port 8080")
	service := s.run("kubectl get service db -o jsonpath={.spec.clusterIP}")
	s.fetch("web", service, "db")
	s.fetch("db", service, "db")
	host := s.run("kubectl get pod db -o jsonpath={.status.hostIP}")
	s.fetch("web", host+":8000", "db")
	s.wait("20000\ndb", "docker exec %s curl -sS --noproxy '*' -m 5 http://%s:8000", s.nodes[0], host)
}

// A newer nft writes sets that crash an older one, so the image must not bring one to the node.
func (s *story) nftables() {
	s.wait("table inet plait {", "docker exec %s nft list ruleset", s.nodes[1])
	s.run("docker run --rm --network none --entrypoint sh plait:dev -ec 'command -v iptables-nft; ! command -v nft'")
}

func (s *story) workstation() {
	dir := s.dir
	s.run("CGO_ENABLED=0 go build -o %s/kubectl-plait ./cmd/plaitctl", dir)
	s.env = append(s.env, "PATH="+dir+":"+os.Getenv("PATH"))
	s.wait("No fault found on 3 nodes", "kubectl plait doctor")
	s.wait(s.nodes[2], "kubectl plait nodes")
	s.wait(s.nodes[1]+" is ready", "kubectl plait status --node %s", s.nodes[1])
	s.wait("pod default/db", "kubectl plait flows --pod db")
	s.wait("delivered to default/db on "+s.nodes[2]+", and the reply comes back", "kubectl plait trace web db --port 8080")
	s.wait("Service default/db can reach 1 of the 1",
		"kubectl plait trace web $(kubectl get service db -o jsonpath={.spec.clusterIP})")
	s.wait(s.nodes[1]+"/agent.log",
		"kubectl plait bundle %s/b.tgz; tar tf %[1]s/b.tgz; ! tar xOf %[1]s/b.tgz | grep -e 'PRIVATE KEY' -e eyJhbGci", dir)

	mend := s.cutTunnel(s.nodes[1], s.address(s.nodes[2]))
	report := s.run("! kubectl plait doctor")
	pair := s.nodes[1] + " > " + s.nodes[2]
	lab.Must(s.t, lab.Holds(report, "Pairs of nodes that fail", pair, "works, but the tunnel does not", "on 3 nodes: 2."))
	mend()
}

func (s *story) policy() {
	s.feed(`apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: db}
spec:
  podSelector: {matchLabels: {app: db}}
  ingress: [{from: [{podSelector: {matchLabels: {role: client}}}]}]
`, "kubectl apply -f -")
	s.wait("NetworkPolicy default/db isolates", "! kubectl plait trace web db --port 8080")
	s.wait("# node "+s.nodes[2], "kubectl plait flows --policy netpol/db")
	s.waitDropped("web", s.db+":8080", "db")
	s.run("kubectl label pod web role=client")
	s.fetch("web", s.db+":8080", "db")
	s.run("kubectl delete networkpolicy db")
}

func (s *story) admission() {
	own := s.nodes[1]
	asAgent := s.asAgent(own)
	patch := func(node, body string) string { return asAgent(node+"/status", body) }
	const ours = `{"metadata":{"annotations":{"plait-net.github.io/mtu":"1"}}}`
	lab.Must(s.t, lab.Holds(patch(own, ours), `"kind": "Node"`))
	lab.Must(s.t, lab.Holds(patch(s.nodes[2], ours), "only its own Node"))
	for body, want := range map[string]string{
		`{"metadata":{"annotations":{"other":"1"}}}`:                         "only Plait's annotations",
		`{"metadata":{"annotations":{"node.alpha.kubernetes.io/ttl":null}}}`: "only Plait's annotations",
		`{"metadata":{"labels":{"site":"edge"}}}`:                            "nothing but",
		`{"status":{"conditions":[{"type":"Ready","status":"False"}]}}`:      "only the NetworkUnavailable condition",
		`{"status":{"capacity":{"pods":"1"}}}`:                               "nothing but",
	} {
		lab.Must(s.t, lab.Holds(patch(own, body), want))
	}
}

func (s *story) flows() string {
	pod := s.on(s.nodes[1], "ovs")
	return s.run("kubectl -n kube-system exec %s -- ovs-ofctl -O OpenFlow13 --no-stats dump-flows plait0", pod)
}

// buildNext makes an image whose agent has its Route table at another number.
func (s *story) buildNext() {
	dir := s.t.TempDir()
	source, err := filepath.Abs("../../flows/layout.go")
	lab.Must(s.t, err)
	s.feed(fmt.Sprintf(`{"Replace": {%q: %q}}`, source, dir+"/layout.go"), `cat >%[1]s/overlay.json
		sed -E 's/(tableRoute +of.Table = )40/\145/' %[2]s >%[1]s/layout.go
		CGO_ENABLED=0 go build -ldflags '-s -w' -overlay %[1]s/overlay.json -o %[1]s/plaitd ./cmd/plaitd
		printf 'FROM plait:dev\nCOPY plaitd /usr/local/bin/\n' | docker build -q -t plait:next -f - %[1]s
		kind load docker-image --name %[3]s plait:next`, dir, source, s.name)
}

func (s *story) upgrade() {
	s.buildNext()
	stopPing := s.startPing("web", s.db)
	switchPod := s.on(s.nodes[1], "ovs")
	s.run("sed 's/plait:dev/plait:next/' deploy/plait.yaml | kubectl apply -l app.kubernetes.io/name=plait -f -")
	s.rollout()
	lab.Must(s.t, lab.Holds(s.flows(), "table=45"))
	s.run("kubectl -n kube-system rollout undo daemonset/plait")
	s.rollout()
	if flows := s.flows(); strings.Contains(flows, "table=45") || s.on(s.nodes[1], "ovs") != switchPod {
		s.t.Errorf("the switch's pod was replaced, or the rollback left:\n%s", flows)
	}
	stopPing()
}

func (s *story) restartOVS() {
	const bridge = "kubectl -n kube-system exec %s -- ovs-vsctl get bridge plait0 _uuid"
	old := s.on(s.nodes[1], "ovs")
	before := s.run(bridge, old)
	s.run("kubectl -n kube-system delete %s", old)
	s.fetch("web", s.db+":8080", "db")
	s.wait(before, bridge, s.on(s.nodes[1], "ovs"))
}

func (s *story) settings() {
	restarts := func() string {
		return s.run("kubectl -n kube-system get pods -l app.kubernetes.io/component=agent -o jsonpath={..containerID}")
	}
	before := restarts()
	s.configure("mtu: 1400")
	s.annotated("mtu", "1400")
	s.wait("default/web", "kubectl get events --field-selector reason=PodsOutdated")
	s.configure("mtu: 1300\nmasqerade: false")
	s.wait("3", `kubectl get events --field-selector reason=SettingsRefused | grep -c 'line 2: unknown key "masqerade"'`)
	s.pod("cache", s.nodes[0])
	lab.Must(s.t, lab.Holds(s.run("kubectl exec cache -- ip link show eth0"), "mtu 1400"))
	s.fetch("cache", s.web+":8080", "web")
	if restarts() != before {
		s.t.Error("an agent was restarted")
	}
}

func (s *story) switchToGRE() {
	s.configure("tunnel: gre\nconfirm: [tunnel=gre]")
	s.annotated("tunnel", "gre:0")
	const tunnels = "echo only $(kubectl -n kube-system exec %s -- ovs-vsctl --bare --columns type list interface | " +
		"grep -e vxlan -e gre) is open"
	for _, node := range s.nodes {
		s.wait("only gre is open", tunnels, s.on(node, "ovs"))
	}
	s.fetch("web", s.db+":8080", "db")
}

func (s *story) uninstall() {
	s.run("kubectl delete pods web db; kubectl apply -f deploy/uninstall.yaml")
	s.rollout()
	s.run("kubectl delete -f deploy/plait.yaml --cascade=foreground")
	s.annotated("tunnel", "")
	for _, node := range s.nodes {
		left := s.run(`docker exec %s sh -c 'ip -br link; ip route; nft list tables
			find /etc /opt/cni /var/lib/cni/networks /var/lib/plait /run/plait ! -type d' |
			grep -e plait -e ovs- | grep -v -e kubernetes/ || true`, node)
		if left != "" {
			s.t.Errorf("%s still has:\n%s", node, left)
		}
	}
}
