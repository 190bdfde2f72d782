package e2e

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

const (
	hostTable      = "plait-services"
	nodeHealthPort = 10256
)

// replaced is a cluster whose agents follow a settings file. The underlay is the outside client,
// and routes the addresses of load balancers and external IPs to east:
//
//	outside ── east ══ tunnel ══ west
//	           └ near            └ far
type replaced struct {
	*lab.Lab
	t          *testing.T
	east, west *lab.Node
	near, far  *lab.Pod
	outside    *lab.Host
	// outsideAddresses are those that the outside calls the nodes from.
	outsideAddresses []netip.Addr
}

func startReplaced(t *testing.T, families lab.Families, settings string) *replaced {
	t.Helper()
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true, Families: families, Flags: []string{"--config", settingsFile}})
	r := &replaced{Lab: l, t: t, east: l.AddNode("east"), west: l.AddNode("west"), outside: l.Underlay}
	r.outsideAddresses = []netip.Addr{lab.Router, netip.MustParseAddr("2001:db8::1")}
	for _, n := range l.Nodes {
		l.Register(n.Member)
		// Node ports are served on the addresses that the Node lists.
		l.API.Patch("/api/v1/nodes/"+n.Name+"/status",
			`{"status": {"addresses": [{"type": "InternalIP", "address": "%s"}, {"type": "InternalIP", "address": "%s"}]}}`,
			n.Addresses[0], n.Addresses[1])
		configure(n, settings)
		n.StartAgent()
		n.Serve()
	}
	for _, n := range l.Nodes {
		n.WaitReady()
	}
	r.outside.Run("ip route add 203.0.113.0/24 via %s; ip route add 2001:db8:1::/64 via %s",
		r.east.Addresses[0], r.east.Addresses[1])
	r.near, r.far = r.east.Pod("near"), r.west.Pod("far")
	r.near.MustReach(r.far.Addresses...)
	return r
}

// exposed has the frontends of a Service of type LoadBalancer, in one family.
type exposed struct {
	clusterIP, nodePort, externalIP, balancerIP netip.AddrPort
}

func (e exposed) all() []netip.AddrPort {
	return []netip.AddrPort{e.clusterIP, e.nodePort, e.externalIP, e.balancerIP}
}

// expose makes a Service of type LoadBalancer with further fields of its spec, and waits until both nodes
// have it. Its number sets its addresses apart. The node port that it returns for each family is east's.
func (r *replaced) expose(name string, number int, spec string, endpoints ...lab.Endpoint) []exposed {
	r.t.Helper()
	externalIPs := []string{fmt.Sprint("203.0.113.", number), fmt.Sprint("2001:db8:1::", number)}
	balancerIPs := []string{fmt.Sprint("203.0.113.", 100+number), fmt.Sprint("2001:db8:1::", 100+number)}
	r.API.Endpoints(name, endpoints...)
	spec = fmt.Sprintf("type: LoadBalancer, externalIPs: [%q, %q], %s", externalIPs[0], externalIPs[1], spec)
	clusterIPs := r.API.Service(name, spec)
	path := lab.ServicesPath + "/" + name
	nodePort := uint16(30000 + number)
	r.API.Patch(path, `{"spec": {"ports": [{"name": "tcp", "port": %d, "nodePort": %d},
		{"name": "udp", "protocol": "UDP", "port": %[1]d, "nodePort": %[2]d},
		{"name": "sctp", "protocol": "SCTP", "port": %[1]d, "nodePort": %[2]d}]}}`, lab.ServicePort, nodePort)
	r.API.Patch(path+"/status", `{"status": {"loadBalancer": {"ingress": [{"ip": %q}, {"ip": %q}]}}}`,
		balancerIPs[0], balancerIPs[1])

	var families []exposed
	for i, clusterIP := range clusterIPs {
		families = append(families, exposed{
			clusterIP:  clusterIP,
			nodePort:   netip.AddrPortFrom(r.east.Addresses[i], nodePort),
			externalIP: netip.AddrPortFrom(netip.MustParseAddr(externalIPs[i]), lab.ServicePort),
			balancerIP: netip.AddrPortFrom(netip.MustParseAddr(balancerIPs[i]), lab.ServicePort),
		})
	}
	for _, n := range r.Nodes {
		n.WaitService(name, func(service api.Service) error {
			return lab.Holds(fmt.Sprint(service.Frontends), families[0].balancerIP.String())
		})
	}
	return families
}

