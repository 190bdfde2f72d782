package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// workstation is a cluster that plaitctl looks at from a machine that is no node.
//
//	east: shop/web-1 (not ready)      west: shop/web-2, shop/db      north: deploy/api
//
// The lab has no controllers, so the test makes both a workload and its pods.
type workstation struct {
	*lab.Lab
	east, west, north *lab.Node
	// kubeconfig and via are flags.
	kubeconfig, via string
}

func startWorkstation(t *testing.T) *workstation {
	t.Helper()
	l := lab.Start(t, lab.Spec{Kubernetes: true}, "east", "west", "north")
	w := &workstation{Lab: l, east: l.Nodes[0], west: l.Nodes[1], north: l.Nodes[2]}
	w.kubeconfig = " --kubeconfig " + l.API.Kubeconfig
	w.via = " --via " + l.Via()
	l.API.Create("/api/v1/nodes", `{metadata: {name: win, labels: {kubernetes.io/os: windows}}}`)

	l.API.Namespace("shop", nil)
	l.API.Namespace("deploy", nil)
	w.east.Schedule("shop/web-1", app("web"))
	w.west.Schedule("shop/web-2", app("web"))
	db := w.west.Schedule("shop/db", app("db"))
	w.north.Schedule("deploy/api", nil)
	l.API.Patch(lab.PodPath("shop/web-2")+"/status", `{"status": {"conditions": [{"type": "Ready", "status": "True"}]}}`)
	// A pod that has ended keeps its address in its status, and one that is pending has none.
	lab.Must(t, l.API.PodObject("shop/web-0", "north", app("web")))
	l.API.Patch(lab.PodPath("shop/web-0")+"/status", `{"status": {"phase": "Failed", "podIPs": [{"ip": "10.244.3.99"}]}}`)
	lab.Must(t, l.API.PodObject("shop/slow-1", "north", app("slow")))

	for _, resource := range []string{"deployments", "statefulsets", "daemonsets", "replicasets"} {
		w.workload("apps", resource, "web", "web")
	}
	w.workload("batch", "jobs", "web", "web")
	w.workload("apps", "deployments", "api", "web")
	w.workload("apps", "deployments", "slow", "slow")
	w.workload("apps", "deployments", "idle", "idle")

	const services = "/api/v1/namespaces/shop/services"
	l.API.Create(services, `{metadata: {name: bare}, spec: {ports: [{port: 80}]}}`)
	l.API.Create(services, `{metadata: {name: db}, spec: {selector: {app: db}, ports: [{port: 5432}]}}`)
	l.API.Create("/apis/discovery.k8s.io/v1/namespaces/shop/endpointslices", `{addressType: IPv4, ports: [{name: "", port: 5432}],
		metadata: {name: db, labels: {kubernetes.io/service-name: db}}, endpoints: [{addresses: [%s]}]}`, db.Addresses[0])
	l.API.Policy("shop/web-in", `{podSelector: {matchLabels: {app: web}}, ingress: [{ports: [{port: 80}]}]}`)
	l.API.Policy("shop/unused", `{podSelector: {matchLabels: {app: none}}}`)

	for _, n := range l.Nodes {
		n.WaitPeers(2)
		waitForCtl(t, n.Host, "flows --service shop/db", db.Addresses[0].String())
	}
	waitForCtl(t, w.east.Host, "flows --policy shop/web-in", "policy shop/web-in")
	waitForCtl(t, w.west.Host, "flows --policy shop/web-in", "policy shop/web-in")
	return w
}

func waitForCtl(t *testing.T, h *lab.Host, args string, parts ...string) {
	t.Helper()
	lab.Eventually(t, "plaitctl "+args, func() error {
		out, _ := h.Plaitctl(strings.Fields(args)...)
		return lab.Holds(out, parts...)
	})
}

// workload makes a Deployment or the like in the namespace shop, which selects the pods of an app.
func (w *workstation) workload(group, resource, name, app string) {
	extra := ""
	restart := "Always"
	if resource == "jobs" {
		extra = "manualSelector: true"
		restart = "Never"
	}
	w.API.Create("/apis/"+group+"/v1/namespaces/shop/"+resource, `{metadata: {name: %s}, spec: {
		selector: {matchExpressions: [{key: app, operator: In, values: [%s]}]},
		template: {metadata: {labels: {app: %[2]s}}, spec: {restartPolicy: %s, containers: [{name: main, image: none}]}}, %s}}`,
		name, app, restart, extra)
}

