package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// injected is the message of every failure that agentProxy makes up.
const injected = "injected failure"

// agentProxy serves a copy of a node's agent socket, on which a route fails once it has
// been answered the given number of times. It returns the flag that leads plaitctl there.
func agentProxy(t *testing.T, n *lab.Node, route string, goodAnswers int32) string {
	t.Helper()
	dir, err := os.MkdirTemp(n.Outside("/run"), "proxy")
	lab.Must(t, err)
	listener, err := net.Listen("unix", filepath.Join(dir, api.SocketName))
	lab.Must(t, err)

	agent := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: "plaitd"})
	// The connections are kept alive, since the agent may close any other before a request's unread body is written.
	transport := &http.Transport{
		DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, "unix", n.Outside(api.DefaultSocket))
		},
	}
	t.Cleanup(transport.CloseIdleConnections)
	agent.Transport = transport

	var requests atomic.Int32
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != route || requests.Add(1) <= goodAnswers {
			agent.ServeHTTP(w, r)
			return
		}
		w.WriteHeader(http.StatusInternalServerError)
		_ = json.NewEncoder(w).Encode(api.Error{Code: api.CodeInternal, Message: injected})
	})}
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { _ = server.Close() })
	return " --run-dir /run/" + filepath.Base(dir)
}

// failing returns the flag under which plaitctl gets an error for every request to a route of a node's agent.
func failing(t *testing.T, n *lab.Node, route string) string {
	t.Helper()
	return agentProxy(t, n, route, 0)
}

// ctlCase is ctl in a subtest, so that the cases of one lab fail independently.
func ctlCase(t *testing.T, name string, n *lab.Node, args string, status int, parts ...string) {
	t.Helper()
	t.Run(name, func(t *testing.T) { ctl(t, n.Host, args, status, parts...) })
}

func TestDoctorShowsWhyItsSecondLookFailed(t *testing.T) {
	_, east := single(t, lab.Spec{})
	ctl(t, east.Host, "pause 1h", 0)
	east.Ofctl("add-flow", "table=3,actions=drop")
	ctl(t, east.Host, "doctor"+agentProxy(t, east, "/v1/flows", 1), 1, "FAIL  flows", injected)
}

func TestDoctorShowsWhatItCouldNotRead(t *testing.T) {
	_, east := single(t, lab.Spec{})
	ctlCase(t, "nodes", east, "doctor"+failing(t, east, "/v1/nodes"), 1,
		"FAIL  node           cannot list the nodes: "+injected, "?     subnets", "?     peer-settings")

	east.Agent.Stop(syscall.SIGKILL)
	east.Run("cd %s; rm plait-cni; ln -s plait-cni plait-cni", lab.BinDir)
	ctlCase(t, "plugin", east, "doctor", 1, "too many levels of symbolic links")

	// The mount is the node's own, and only hides the file.
	east.Run("mount -t tmpfs none /proc/sys/net/ipv4")
	ctlCase(t, "sysctl", east, "doctor", 1, "not checked: cannot read net.ipv4.ip_forward")
	east.Run("umount /proc/sys/net/ipv4")

	east.Run("rm /run/openvswitch/plait0.mgmt")
	ctlCase(t, "flows", east, "doctor", 1, "FAIL  flows          bridge plait0 does not answer")

	east.Database.Stop(syscall.SIGKILL)
	ctlCase(t, "subnets", east, "doctor", 1, "?     firewall       not checked: the node's subnets are unknown")
}

func TestDoctorDoesNotPassRoutesThatItCouldNotLookUp(t *testing.T) {
	_, east := single(t, lab.Spec{})
	east.Database.Stop(syscall.SIGKILL)
	ctl(t, east.Host, "doctor", 1, "?     forwarding     not checked: the route to the pods: ovsdb-server does not answer")
}

func TestTraceShowsWhyARuleLookupFailed(t *testing.T) {
	l, east := single(t, lab.Spec{Kubernetes: true, ServicesForbidden: true})
	l.API.Namespace("shop", nil)
	east.Schedule("shop/web", app("web"))
	east.Schedule("shop/db", app("db"))
	l.API.Policy("shop/out", `{podSelector: {matchLabels: {app: web}}, policyTypes: [Egress], egress: [{ports: [{port: 443}]}]}`)
	const permitted = "trace shop/web 198.51.100.1 --port 443"
	const forbidden = "trace shop/web 198.51.100.1 --port 80"
	lab.Eventually(t, "the policy is in force", func() error {
		out, _ := east.Plaitctl("trace", "shop/web", "shop/db")
		table, _ := east.Try("nft", "list", "table", "inet", "plait-policy")
		return lab.Holds(out+table, "dropped on east in EgressPolicy", "shop/out isolates", "10.244.1.2 : ")
	})
	ctl(t, east.Host, permitted, 0, "allowed by egress rule 1")
	ctl(t, east.Host, forbidden, 1, "plait-policy")

	// Services are then read from the API server, and the host judges a call by its backend.
	const toService = "trace shop/web default/svc/kubernetes"
	kubeconfig := " --kubeconfig " + l.API.Kubeconfig
	ctl(t, east.Host, toService+kubeconfig, 1,
		"kube-proxy takes over: Service default/kubernetes can reach 0", "192.0.2.1:6443: dropped on east in the host's table")
	ctl(t, east.Host, toService, 2, "the agent knows no Services, and there is no kubeconfig")
	ctl(t, east.Host, "services", 2, "may not read Services")
	ctl(t, east.Host, "status", 0, "Services     left to kube-proxy")

	noPolicies := failing(t, east, "/v1/policies")
	ctlCase(t, "rule", east, permitted+failing(t, east, "/v1/egress-rule"), 2, injected)
	ctlCase(t, "policies", east, forbidden+noPolicies, 2, injected)
	ctlCase(t, "audit setting", east, forbidden+failing(t, east, "/v1/status"), 2, injected)

	// The switch alone decides these two, so the verdict stands, and the error is a note.
	ctlCase(t, "dropped in the switch", east, "trace shop/web shop/db"+noPolicies, 1, "in EgressPolicy", injected)
	ctlCase(t, "not isolated", east, "trace shop/db 198.51.100.1"+noPolicies, 0, "handed to the host east", injected)

	east.Agent.Stop(syscall.SIGKILL)
	ctlCase(t, "no agent", east, forbidden, 2, "the Plait agent does not answer")
}