// waitInTable waits until east's table has a Service's last change, which is its load balancer's address.
func (r *replaced) waitInTable(service exposed) {
	r.t.Helper()
	lab.Eventually(r.t, "east's table has the Service", func() error {
		_, err := r.east.Try("nft", "get", "element", "inet", hostTable, "all-frontends-ip", element(service.balancerIP))
		return err
	})
}

// element returns a TCP frontend as nft names it.
func element(frontend netip.AddrPort) string {
	return fmt.Sprintf("{ %s . tcp . %d }", frontend.Addr(), frontend.Port())
}

func (r *replaced) waitTable(n *lab.Node, want bool) {
	r.t.Helper()
	lab.Eventually(r.t, fmt.Sprintf("it is %t that %s has the table", want, n.Name), func() error {
		tables := n.Run("nft list tables")
		return lab.Expect(strings.Contains(tables, hostTable) == want, "it has:\n%s", tables)
	})
}

func (r *replaced) mustAnswer(from *lab.Host, to netip.AddrPort, server string, client netip.Addr) {
	r.t.Helper()
	if got, want := from.Call(to), (lab.Answer{Server: server, Client: client}); got != want {
		r.t.Errorf("%s calls %s, and gets %+v in place of %+v", from.Name, to, got, want)
	}
}

// waitHealth waits until the answer that a load balancer gets from a node holds all of parts.
func (r *replaced) waitHealth(n *lab.Node, port uint16, parts ...string) {
	r.t.Helper()
	lab.Eventually(r.t, fmt.Sprintf("port %d of %s answers with %q", port, n.Name, parts), func() error {
		return lab.Holds(askHealth(r.outside, netip.AddrPortFrom(n.Addresses[0], port)), parts...)
	})
}

// askHealth returns the whole answer of a health port, or the text of the error.
func askHealth(from *lab.Host, port netip.AddrPort) string {
	conn, err := from.Dial("tcp", 0, port)
	if err != nil {
		return err.Error()
	}
	defer conn.Close()
	deadlineErr := conn.SetDeadline(time.Now().Add(lab.Patience()))
	_, writeErr := io.WriteString(conn, "GET /healthz HTTP/1.0\r\n\r\n")
	answer, readErr := io.ReadAll(conn)
	if err := errors.Join(deadlineErr, writeErr, readErr); err != nil {
		return err.Error()
	}
	return string(answer)
}

func hostEndpoint(n *lab.Node) lab.Endpoint {
	return lab.Endpoint{Addresses: n.Addresses, Node: n.Name}
}

func TestTrafficFromTheHostAndOutsideReachesServicesWithoutKubeProxy(t *testing.T) {
	r := startReplaced(t, lab.DualStack, "replaceKubeProxy: true")
	r.checkPolicyCluster()
	r.checkHostNetworkEndpoints()
	r.checkPolicyLocal()
	r.checkSourceRangesAndRefusal()
	r.checkAffinity()
	r.checkUDPSocketsFollowTheirService()
}

func (r *replaced) checkPolicyCluster() {
	toFar := r.expose("far", 1, "", r.far.Endpoint())
	toNear := r.expose("near", 2, "", r.near.Endpoint())
	for i, gateway := range r.east.Gateways() {
		for _, frontend := range toFar[i].all() {
			r.mustAnswer(r.east.Host, frontend, "far", gateway)
			if frontend != toFar[i].clusterIP {
				r.mustAnswer(r.outside, frontend, "far", gateway)
			}
		}
		r.mustAnswer(r.east.Host, toNear[i].clusterIP, "near", gateway)
		r.mustAnswer(r.outside, toNear[i].nodePort, "near", gateway)
		// For a pod, another node's node port is an address outside.
		r.mustAnswer(r.far.Host, toNear[i].nodePort, "near", gateway)
	}

	server, client := openSCTP(r.t, r.far), openSCTP(r.t, &lab.Pod{Host: r.outside})
	const tag = 1
	lab.Eventually(r.t, "SCTP reaches the pod through a node port", func() error {
		lab.Must(r.t, client.sendInit(5000, toFar[0].nodePort, tag))
		return lab.Expect(server.hasHeard(tag), "not yet")
	})
}