// ctl runs plaitctl off the nodes, with a kubeconfig and a way to the nodes.
func (w *workstation) ctl(t *testing.T, args string, status int, parts ...string) string {
	t.Helper()
	return ctl(t, w.Underlay, args+w.kubeconfig+w.via, status, parts...)
}

// mustList checks the values that some fields have in a JSON list. Each entry of want has them with spaces in between.
func mustList(t *testing.T, out, fields string, want ...string) {
	t.Helper()
	var objects []map[string]any
	// Errors come before the report.
	lab.Must(t, json.NewDecoder(strings.NewReader(out[max(strings.Index(out, "[\n"), 0):])).Decode(&objects))
	found := map[string]bool{}
	for _, object := range objects {
		var values []string
		for field := range strings.FieldsSeq(fields) {
			values = append(values, fmt.Sprint(object[field]))
		}
		found[strings.Join(values, " ")] = true
	}
	if got := slices.Sorted(maps.Keys(found)); !slices.Equal(got, want) {
		t.Errorf("the list has the %s %q, want %q", fields, got, want)
	}
}

// The parts share one cluster, and run in order.
func TestPlaitctlTakesKubectlsNamesAndAnswersForTheCluster(t *testing.T) {
	t.Parallel()
	w := startWorkstation(t)
	t.Run("names", w.names)
	t.Run("bad names", w.badNames)
	t.Run("trace", w.trace)
	t.Run("flows", w.flows)
	t.Run("lists", w.lists)
	t.Run("completion", w.completion)
	t.Run("a dead agent", w.deadAgent)
	t.Run("Plait's pods", w.plaitPods)
}

func (w *workstation) names(t *testing.T) {
	for _, name := range []string{
		"deploy/web -n shop", "shop/deployments.apps/web", "shop/sts/web", "shop/ds/web", "shop/rs/web", "shop/job/web",
	} {
		mustList(t, w.ctl(t, "pods -o json "+name, 0), "name node", "shop/web-1 east", "shop/web-2 west")
	}
	for _, name := range []string{"db -n shop", "shop/db", "po/db -n shop", "shop/pod/db", "svc/db -n shop", "shop/service/db"} {
		mustList(t, w.ctl(t, "pods -o json "+name, 0), "name node", "shop/db west")
	}
	mustList(t, w.ctl(t, "pods -o json node/west", 0), "name", "shop/db", "shop/web-2")
	mustList(t, w.ctl(t, "pods -o json shop/deploy/web --node node/east", 0), "name", "shop/web-1")

	// The pod in the namespace deploy goes before the Deployment of its name.
	mustList(t, w.ctl(t, "pods -o json deploy/api -n shop", 0), "name", "deploy/api")
	mustList(t, w.ctl(t, "pods -o json shop/deploy/api", 0), "name", "shop/web-1", "shop/web-2")
	ctl(t, w.north.Host, "flows --pod deploy/api", 0, "pod deploy/api")

	kubeconfig, err := os.ReadFile(w.API.Kubeconfig)
	lab.Must(t, err)
	inShop := filepath.Join(w.Dir(), "kubeconfig-shop")
	edited := strings.Replace(string(kubeconfig), "user: admin}", "user: admin, namespace: shop}", 1)
	lab.Must(t, os.WriteFile(inShop, []byte(edited), 0o600))
	ctl(t, w.Underlay, "pods deploy/web --kubeconfig "+inShop+w.via, 0, "shop/web-1", "shop/web-2")
}

func (w *workstation) badNames(t *testing.T) {
	for args, want := range map[string]string{
		"pods shop/deploy/wbe":           `no Deployment is named "shop/wbe"; the closest names are "shop/web"`,
		"pods deploy/web":                `no Deployment is named "default/web"; the closest names are "shop/web"`,
		"pods shop/deploy/idle":          "Deployment shop/idle selects no pod",
		"pods shop/deploy/slow":          "has no running pod: pod shop/slow-1 has no address yet",
		"pods shop/web-0":                "pod shop/web-0 has ended",
		"pods shop/svc/bare":             "Service shop/bare has no selector",
		"pods shop/netpol/web-in":        "names a NetworkPolicy, and a pod, a workload or a Service is needed",
		"pods shop/db --node east":       "no port on east belongs to shop/db",
		"pods deploy/web -A":             "leave out -A",
		"status --node deploy/web":       "--node: \"deploy/web\" names a Deployment",
		"services shop/deploy/web":       "names a Deployment, and a Service is needed",
		"trace node/wst shop/db":         `no node is named "wst"; the closest names are "west"`,
		"flows --policy shop/web-on":     `no NetworkPolicy is named "shop/web-on"; the closest names are "shop/web-in"`,
		"flows --policy shop/unused":     "NetworkPolicy shop/unused selects no pod",
		"flows --policy shop/web-in -w":  "--watch follows one switch, so say which node with --node, such as east, west",
		"flows":                          "say which node with --node",
		"doctor --peer shop/service/web": "--peer:",
	} {
		w.ctl(t, args, 2, want)
	}
	ctl(t, w.east.Host, "trace -n shop deploy/web db", 2, "the pods of Deployment shop/web needs a kubeconfig")
}

