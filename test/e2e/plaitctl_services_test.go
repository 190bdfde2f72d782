package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// The balancer's address of the Service fenced, and an address outside the cluster that it admits.
const (
	fencedAddress   = "203.0.113.80"
	admittedAddress = "198.51.100.1"
)

// inspected is a cluster with Services for plaitctl to look at.
//
//	east: web, cache        west: db
//
//	db      db                     both    cache and db
//	self    web                    sticky  cache and db, with session affinity
//	hosts   both nodes             local   db, with internalTrafficPolicy Local
//	empty   nothing                all     web, cache and db
//	fenced  db, as a LoadBalancer with source ranges and externalTrafficPolicy Local
type inspected struct {
	*lab.Lab
	east, west     *lab.Node
	web, cache, db *lab.Pod
	clusterIPs     map[string][]netip.AddrPort
	// nodePort is that of fenced, over TCP.
	nodePort uint16
	via      string
}

func startInspected(t *testing.T) *inspected {
	t.Helper()
	l := lab.Start(t, lab.Spec{Kubernetes: true, Families: lab.DualStack}, "east", "west")
	c := &inspected{Lab: l, east: l.Nodes[0], west: l.Nodes[1], via: " --via " + l.Via()}
	c.web = c.east.Schedule("default/web", app("web"))
	c.cache = c.east.Schedule("default/cache", app("cache"))
	c.db = c.west.Schedule("default/db", app("db"))
	c.web.MustReach(c.db.Addresses...)

	c.clusterIPs = map[string][]netip.AddrPort{}
	expose := func(name, spec string, endpoints ...lab.Endpoint) {
		c.clusterIPs[name] = l.API.Service(name, spec)
		l.API.Endpoints(name, endpoints...)
	}
	onHost := func(n *lab.Node) lab.Endpoint { return lab.Endpoint{Addresses: n.Addresses, Node: n.Name} }
	expose("db", "", c.db.Endpoint())
	expose("both", "", c.cache.Endpoint(), c.db.Endpoint())
	expose("all", "", c.web.Endpoint(), c.cache.Endpoint(), c.db.Endpoint())
	expose("self", "", c.web.Endpoint())
	expose("sticky", "sessionAffinity: ClientIP", c.cache.Endpoint(), c.db.Endpoint())
	expose("hosts", "", onHost(c.east), onHost(c.west))
	expose("local", "internalTrafficPolicy: Local", c.db.Endpoint())
	expose("empty", "")
	c.clusterIPs["fenced"] = l.API.Service("fenced", fmt.Sprintf("type: LoadBalancer, externalTrafficPolicy: Local, "+
		"loadBalancerSourceRanges: [%s/32, %s/32]", admittedAddress, c.cache.Addresses[0]))
	l.API.Patch(lab.ServicesPath+"/fenced/status", `{"status": {"loadBalancer": {"ingress": [{"ip": %q}]}}}`, fencedAddress)
	l.API.Endpoints("fenced", c.db.Endpoint())

	// Each of the two watches is in order, so the rest has arrived when the last changes have.
	for _, n := range l.Nodes {
		n.WaitEndpoints("fenced", c.db.Endpoint())
		n.WaitService("fenced", func(s api.Service) error {
			for _, frontend := range s.Frontends {
				if frontend.Kind == "NodePort" && frontend.Protocol == "TCP" {
					c.nodePort = frontend.Address.Port()
				}
			}
			return lab.Holds(fmt.Sprint(s), fencedAddress)
		})
	}
	return c
}

// trace runs a trace on east, which can reach west.
func (c *inspected) trace(t *testing.T, args string, status int, parts ...string) string {
	t.Helper()
	return ctl(t, c.east.Host, "trace "+args+c.via, status, parts...)
}

func mustLack(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if strings.Contains(text, part) {
			t.Errorf("%q should not be in:\n%s", part, text)
		}
	}
}

// The parts share one cluster, and run in order.
func TestPlaitctlExplainsServices(t *testing.T) {
	t.Parallel()
	c := startInspected(t)
	t.Run("list", c.list)
	t.Run("names", c.names)
	t.Run("choice", c.choice)
	t.Run("backends", c.backends)
	t.Run("host", c.throughHost)
	t.Run("affinity", c.affinity)
	t.Run("policy", c.policy)
	t.Run("doctor", c.doctor)
	t.Run("in place of kube-proxy", c.inPlaceOfKubeProxy)
	t.Run("no agent", c.withoutAgent)
}