func (r *replaced) checkHostNetworkEndpoints() {
	toEast := r.expose("east", 3, "", hostEndpoint(r.east))
	toWest := r.expose("west", 4, "", hostEndpoint(r.west))
	for i, address := range r.east.Addresses {
		r.mustAnswer(r.east.Host, toEast[i].clusterIP, "east", address)
		r.mustAnswer(r.outside, toEast[i].nodePort, "east", r.outsideAddresses[i])
		r.mustAnswer(r.east.Host, toWest[i].clusterIP, "west", address)
		r.mustAnswer(r.outside, toWest[i].nodePort, "west", address)
	}
}

// mustBeDropped makes all calls at once, since each takes its time.
func (r *replaced) mustBeDropped(from *lab.Host, frontends ...netip.AddrPort) {
	var calls sync.WaitGroup
	for _, frontend := range frontends {
		calls.Go(func() {
			if err := from.Unanswered("tcp", frontend); err != nil {
				r.t.Error(err)
			}
		})
	}
	calls.Wait()
}

func (r *replaced) checkPolicyLocal() {
	const healthPort = 30080 // the API server allocates the lowest node ports last
	spec := fmt.Sprint("externalTrafficPolicy: Local, internalTrafficPolicy: Local, healthCheckNodePort: ", healthPort)
	local := r.expose("local", 5, spec, r.near.Endpoint())
	for i, client := range r.outsideAddresses {
		r.mustAnswer(r.outside, local[i].nodePort, "near", client)
		r.mustAnswer(r.outside, local[i].balancerIP, "near", client)
		r.mustAnswer(r.west.Host, local[i].balancerIP, "near", r.west.Gateways()[i])
	}
	r.waitHealth(r.east, nodeHealthPort, "200 OK")
	r.waitHealth(r.east, healthPort, "200 OK", `"localEndpoints":1`)
	r.waitHealth(r.west, healthPort, "503 Service", `"localEndpoints":0`)

	r.API.Endpoints("local", r.far.Endpoint())
	r.waitHealth(r.east, healthPort, "503 Service")
	r.waitHealth(r.west, healthPort, "200 OK")
	r.mustBeDropped(r.outside, local[0].nodePort, local[1].balancerIP)
	r.mustBeDropped(r.east.Host, local[0].clusterIP)
	awaitEvent(r.t, r.east, api.VerdictDropped, "no_local_endpoint", r.outsideAddresses[0], local[0].nodePort)

	r.API.Delete(lab.ServicesPath + "/local")
	r.waitHealth(r.east, healthPort, "connection refused")
}

func (r *replaced) checkSourceRangesAndRefusal() {
	fenced := r.expose("fenced", 6, `loadBalancerSourceRanges: [192.0.2.1/32, "2001:db8::11/128"]`, r.near.Endpoint())
	gateways := r.east.Gateways()
	r.mustAnswer(r.outside, fenced[0].balancerIP, "near", gateways[0])
	r.mustAnswer(r.east.Host, fenced[1].balancerIP, "near", gateways[1])
	r.mustAnswer(r.outside, fenced[1].nodePort, "near", gateways[1])
	r.mustBeDropped(r.outside, fenced[1].balancerIP)
	r.mustBeDropped(r.east.Host, fenced[0].balancerIP)
	awaitEvent(r.t, r.east, api.VerdictDropped, "source_range", r.outsideAddresses[1], fenced[1].balancerIP)
	lab.Must(r.t, lab.Expect(dropCount(r.east, "source_range") > 0, "the metrics lack those drops"))

	empty := r.expose("empty", 7, "")
	r.waitInTable(empty[0])
	for _, family := range empty {
		mustFail(r.t, r.east.Handshake(family.clusterIP), "connection refused")
		mustFail(r.t, r.outside.Handshake(family.balancerIP), "connection refused")
		_, err := r.outside.Ask("udp", family.externalIP)
		mustFail(r.t, err, "connection refused")
	}
	refusal := awaitEvent(r.t, r.east, api.VerdictDropped, "no_endpoint", r.outsideAddresses[0], empty[0].balancerIP)
	lab.Must(r.t, lab.Holds(fmt.Sprint(refusal.Call), "default/empty"))
}