func (w *workstation) trace(t *testing.T) {
	// The ready pod stands in for its workload, unless --node has another.
	w.ctl(t, "trace -n shop deploy/web svc/db", 0, "Service shop/db can reach 1 of the 1", "Request on west",
		"deploy/web has 2 pods, and shop/web-2 was traced")
	w.ctl(t, "trace shop/deploy/web service/db --node east", 0, "Request on east", "delivered to shop/db on west")
	w.ctl(t, "trace -n shop deploy/web deploy/web", 0, "delivered to shop/web-1 on east")
	w.ctl(t, "trace -n shop svc/db sts/web --port 81", 1, "NetworkPolicy shop/web-in isolates", "Request on west")
	w.ctl(t, "trace node/east shop/po/db", 0, "delivered to shop/db on west")
}

func (w *workstation) flows(t *testing.T) {
	mustList(t, w.ctl(t, "flows -o json --policy netpol/web-in -n shop", 0), "node policies",
		"east [shop/web-in]", "west [shop/web-in]")
	w.ctl(t, "flows --policy shop/web-in", 0, "# node east\n", "# node west\n", "IngressPolicy\n")
	w.ctl(t, "flows --policy shop/web-in --diff", 0, "# node west\nThe switch holds what the agent wants")
	mustList(t, w.ctl(t, "flows -o json --pod shop/deploy/web", 0), "node owner", "east shop/web-1", "west shop/web-2")
	mustList(t, w.ctl(t, "flows -o json --pod shop/deploy/web --node west", 0), "owner", "shop/web-2")
	w.ctl(t, "flows --service svc/db -n shop", 0, "# node east\n", "service shop/db")
	mustList(t, w.ctl(t, "flows -o json --node node/east --peer node/west", 0), "owner", "west")
	w.ctl(t, "doctor --node node/east --peer node/west", 0, "1 of 2 peers")
}

func (w *workstation) lists(t *testing.T) {
	w.ctl(t, "status", 0, "3 of 3 agents are ready", "\nnorth ")
	mustList(t, w.ctl(t, "status -o json", 0), "node agent", "east ready", "north ready", "west ready")
	mustList(t, w.ctl(t, "nodes -o json", 0), "name agent", "east ready", "north ready", "west ready")

	configure(w.west, "auditNamespaces: [deploy]")
	w.west.RestartAgent(syscall.SIGTERM, "--config", settingsFile)
	waitForCtl(t, w.west.Host, "flows --policy shop/web-in", "policy shop/web-in")
	waitForCtl(t, w.Underlay, "status"+w.kubeconfig+w.via, "audit mode", "only count, in deploy\neast ")

	w.ctl(t, "pods", 0, "NODE", "deploy/api  north")
	mustList(t, w.ctl(t, "pods -o json -n shop", 0), "name node", "shop/db west", "shop/web-1 east", "shop/web-2 west")
	mustList(t, w.ctl(t, "pods -o json -n shop -A", 0), "name", "deploy/api", "shop/db", "shop/web-1", "shop/web-2")
	mustLack(t, ctl(t, w.west.Host, "pods", 0, "shop/db"), "NODE", "shop/web-1")

	mustLack(t, w.ctl(t, "services -n shop", 0, "shop/db", "the view from east"), "default/kubernetes")
	w.ctl(t, "services -n shop --all-namespaces", 0, "shop/db", "default/kubernetes")
	mustList(t, w.ctl(t, "services svc/db -n shop -o json", 0), "name", "shop/db")
}

func (w *workstation) completion(t *testing.T) {
	for args, want := range map[string]string{
		"pods -n shop deploy/w":        "deploy/web",
		"pods shop/sts/":               "shop/sts/web",
		"pods -n shop web-2":           "web-2",
		"flows --policy shop/netpol/w": "shop/netpol/web-in",
		"trace -n shop db svc/d":       "svc/db",
		"trace shop/db shop/svc/d":     "shop/svc/db",
		"status --node node/w":         "node/west",
		"pods -n sh":                   "shop",
	} {
		out := ctl(t, w.Underlay, "__complete"+w.kubeconfig+w.via+" "+args, 0)
		if got, _, _ := strings.Cut(out, "\n:"); got != want {
			t.Errorf("%s is completed to %q, want %q", args, got, want)
		}
	}
}