func (c *inspected) list(t *testing.T) {
	east := c.east.Host
	ctl(t, east, "services -o wide", 0, "refused: no ready endpoint", "dropped: only other nodes", "affinity 10800s",
		"10.244.1.3:8080,10.244.2.2:8080", fencedAddress+":80/TCP", "only from 10.244.1.3/32,", "outside: dropped")
	ctl(t, east, "services fenced --node west"+c.via, 0, "NodePort 192.0.2.12:", "From outside  10.244.2.2:8080")
	ctl(t, east, "services stiky", 2, `closest names are "default/sticky"`)
	ctl(t, east, "status", 0, "Services     10, served to pods;")
}

func (c *inspected) names(t *testing.T) {
	c.API.Namespace("svc", nil)
	client := c.east.Schedule("svc/both", nil)
	c.trace(t, "web svc/both", 0, "delivered to svc/both on east")
	c.trace(t, "web default/svc/both", 0, "Service default/both")
	c.trace(t, "svc/both svc/db", 2, `is named "svc/db"; the closest names are "default/db"`)
	c.trace(t, "svc/both svc/db -n default", 0, "Service default/db")
	c.trace(t, "web svc/db --port udp", 0, "udp 10.244.1.2:40000 > "+c.clusterIPs["db"][0].String())
	c.trace(t, "web svc/db --port 81", 2, "has no such port; it has tcp 80/TCP, udp 80/UDP")
	c.trace(t, "web svc/kubernetes", 0, "> 10.96.0.1:443, translated to 192.0.2.1:6443")
	c.trace(t, "web 10.96.0.1", 0, "> 10.96.0.1:443, translated to 192.0.2.1:6443")
	c.trace(t, "web 10.96.0.1 --port 80", 1, "Service default/kubernetes has no tcp port 80")
	c.trace(t, "web db --port tcp", 2, "--port must be a number")
	lab.Must(t, client.Del())
}

// choice holds each backend of a trace against a real call from the same source port.
func (c *inspected) choice(t *testing.T) {
	for family, flags := range []string{"", " -6"} {
		var result struct {
			Service  string
			Backends []struct{ Source, Destination netip.AddrPort }
		}
		lab.Must(t, json.Unmarshal([]byte(c.trace(t, "web svc/all --port udp -o json"+flags, 0)), &result))
		if result.Service != "default/all" || len(result.Backends) != 3 {
			t.Fatalf("the trace gives %+v", result)
		}
		pods := map[netip.AddrPort]string{
			lab.Echo(c.web.Addresses[family]):   c.web.Name,
			lab.Echo(c.cache.Addresses[family]): c.cache.Name,
			lab.Echo(c.db.Addresses[family]):    c.db.Name,
		}
		for _, backend := range result.Backends {
			conn, err := c.web.Dial("udp", int(backend.Source.Port()), c.clusterIPs["all"][family])
			lab.Must(t, err)
			answer, err := lab.Exchange(conn, 1)
			lab.Must(t, errors.Join(err, conn.Close()))
			if answer.Server != pods[backend.Destination] {
				t.Errorf("from %s the trace leads to %s, but %s answers", backend.Source, backend.Destination, answer.Server)
			}
		}
	}
}

func (c *inspected) backends(t *testing.T) {
	out := c.trace(t, "web svc/db -o wide", 0,
		"the switch on east chooses the backend 10.244.2.2:8080: Service default/db can reach 1 of the 1",
		"Backend 10.244.2.2:8080: delivered to default/db on west, and the reply comes back", "service default/db")
	// Only the client's switch knows the connection as translated.
	onWest, onEast, _ := strings.Cut(out[strings.Index(out, "Reply on west"):], "Reply on east")
	mustLack(t, onWest, "ct_mark=0x3")
	lab.Must(t, lab.Holds(onEast, "ct_mark=0x3"))

	for _, flags := range []string{"", " -6"} {
		out = c.trace(t, "web svc/self -o wide"+flags, 0,
			"delivered to default/web on east, and the reply comes back", "its own backend")
		_, reply, _ := strings.Cut(out, "Reply on east")
		lab.Must(t, lab.Holds(reply, "ct_mark=0x4", "ct_mark=0x3", "IN_PORT"))
		c.trace(t, "web svc/empty"+flags, 1, "refused by the host east: Service default/empty has no ready backend")
	}
	c.trace(t, "web svc/hosts", 0, "Backend 192.0.2.11:8080: handed to the host east, and the reply comes back",
		"Backend 192.0.2.12:8080: handed to the host east")
	c.trace(t, "web svc/local", 1,
		"dropped on east in Endpoint: the Service's traffic policy is Local", "(Service default/local)")
	c.trace(t, "db svc/local", 0, "delivered to default/db on west")
	c.trace(t, "web "+fencedAddress, 1, "dropped on east in Endpoint: its source is not in")
	c.trace(t, "cache "+fencedAddress, 0, "delivered to default/db on west")
	c.trace(t, fmt.Sprint("web east --port ", c.nodePort), 0, "the switch on east chooses the backend 10.244.2.2:8080")
}