func (r *replaced) checkAffinity() {
	sticky := r.expose("sticky", 8, "sessionAffinity: ClientIP", r.near.Endpoint(), r.far.Endpoint(), hostEndpoint(r.west))
	r.waitInTable(sticky[0])
	for _, family := range sticky {
		servers := map[string]bool{}
		for _, frontend := range slices.Repeat([]netip.AddrPort{family.nodePort, family.balancerIP}, 4) {
			answer, err := r.outside.Ask("tcp", frontend)
			lab.Must(r.t, err)
			servers[answer.Server] = true
		}
		if len(servers) != 1 {
			r.t.Errorf("a client with affinity reaches %v", servers)
		}
	}
}

func (r *replaced) checkUDPSocketsFollowTheirService() {
	const number = 9
	var sockets []net.Conn
	for _, from := range []*lab.Host{r.east.Host, r.outside} {
		for i := range r.east.Addresses {
			socket, err := from.Dial("udp", 0, netip.AddrPortFrom(r.east.Addresses[i], 30000+number))
			lab.Must(r.t, err)
			defer socket.Close()
			lab.Knock(socket) // conntrack now has it as untranslated
			sockets = append(sockets, socket)
		}
	}
	waitAnswersFrom := func(server string) {
		for _, socket := range sockets {
			lab.Eventually(r.t, fmt.Sprintf("the socket at %s talks to %s", socket.LocalAddr(), server), func() error {
				answer, err := lab.Exchange(socket, 10)
				return errors.Join(err, lab.Expect(answer.Server == server, "it talks to %q", answer.Server))
			})
		}
	}
	r.expose("dns", number, "", r.near.Endpoint())
	waitAnswersFrom("near")
	r.API.Endpoints("dns", r.far.Endpoint())
	waitAnswersFrom("far")
}

func TestHostsTableOutlivesFaultsAndGoesWhenAsked(t *testing.T) {
	r := startReplaced(t, lab.IPv4, "replaceKubeProxy: true")
	east, gateway := r.east, r.east.Gateways()[0]
	toFar := r.expose("far", 1, "", r.far.Endpoint())[0]
	toWest := r.expose("west", 2, "", hostEndpoint(r.west))[0]
	toEast := r.expose("east", 3, "", hostEndpoint(east))[0]
	r.waitInTable(toEast)
	r.mustAnswer(r.outside, toFar.nodePort, "far", gateway)
	mustServeAtOnce := func() {
		t.Helper()
		lab.Must(t, errors.Join(r.outside.Handshake(toFar.nodePort), east.Handshake(toWest.clusterIP)))
	}

	t.Log("other programs change the table")
	east.Run("nft 'delete element inet %s all-frontends-ip %s'", hostTable, element(toFar.nodePort))
	east.WaitLog("repaired", "wrote nftables table inet "+hostTable+", after a change to all-frontends-ip")
	mustServeAtOnce()
	east.Run("nft flush ruleset")
	r.mustAnswer(r.outside, toFar.nodePort, "far", gateway)

	t.Log("the agent is down, and then starts without the API server")
	stream := r.outside.Stream(toFar.nodePort)
	east.Agent.Stop(syscall.SIGTERM)
	mustServeAtOnce()
	gate := east.Gate()
	gate.Cut()
	east.StartAgent()
	r.waitHealth(east, nodeHealthPort, "200 OK")
	mustServeAtOnce()
	r.API.Endpoints("far", r.near.Endpoint())
	gate.Mend()
	east.WaitLog("wrote nftables table inet " + hostTable)
	r.mustAnswer(r.outside, toFar.nodePort, "near", gateway)
	lab.Must(t, stream.Stop())

	// On the userspace datapath the node's uplink needs the switch, so the node calls itself.
	t.Log("the switch is down")
	east.Vswitchd.Stop(syscall.SIGKILL)
	east.WaitUnready("ovs-vswitchd")
	lab.Must(t, east.Handshake(toEast.clusterIP))
	lab.Must(t, lab.Holds(askHealth(east.Host, netip.AddrPortFrom(east.Addresses[0], nodeHealthPort)), "503 Service"))
	east.StartVswitchd()
	r.waitHealth(east, nodeHealthPort, "200 OK")

	t.Log("one node loses the setting, and the other is uninstalled")
	configure(east, "")
	r.waitTable(east, false)
	r.waitHealth(east, nodeHealthPort, "connection refused")
	r.west.Agent.Stop(syscall.SIGTERM)
	r.waitTable(r.west, true)
	r.west.Run("env -u KUBECONFIG %s uninstall", lab.Program("plaitd"))
	r.waitTable(r.west, false)
}

