package cli

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// injected is the message of every failure that the fake servers make up.
const injected = "injected failure"

// routes has the answer of a fake server for each path. Every other path is forbidden.
type routes map[string]any

func (r routes) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	answer, found := r[request.URL.Path]
	if !found {
		w.WriteHeader(http.StatusForbidden)
		// Both the agent's client and client-go read this as an error with the message.
		answer = map[string]string{"apiVersion": "v1", "kind": "Status", "status": "Failure", "message": injected}
	}
	_ = json.NewEncoder(w).Encode(answer)
}

// healthyAgent returns the routes of an agent on the node east, which has one pod.
func healthyAgent() routes {
	return routes{
		"/v1/status": api.Status{Node: "east"},
		"/v1/pause":  struct{}{},
		"/v1/nodes": []api.Node{{
			Name:    "east",
			Address: netip.MustParseAddr("192.0.2.11"),
			Subnets: []netip.Prefix{netip.MustParsePrefix("10.244.1.0/24")},
		}},
		"/v1/pods": []api.Pod{{Name: "default/web", Addresses: []netip.Addr{netip.MustParseAddr("10.244.1.2")}}},
	}
}

// fakeNode serves an agent's socket in a directory that has no switch, and returns the flags that lead there.
func fakeNode(t *testing.T, agent routes) string {
	t.Helper()
	// The name of t.TempDir could be too long for a socket.
	dir, err := os.MkdirTemp("", "plait")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	listener, err := net.Listen("unix", filepath.Join(dir, api.SocketName))
	if err != nil {
		t.Fatal(err)
	}
	server := &http.Server{Handler: agent}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return " --run-dir " + dir + " --ovs-run-dir " + dir
}

// fakeCluster serves an API server on the loopback address, and returns the flag that leads there.
func fakeCluster(t *testing.T, apiServer routes) string {
	t.Helper()
	server := httptest.NewServer(apiServer)
	t.Cleanup(server.Close)
	return kubeconfigFlag(t, fmt.Sprintf(`
clusters: [{name: fake, cluster: {server: %q}}]
contexts: [{name: fake, context: {cluster: fake}}]
current-context: fake
`, server.URL))
}

func kubeconfigFlag(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "kubeconfig")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return " --kubeconfig " + path
}

// plaitctl runs a command line without the user's kubeconfig, and returns its standard output.
func plaitctl(t *testing.T, args string) (string, error) {
	t.Helper()
	t.Setenv("KUBECONFIG", os.DevNull)
	var out strings.Builder
	o := &options{out: &printer{Writer: bufio.NewWriter(&out)}}
	o.cluster = sync.OnceValues(o.connect)
	root := o.rootCommand()
	root.SetArgs(strings.Fields(args))
	err := root.ExecuteContext(t.Context())
	_ = o.out.Flush()
	return out.String(), err
}

// mustRefuse checks in a subtest that a command prints no verdict, and fails with an error that holds want.
func mustRefuse(t *testing.T, name, args, want string) {
	t.Helper()
	t.Run(name, func(t *testing.T) {
		out, err := plaitctl(t, args)
		if out != "" || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got the output %q and the error %v, want only an error with %q", out, err, want)
		}
	})
}

// oneService returns an API server that has a Service with a cluster IP and a node port, and forbids its backends.
func oneService() routes {
	web := corev1.Service{
		ObjectMeta: metav1.ObjectMeta{Namespace: "default", Name: "web"},
		Spec: corev1.ServiceSpec{
			ClusterIPs: []string{"10.96.0.10"},
			Ports:      []corev1.ServicePort{{Protocol: corev1.ProtocolTCP, Port: 80, NodePort: 30080}},
		},
	}
	return routes{"/api/v1/services": corev1.ServiceList{Items: []corev1.Service{web}}}
}

func TestTraceShowsWhyItCannotReadServices(t *testing.T) {
	trace := "trace east 10.96.0.10" + fakeNode(t, healthyAgent())
	mustRefuse(t, "Services", trace+fakeCluster(t, routes{}), injected)
	mustRefuse(t, "EndpointSlices", trace+fakeCluster(t, oneService()), injected)
	mustRefuse(t, "kubeconfig", trace+kubeconfigFlag(t, "{"), "read the kubeconfig")
}

// nodeWithout is fakeNode for an agent on which one route fails.
func nodeWithout(t *testing.T, route string) string {
	t.Helper()
	agent := healthyAgent()
	delete(agent, route)
	return fakeNode(t, agent)
}

func TestTraceShowsWhyItCannotPlaceAnEndpoint(t *testing.T) {
	noNodes := nodeWithout(t, "/v1/nodes")
	mustRefuse(t, "source", "trace 192.0.2.11 10.244.2.2"+noNodes, injected)
	mustRefuse(t, "node's name", "trace web east"+noNodes, injected)

	apiServer := oneService()
	apiServer["/apis/discovery.k8s.io/v1/namespaces/default/endpointslices"] = struct{}{}
	mustRefuse(t, "node port", "trace web 192.0.2.11 --port 30080"+noNodes+fakeCluster(t, apiServer), injected)

	mustRefuse(t, "own name", "trace 198.51.100.1 web"+nodeWithout(t, "/v1/status"), injected)
}

func TestPodIsNotCalledMissingIfANodeCouldNotBeAsked(t *testing.T) {
	agent := healthyAgent()
	agent["/v1/nodes"] = []api.Node{{Name: "east"}, {Name: "west"}}
	mustRefuse(t, "node", "trace web default/db --via false"+fakeNode(t, agent), "ask node west")
	mustRefuse(t, "list of nodes", "flows --pod default/db --via false"+nodeWithout(t, "/v1/nodes"), injected)
}

func TestBrokenKubeconfigIsNotTakenForNone(t *testing.T) {
	const want = "read the kubeconfig"
	flags := fakeNode(t, healthyAgent()) + kubeconfigFlag(t, "{")
	mustRefuse(t, "namespace", "flows --pod web"+flags, want)
	mustRefuse(t, "pod", "flows --pod shop/db"+flags, want)
	mustRefuse(t, "node", "flows --node west"+flags, want)

	o := &options{cluster: func() (*cluster, error) { return nil, errors.New(want) }}
	checks := o.checkRuntimes(t.Context(), []inspect.Check{{Node: "east"}})
	if len(checks) != 1 || checks[0].Result != inspect.Unknown || checks[0].Detail != want {
		t.Errorf("the check of the runtime gives %+v, want it unknown with the error", checks)
	}
}

func TestPauseShowsWhyItCannotReadTheStatus(t *testing.T) {
	mustRefuse(t, "status", "pause 10m"+nodeWithout(t, "/v1/status"), injected)
}

func TestBundleSaysWhyALogIsMissing(t *testing.T) {
	agent := corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: "kube-system",
			Name:      "plait",
			Labels:    map[string]string{componentLabel: componentAgent},
		},
		Spec: corev1.PodSpec{NodeName: "east", HostNetwork: true},
	}
	for file, apiServer := range map[string]routes{
		"logs.txt":  {},
		"agent.log": {"/api/v1/namespaces/kube-system/pods": corev1.PodList{Items: []corev1.Pod{agent}}},
	} {
		o := &options{kubeconfig: strings.TrimPrefix(fakeCluster(t, apiServer), " --kubeconfig ")}
		o.cluster = o.connect
		if logs := o.podLogs(t.Context(), "east"); !strings.Contains(logs[file], injected) {
			t.Errorf("got %q, want the error in %s", logs, file)
		}
	}
}