func (c *inspected) throughHost(t *testing.T) {
	c.trace(t, "east svc/both", 0, "host east, where kube-proxy takes over: Service default/both can reach 2 of the 2")
	c.trace(t, "east svc/empty", 1, "has no ready backend")
	c.trace(t, "--node west "+admittedAddress+" "+fencedAddress, 0, "tcp "+admittedAddress+":40000 > 10.244.2.2:8080")
	c.trace(t, "--node east "+admittedAddress+" "+fencedAddress, 1, "only other nodes have endpoints")
	c.trace(t, "--node west 198.51.100.2 "+fencedAddress, 1, "198.51.100.2 is not in its loadBalancerSourceRanges")
	c.trace(t, fmt.Sprint("web west --port ", c.nodePort), 0,
		"handed to the host west, where kube-proxy takes over", "Request on west: tcp 192.0.2.11:40000 > 10.244.2.2:8080")
}

func (c *inspected) affinity(t *testing.T) {
	east := c.east.Host
	watch := east.Start(lab.Program("plaitctl"), "flows", "--watch")
	defer watch.Stop(syscall.SIGKILL)
	lab.Eventually(t, "the watch has started", func() error { return lab.Holds(watch.Log(), "Output\n") })

	mustLack(t, c.trace(t, "web svc/sticky", 0, "can reach 2 of the 2", "resubmit(,Affinity)"), "session affinity")
	mustLack(t, ctl(t, east, "flows", 0, "service default/sticky"), "learned default")
	answer, err := c.web.Ask("tcp", c.clusterIPs["sticky"][0])
	lab.Must(t, err)
	backend := map[string]*lab.Pod{c.cache.Name: c.cache, c.db.Name: c.db}[answer.Server]
	c.trace(t, "web svc/sticky", 0, "learned default/sticky",
		fmt.Sprintf("chooses the backend %s, by session affinity", lab.Echo(backend.Addresses[0])))

	out := ctl(t, east, "flows --service sticky", 0, "Affinity\n", "learned default/sticky", "Endpoint\n", "  reg7 ")
	mustLack(t, out, "default/db", "Route\n", "unknown(")
	ctl(t, east, "flows --service stiky", 2, `closest names are "default/sticky"`)
	ctl(t, east, "flows --diff", 0)
	out = ctl(t, east, "flows --graph", 0, "─► back to Service", "─► Slot", "drop: source_range", "drop: no_local_endpoint")
	mustLack(t, out, "─► Affinity", "elsewhere")

	c.API.Service("later", "")
	lab.Eventually(t, "the watch shows a new Service", func() error { return lab.Holds(watch.Log(), "+ service default/later") })
	mustLack(t, watch.Log(), "+ learned", "foreign")
	c.API.Delete(lab.ServicesPath + "/later")
}