// deadAgent kills the agent of the node that would be asked first, and adds a node that cannot be reached.
func (w *workstation) deadAgent(t *testing.T) {
	w.east.Agent.Stop(syscall.SIGKILL)
	w.Register(member("south", "192.0.2.20", "10.244.20.0/24"))
	w.north.WaitPeers(3)
	w.west.WaitPeers(3)

	states := []string{"east down", "north ready", "south unreachable", "west ready"}
	mustList(t, w.ctl(t, "status -o json", 1), "node agent", states...)
	mustList(t, w.ctl(t, "nodes -o json", 0), "name agent", states...)
	mustList(t, ctl(t, w.west.Host, "nodes -o json"+w.via, 0), "name agent", states...)
	w.ctl(t, "status", 1, "2 of 4 agents are ready", "the Plait agent does not answer", "no route to host")
	w.ctl(t, "nodes", 0, "the Plait agent does not answer")
	ctl(t, w.west.Host, "nodes", 0, "unknown", "Not all agents were checked: that needs a kubeconfig, or --via")

	w.ctl(t, "pods", 2, "shop/db", "shop/web-1", "the pods on east are unknown", "lacks 1 of 4 nodes", "ask node south")
	w.ctl(t, "flows --policy shop/web-in", 2, "# node west\n", "lacks 1 of 2 nodes", "east: cannot tell which flows")
	w.ctl(t, "services", 0, "shop/db", "the view from north")
}

// plaitPods gives the API server the agents' Pods, with the statuses that kubelets would report. south gets none.
func (w *workstation) plaitPods(t *testing.T) {
	agentPod := func(node, state string, containerReady bool, podReady string) {
		w.API.Create("/api/v1/namespaces/kube-system/pods", `{
			metadata: {name: plait-%s, labels: {app.kubernetes.io/name: plait, app.kubernetes.io/component: agent}},
			spec: {nodeName: %[1]s, hostNetwork: true, containers: [{name: agent, image: none}]}}`, node)
		w.API.Patch(lab.PodPath("kube-system/plait-"+node)+"/status", `{"status": {
			"containerStatuses": [{"name": "agent", "state": %s, "ready": %t}],
			"conditions": [{"type": "Ready", "status": %q}]}}`, state, containerReady, podReady)
	}
	agentPod("east", `{"waiting": {"reason": "CrashLoopBackOff"}}`, false, "False")
	agentPod("north", `{"running": {}}`, true, "False") // as after its node's death
	agentPod("west", `{"running": {}}`, true, "True")

	onWest := "nodes --node west" + w.kubeconfig
	mustList(t, ctl(t, w.west.Host, onWest+" -o json", 0), "name agent",
		"east down", "north unready", "south missing", "west ready")
	ctl(t, w.west.Host, onWest, 0, "plait-east is not running: CrashLoopBackOff", "its node may be down", "has no pod of Plait's")

	// The lab has no kubelet, so pods/exec fails for the agents that run.
	mustList(t, ctl(t, w.Underlay, "status -o json"+w.kubeconfig, 1), "node agent",
		"east down", "north unreachable", "south missing", "west unreachable")
	mustLack(t, ctl(t, w.Underlay, "doctor"+w.kubeconfig, 1, "FAIL  south: installed", "has no pod of Plait's"), "win:")
}

func TestAClusterOfOneNodeAnswersAsThatNode(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true})
	east.Schedule("default/web", nil)
	flags := " --kubeconfig " + l.API.Kubeconfig + " --via " + l.Via()

	ctl(t, l.Underlay, "status"+flags, 0, "east is ready")
	var status struct {
		Node  string
		Ready bool
	}
	lab.Must(t, json.Unmarshal([]byte(ctl(t, l.Underlay, "status -o json"+flags, 0)), &status))
	if status.Node != "east" || !status.Ready {
		t.Errorf("the status is %+v", status)
	}
	mustList(t, ctl(t, l.Underlay, "pods -o json"+flags, 0), "name mtu", fmt.Sprint("default/web ", east.Status().MTU))
	ctl(t, l.Underlay, "flows"+flags, 0, "pod default/web")
}