// connections has TCP connections and UDP sockets, the latter each with the server that answered first.
// They are idle between checks, since so many busy ones would make the userspace datapath lose datagrams.
type connections struct {
	t   *testing.T
	tcp []net.Conn
	udp map[net.Conn]string
}

// open adds one of each.
func (c *connections) open(from *lab.Host, to netip.AddrPort) {
	c.t.Helper()
	for _, protocol := range []string{"tcp", "udp"} {
		conn, err := from.Dial(protocol, 0, to)
		lab.Must(c.t, err)
		c.t.Cleanup(func() { _ = conn.Close() })
		answer, err := lab.Exchange(conn, 10)
		lab.Must(c.t, err)
		if protocol == "tcp" {
			c.tcp = append(c.tcp, conn)
		} else {
			c.udp[conn] = answer.Server
		}
	}
}

func (c *connections) check(stage string) {
	c.t.Helper()
	for _, conn := range c.tcp {
		deadlineErr := conn.SetDeadline(time.Now().Add(lab.Patience()))
		_, writeErr := io.WriteString(conn, "x")
		_, readErr := conn.Read(make([]byte, 1))
		if err := errors.Join(deadlineErr, writeErr, readErr); err != nil {
			c.t.Fatalf("%s: a connection broke: %v", stage, err)
		}
	}
	for socket, server := range c.udp {
		if answer, err := lab.Exchange(socket, 10); err != nil || answer.Server != server {
			c.t.Errorf("%s: the socket from %s to %s has lost %s: %+v, %v",
				stage, socket.LocalAddr(), socket.RemoteAddr(), server, answer, err)
		}
	}
}

func TestSwitchingOverFromKubeProxyAndBackBreaksNoConnection(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"iptables", "nftables"} {
		t.Run(mode, func(t *testing.T) { switchOverAndBack(t, mode) })
	}
}

func switchOverAndBack(t *testing.T, mode string) {
	r := startReplaced(t, lab.IPv4, "")
	east := r.east
	// With two endpoints, a socket that was translated anew would often change its server.
	pods := r.expose("pods", 1, "", r.near.Endpoint(), r.far.Endpoint())[0]
	host := r.expose("host", 2, "", hostEndpoint(r.west))[0]
	local := r.expose("local", 3, "externalTrafficPolicy: Local, healthCheckNodePort: 30080", r.near.Endpoint())[0]
	client := east.Pod("client")
	client.MustReach(r.far.Addresses...)

	var proxy *lab.Process
	startProxy := func() { proxy = east.RunKubeProxy("--proxy-mode=" + mode) }
	c := &connections{t: t, udp: map[net.Conn]string{}}
	// One stream for each stage is busy while the later ones are entered.
	var streams []*lab.Stream
	for _, stage := range []struct {
		name  string
		enter func()
	}{
		{"kube-proxy alone", startProxy},
		{"the setting is on", func() {
			configure(east, "replaceKubeProxy: true")
			r.waitTable(east, true)
		}},
		{"kube-proxy is stopped", func() {
			if warnings := fmt.Sprint(east.Status().Warnings); strings.Contains(warnings, "health") {
				t.Errorf("beside kube-proxy, the agent warns: %s", warnings)
			}
			proxy.Stop(syscall.SIGTERM)
			r.waitHealth(east, nodeHealthPort, "200 OK")
			r.waitHealth(east, 30080, "200 OK")
		}},
		{"its rules are removed", func() { east.Run("kube-proxy --cleanup") }},
		{"kube-proxy is back", startProxy},
		{"the setting is off", func() {
			configure(east, "")
			r.waitTable(east, false)
		}},
	} {
		stage.enter()
		for _, service := range []exposed{pods, host, local} {
			c.open(client.Host, service.clusterIP)
			c.open(east.Host, service.clusterIP)
			c.open(r.outside, service.nodePort)
		}
		streams = append(streams, r.outside.Stream(pods.nodePort))
		c.check(stage.name)
	}
	r.waitHealth(east, nodeHealthPort, "200 OK", `"IPv4"`) // only kube-proxy says how it stands for each family
	c.check("at the end")
	for _, stream := range streams {
		lab.Must(t, stream.Stop())
	}
}