func (c *inspected) policy(t *testing.T) {
	c.API.Policy("default/out", `{podSelector: {matchLabels: {app: web}}, policyTypes: [Egress],
  egress: [{to: [{podSelector: {}}], ports: [{port: 8080}]}]}`)
	c.API.Policy("default/in", `{podSelector: {matchLabels: {app: db}}}`)
	lab.Eventually(t, "both policies are in force", func() error {
		out, _ := c.east.Plaitctl(strings.Fields("trace web svc/both" + c.via)...)
		return lab.Holds(out, "can reach 1 of the 2", "Backend 10.244.2.2:8080: dropped on west in IngressPolicy",
			"default/in isolates 10.244.2.2", "on east, allowed by egress rule 1 of NetworkPolicy default/out")
	})
	c.trace(t, "web svc/both", 1, "Backend 10.244.1.3:8080: delivered to default/cache")
	c.trace(t, "web svc/hosts", 1, "Backend 192.0.2.11:8080: dropped on east in EgressPolicy")
	c.trace(t, "web svc/empty", 1, "dropped on east in EgressPolicy", "besides, Service default/empty has no ready backend")
	c.trace(t, "web svc/self --port udp", 0, "delivered to default/web")
	// The switch alone judges what is for the host, so the agent's rules are not asked for.
	ctl(t, c.east.Host, "trace web "+admittedAddress+failing(t, c.east, "/v1/egress-rule"), 1, "in EgressPolicy")
	c.API.Policy("default/out", "")
	c.API.Policy("default/in", "")
}

func (c *inspected) doctor(t *testing.T) {
	diagnose(t, c.east, "", "")
	ctl(t, c.east.Host, "doctor --probes 0", 0, "refuse calls: default/empty\n", "drop calls: default/local\n",
		"note  proxy          neither kube-proxy nor Plait")
	if out := ctl(t, c.east.Host, "doctor -A --probes 0"+c.via, 0); strings.Count(out, "default/empty") != 1 {
		t.Errorf("the Service should be named once:\n%s", out)
	}
}

func (c *inspected) inPlaceOfKubeProxy(t *testing.T) {
	west := c.west
	finds := func(parts ...string) {
		t.Helper()
		lab.Eventually(t, "the doctor finds it", func() error {
			out, _ := west.Plaitctl("doctor", "--probes", "0")
			return lab.Holds(out, parts...)
		})
	}
	c.API.Expose("any", "Cluster", west, c.db.Addresses)
	stop := c.StartProxies("--proxy-mode=nftables")
	finds("ok    proxy          kube-proxy serves")
	west.RestartAgent(syscall.SIGTERM, "--replace-kube-proxy")
	finds("note  proxy", "kube-proxy still runs")
	ctl(t, west.Host, "trace west svc/db", 0, "where Plait's table plait-services takes over", "delivered to default/db")
	ctl(t, west.Host, "trace "+admittedAddress+" svc/db", 0, "tcp 10.244.2.1:40000 > 10.244.2.2:8080")

	stop()
	ctl(t, c.east.Host, "doctor --probes 0", 0, "note  proxy          kube-proxy does not answer")
	west.Run("iptables-nft -t mangle -N KUBE-PROXY-CANARY; iptables-legacy -t mangle -N KUBE-PROXY-CANARY")
	west.Run("ip link add kube-ipvs0 type bridge")
	finds("FAIL  proxy          kube-proxy has left rules", "table ip kube-proxy", "table ip6 kube-proxy",
		"iptables-nft", "iptables-legacy", "kube-ipvs0", "kube-proxy --cleanup")
	// The staged ones are removed by hand, since what the cleanup reaches depends on the machine's iptables and kernel.
	west.Run("ip link delete kube-ipvs0; iptables-legacy -t mangle -X KUBE-PROXY-CANARY")
	west.Run("iptables-nft -t mangle -X KUBE-PROXY-CANARY; kube-proxy --cleanup")
	finds("ok    proxy          Plait serves the host", "No fault found")

	ctl(t, west.Host, "bundle /run/b.tgz", 0)
	lab.Must(t, lab.Holds(west.Run("tar xOf /run/b.tgz plait-bundle/west/nftables-services.txt"), "chain prerouting"))
	ctl(t, west.Host, "pause 1h", 0)
	west.Run("nft delete table inet plait-services")
	finds("FAIL  proxy", "inet plait-services is missing")
}

func (c *inspected) withoutAgent(t *testing.T) {
	c.east.Agent.Stop(syscall.SIGKILL)
	ctl(t, c.east.Host, "trace web "+c.clusterIPs["self"][0].Addr().String(), 0,
		"chooses the backend 10.244.1.2:8080: Service at", "delivered to default/web")
	ctl(t, c.east.Host, "trace web svc/self --kubeconfig "+c.API.Kubeconfig, 0, "Service default/self can reach 1")
	ctl(t, c.east.Host, "trace web svc/self", 2, "the Plait agent does not answer")
	ctl(t, c.east.Host, "flows --service self", 2, "the Plait agent does not answer")
}