// viaWithoutTunnelLegs returns a flag that leads plaitctl to the lab's nodes, and fails for a packet that leaves a tunnel.
func viaWithoutTunnelLegs(t *testing.T, l *lab.Lab) string {
	t.Helper()
	script := fmt.Sprintf(`#!/bin/sh
request=$(cat)
case $request in *'"side":"tunnel"'*) echo %s >&2; exit 1;; esac
echo "$request" | %s "$@"
`, injected, l.Via())
	path := filepath.Join(l.Dir(), "refusing-via")
	// Another process writes it, since a child that ours forks meanwhile would keep the file busy.
	_, err := l.Underlay.Feed(script, "sh", "-c", `cat >"$0"; chmod +x "$0"`, path)
	lab.Must(t, err)
	return " --via " + path
}

func TestTraceDoesNotCountWhatItCouldNotFollowAsArrived(t *testing.T) {
	l, _, db := pair(t, lab.Spec{Kubernetes: true})
	east := l.Nodes[0]
	service := l.API.Expose("db", "Cluster", l.Nodes[1], db.Addresses)

	for _, n := range l.Nodes {
		n.WaitService("db", func(s api.Service) error {
			return lab.Expect(len(s.Frontends) > 0 && len(s.Frontends[0].Backends.Endpoints) > 0, "it has no endpoint")
		})
	}

	noTunnel := viaWithoutTunnelLegs(t, l)
	flags := noTunnel + " --kubeconfig " + l.API.Kubeconfig
	ctlCase(t, "backend", east, "trace web "+service.ClusterIPs[0].Addr().String()+flags, 0,
		"can reach 0 of the 1 backends traced, and 1 cannot be followed", injected)
	ctlCase(t, "node port", east, fmt.Sprint("trace web 10.244.2.1 --port ", service.NodePort, flags), 0,
		"tunnelled to west (192.0.2.12), where it cannot be followed", injected)
	// The request leaves the tunnel on east, which is not asked through --via. Its reply leaves it on west.
	ctlCase(t, "reply", east, "trace db web"+noTunnel, 0,
		"delivered to default/web on east, but the reply is tunnelled to west", injected)
}

func TestFlowsShowsWhyItCannotNameAnOwner(t *testing.T) {
	l, east := single(t, lab.Spec{})
	l.Register(member("west", "192.0.2.12", "10.244.2.0/24"))
	east.WaitPeers(1)
	noPolicies := failing(t, east, "/v1/policies")
	noNodes := failing(t, east, "/v1/nodes")
	ctlCase(t, "policy", east, "flows --policy shop/out"+noPolicies, 2, injected)
	ctlCase(t, "diff", east, "flows --diff --policy shop/out"+noPolicies, 2, injected)
	ctlCase(t, "peer", east, "flows --peer west"+noNodes, 2, injected)
	// The switch has a peer's address, so that needs no list of nodes.
	ctl(t, east.Host, "flows --peer 192.0.2.12"+noNodes, 0, "peer 192.0.2.12")
}

func TestWatchShowsErrorsBesideStructuredOutput(t *testing.T) {
	_, east := single(t, lab.Spec{})
	watch := east.Start(lab.Program("plaitctl"), "flows", "--watch", "-o", "json")
	lab.Eventually(t, "the watch has started", func() error { return lab.Holds(watch.Log(), "Classify") })
	east.Vswitchd.Stop(syscall.SIGKILL)
	lab.Eventually(t, "the watch shows the error", func() error { return lab.Holds(watch.Log(), "does not answer") })
}

func TestPodsAreNotCalledOKWithoutTheAgentsList(t *testing.T) {
	_, east := single(t, lab.Spec{})
	east.Pod("web")
	ctl(t, east.Host, "pods"+failing(t, east, "/v1/pods"), 0, "default/web", "  unknown\n", injected)
}
