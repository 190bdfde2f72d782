package e2e

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// switched is a cluster without kube-proxy, so whatever reaches a Service has been translated by the switch:
//
//	client, near ── east ══ tunnel ══ west ── far
type switched struct {
	*lab.Lab
	t                 *testing.T
	east, west        *lab.Node
	client, near, far *lab.Pod
}

func startSwitched(t *testing.T) switched {
	t.Parallel()
	s := switched{t: t, Lab: lab.Start(t, lab.Spec{Kubernetes: true, Families: lab.DualStack}, "east", "west")}
	s.east, s.west = s.Nodes[0], s.Nodes[1]
	s.client = s.east.Schedule("default/client", app("client"))
	s.near = s.east.Schedule("default/near", app("near"))
	s.far = s.west.Schedule("default/far", app("far"))
	s.client.MustReach(s.far.Addresses...)
	return s
}

// lead gives a Service new endpoints, and waits until east has them.
func (s switched) lead(name string, endpoints ...lab.Endpoint) {
	s.t.Helper()
	s.API.Endpoints(name, endpoints...)
	s.east.WaitEndpoints(name, endpoints...)
}

// mustGet checks that the client's first attempt at each protocol gets an answer.
func (s switched) mustGet(to netip.AddrPort, want lab.Answer) {
	s.t.Helper()
	for _, protocol := range []string{"tcp", "udp"} {
		if answer, err := s.client.Ask(protocol, to); err != nil || answer != want {
			s.t.Errorf("a call to %s over %s gets %+v in place of %+v: %v", to, protocol, answer, want, err)
		}
	}
}

// servers makes so many calls over TCP, and counts them by who has answered.
func (s switched) servers(to netip.AddrPort, calls int) map[string]int {
	s.t.Helper()
	counts := map[string]int{}
	for range calls {
		conn := s.dial(s.client.Host, "tcp", 0, to)
		counts[s.exchange(conn).Server]++
		lab.Must(s.t, conn.Close())
	}
	return counts
}

func TestTrafficToServicesIsTranslatedInTheSwitch(t *testing.T) {
	s := startSwitched(t)
	s.everyKindOfBackend()
	s.directlyAndThroughAService()
	s.againFromOnePort()
	s.withoutEndpoints()
	s.staleConnections()
	s.affinity()
	s.overSCTP()
	s.underPolicy()
	s.noWayAroundPolicy()
	if lab.KernelDatapath() {
		s.acrossANarrowPath()
	}
	if repairs := s.east.Status().Counters.Repairs; repairs > 0 {
		t.Errorf("the agent took %d things for damage", repairs)
	}
}

func (s switched) everyKindOfBackend() {
	s.east.Serve()
	s.west.Serve()
	service := s.API.Service("any", "")
	onHost := func(n *lab.Node) lab.Endpoint { return lab.Endpoint{Addresses: n.Addresses, Node: n.Name} }
	s.client.Call(lab.Echo(s.west.Addresses[1])) // the nodes have yet to learn each other's MAC
	for _, c := range []struct {
		endpoint lab.Endpoint
		server   string
		seenAs   []netip.Addr
	}{
		{s.near.Endpoint(), "near", s.client.Addresses},
		{s.far.Endpoint(), "far", s.client.Addresses},
		{s.client.Endpoint(), "client", s.east.Gateways()},
		{onHost(s.east), "east", s.client.Addresses},
		{onHost(s.west), "west", s.east.Addresses},
	} {
		s.lead("any", c.endpoint)
		for family, to := range service {
			s.mustGet(to, lab.Answer{Server: c.server, Client: c.seenAs[family]})
		}
	}

	// All ports of a range fill every slot alike, so the shares are certain.
	s.lead("any", s.near.Endpoint(), s.far.Endpoint(), s.client.Endpoint())
	counts := map[string]int{}
	for port := 20_000; port < 20_064; port += 2 {
		counts[s.exchange(s.dial(s.client.Host, "udp", port, service[0])).Server]++
	}
	if shares := slices.Sorted(maps.Values(counts)); !slices.Equal(shares, []int{10, 11, 11}) {
		s.t.Errorf("32 connections are shared as %v", counts)
	}
}

func (s switched) dial(from *lab.Host, protocol string, port int, to netip.AddrPort) net.Conn {
	s.t.Helper()
	conn, err := dialShared(from, protocol, port, to)
	lab.Must(s.t, err)
	s.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// dialShared connects from a port that other connections may have too.
func dialShared(from *lab.Host, protocol string, port int, to netip.AddrPort) (net.Conn, error) {
	dialer := net.Dialer{Timeout: lab.Patience(), LocalAddr: &net.TCPAddr{Port: port}}
	if protocol == "udp" {
		dialer.LocalAddr = &net.UDPAddr{Port: port}
	}
	dialer.Control = func(_, _ string, socket syscall.RawConn) error {
		return socket.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEADDR, 1) })
	}
	return from.DialWith(dialer, protocol, to)
}

func (s switched) exchange(conn net.Conn) lab.Answer {
	s.t.Helper()
	answer, err := lab.Exchange(conn, 10)
	if err != nil {
		s.t.Fatalf("from %s to %s: %v", conn.LocalAddr(), conn.RemoteAddr(), err)
	}
	return answer
}

// goesOn checks a connection that has had its first exchange.
func goesOn(conn net.Conn) error {
	if _, isUDP := conn.(*net.UDPConn); isUDP {
		_, err := lab.Exchange(conn, 10)
		return err
	}
	_, writeErr := conn.Write([]byte("x"))
	deadlineErr := conn.SetReadDeadline(time.Now().Add(lab.Patience()))
	_, readErr := conn.Read(make([]byte, 1))
	return errors.Join(writeErr, deadlineErr, readErr)
}

// mustCoexist opens connections from one source port, one after the other. All must work side by side.
func (s switched) mustCoexist(port int, calls ...call) {
	s.t.Helper()
	for _, protocol := range []string{"tcp", "udp"} {
		var open []net.Conn
		for _, c := range calls {
			conn := s.dial(c.from, protocol, port, c.to)
			s.exchange(conn)
			open = append(open, conn)
		}
		for _, conn := range open {
			lab.Must(s.t, conn.SetDeadline(time.Time{}))
			if err := goesOn(conn); err != nil {
				s.t.Errorf("%s from %s to %s breaks beside the others: %v", protocol, conn.LocalAddr(), conn.RemoteAddr(), err)
			}
		}
	}
}

func (s switched) directlyAndThroughAService() {
	first, second := s.API.Service("first", ""), s.API.Service("second", "")
	port := 21_000
	for _, backend := range []*lab.Pod{s.near, s.far, s.client} {
		s.lead("first", backend.Endpoint())
		s.lead("second", backend.Endpoint())
		for family := range 2 {
			direct := allowed(s.client.Host, to(backend, family))
			if backend == s.client {
				direct.from = s.east.Host // which the pod sees under the same address as itself
			}
			through, throughSecond := allowed(s.client.Host, first[family]), allowed(s.client.Host, second[family])
			s.mustCoexist(port, direct, through, throughSecond)
			s.mustCoexist(port+1, through, direct)
			port += 2
		}
	}
}

// againFromOnePort makes the userspace datapath of OVS 3.1.0 abort, if its connections are translated to no effect.
func (s switched) againFromOnePort() {
	for _, target := range []netip.AddrPort{to(s.near, 0), s.API.Service("first", "")[0]} {
		for range 5 {
			conn := s.dial(s.client.Host, "tcp", 22_000, target)
			s.exchange(conn)
			lab.Must(s.t, errors.Join(conn.(*net.TCPConn).SetLinger(0), conn.Close()))
		}
	}
}

func (s switched) withoutEndpoints() {
	service := s.API.Service("empty", "internalTrafficPolicy: Local")
	s.lead("empty")
	for _, to := range service {
		for _, protocol := range []string{"tcp", "udp"} {
			if _, err := s.client.Ask(protocol, to); !errors.Is(err, syscall.ECONNREFUSED) {
				s.t.Errorf("without endpoints, a call to %s over %s gets %v", to, protocol, err)
			}
		}
	}

	s.API.Endpoints("empty", s.far.Endpoint())
	s.east.WaitService("empty", func(service api.Service) error {
		refuses := func(f api.Frontend) bool { return !f.Backends.Drop }
		return lab.Expect(!slices.ContainsFunc(service.Frontends, refuses), "it still refuses")
	})
	s.mustBeDropped(service[0], "no_local_endpoint")

	const balancer = "203.0.113.80"
	s.API.Service("fenced", fmt.Sprintf("type: LoadBalancer, loadBalancerSourceRanges: [%s/32]", s.near.Addresses[0]))
	s.API.Patch(lab.ServicesPath+"/fenced/status", `{"status": {"loadBalancer": {"ingress": [{"ip": %q}]}}}`, balancer)
	s.API.Endpoints("fenced", s.far.Endpoint())
	fenced := netip.AddrPortFrom(netip.MustParseAddr(balancer), lab.ServicePort)
	s.near.Call(fenced)
	s.mustBeDropped(fenced, "source_range")
}

// mustBeDropped goes by the switch's counter, which spares it a timeout.
func (s switched) mustBeDropped(to netip.AddrPort, reason string) {
	s.t.Helper()
	before := s.east.Dropped(reason)
	if lab.Knock(s.dial(s.client.Host, "udp", 0, to)) {
		s.t.Errorf("%s answers", to)
	}
	s.east.WaitDropped(reason, before+1)
}

// waitServer waits until a socket that has talked before gets its answers from a server.
func waitServer(t *testing.T, socket net.Conn, server string) {
	t.Helper()
	lab.Eventually(t, fmt.Sprintf("the socket to %s reaches %s", socket.RemoteAddr(), server), func() error {
		answer, err := lab.Exchange(socket, 10)
		return errors.Join(err, lab.Expect(answer.Server == server, "it reaches %q", answer.Server))
	})
}

func (s switched) staleConnections() {
	early := []netip.AddrPort{netip.MustParseAddrPort("10.96.0.53:80"), netip.MustParseAddrPort("[fd00:96::53]:80")}
	var sockets []net.Conn
	for _, to := range early {
		sockets = append(sockets, s.dial(s.client.Host, "udp", 0, to))
		lab.Knock(sockets[len(sockets)-1])
	}
	// This sends its SYN again and again.
	dialed := make(chan error, 1)
	go func() {
		conn, err := dialShared(s.client.Host, "tcp", 0, early[0])
		if err == nil {
			err = conn.Close()
		}
		dialed <- err
	}()
	lab.Eventually(s.t, "the SYN has been tracked", func() error {
		return lab.Holds(s.east.Run("ovs-appctl dpctl/dump-conntrack | grep '^tcp.*zone=28780' || true"), "dst=10.96.0.53")
	})

	s.t.Log("the Service comes after its first packets")
	s.API.Endpoints("late", s.near.Endpoint())
	s.API.Service("late", `clusterIPs: [10.96.0.53, "fd00:96::53"], clusterIP: 10.96.0.53`)
	lab.Must(s.t, lab.Receive(s.t, "the handshake ends", dialed))
	stream := s.client.Stream(early[1])
	waitAll := func(server string) {
		s.t.Helper()
		for _, socket := range sockets {
			waitServer(s.t, socket, server)
		}
	}
	waitAll("near")

	s.t.Log("an endpoint that terminates keeps its sockets while it serves")
	s.API.Endpoints("late", s.near.Endpoint("conditions: {ready: false, serving: true, terminating: true}"), s.far.Endpoint())
	s.east.WaitEndpoints("late", s.far.Endpoint())
	s.mustGet(early[0], lab.Answer{Server: "far", Client: s.client.Addresses[0]})
	if answer := s.exchange(sockets[0]); answer.Server != "near" {
		s.t.Errorf("the socket has moved to %s", answer.Server)
	}
	s.lead("late", s.far.Endpoint())
	waitAll("far")

	s.t.Log("they are refused without an endpoint, and recover with one")
	s.lead("late")
	lab.Eventually(s.t, "the socket is refused", func() error {
		_, err := lab.Exchange(sockets[0], 10)
		return lab.Expect(errors.Is(err, syscall.ECONNREFUSED), "it gets %v", err)
	})
	s.lead("late", s.near.Endpoint())
	waitAll("near")

	s.API.Delete(lab.ServicesPath + "/late")
	lab.Eventually(s.t, "the socket of a deleted Service reaches nobody", func() error {
		_, err := lab.Exchange(sockets[0], 10)
		return lab.Expect(err != nil, "it is answered")
	})
	lab.Must(s.t, stream.Stop()) // TCP is left alone
}

func (s switched) affinity() {
	service := s.API.Service("sticky", "sessionAffinity: ClientIP")
	pods := map[string]*lab.Pod{"near": s.near, "far": s.far}
	only := func(to netip.AddrPort) string {
		s.t.Helper()
		counts := s.servers(to, 12)
		if len(counts) != 1 {
			s.t.Fatalf("calls to %s with affinity reach %v", to, counts)
		}
		return slices.Collect(maps.Keys(counts))[0]
	}
	// The first call's affinity must be in the datapath before the next ones.
	place := func(to netip.AddrPort) string {
		s.t.Helper()
		s.servers(to, 1)
		s.east.Settle()
		return only(to)
	}
	for _, to := range service {
		s.lead("sticky", s.near.Endpoint(), s.far.Endpoint())
		first := place(to)
		s.lead("sticky", s.near.Endpoint(), s.far.Endpoint(), s.client.Endpoint())
		if now := only(to); now != first {
			s.t.Errorf("a new endpoint has moved the client from %s to %s", first, now)
		}
		s.lead("sticky", s.client.Endpoint())
		place(to)
		s.lead("sticky", s.client.Endpoint(), pods[first].Endpoint())
		if now := only(to); now != "client" {
			s.t.Errorf("the client has moved back to %s", now)
		}
	}

	learned := func(want bool) {
		s.t.Helper()
		lab.Eventually(s.t, fmt.Sprint("the switch remembers a client: ", want), func() error {
			table := s.east.Ofctl("dump-flows", "table=37")
			return lab.Expect(strings.Contains(table, "cookie") == want, "it has %s", table)
		})
	}
	learned(true)
	// OVS learns again when it counts a cached flow's packets, which could bring back an entry with the old timeout.
	s.east.Settle()
	s.API.Service("sticky", "sessionAffinity: ClientIP, sessionAffinityConfig: {clientIP: {timeoutSeconds: 1}}")
	s.east.WaitService("sticky", func(service api.Service) error { return lab.Expect(service.AffinitySeconds == 1, "not yet") })
	s.servers(service[0], 1)
	learned(false)
}

func (s switched) overSCTP() {
	service := s.API.Service("signal", "")
	s.lead("signal", s.far.Endpoint())
	client, server := openSCTP(s.t, s.client), openSCTP(s.t, s.far)
	const tag = 7
	lab.Eventually(s.t, "an association begins through the Service", func() error {
		lab.Must(s.t, client.sendInit(5000, service[0], tag))
		return lab.Expect(server.hasHeard(tag), "not yet")
	})
}

func (s switched) underPolicy() {
	toFar, toNear, toSelf := s.API.Service("far", ""), s.API.Service("near", ""), s.API.Service("self", "")
	s.lead("far", s.far.Endpoint())
	s.lead("near", s.near.Endpoint())
	s.lead("self", s.client.Endpoint())
	// The block holds the Services' addresses, which count for nothing.
	s.API.Policy("default/client", `{podSelector: {matchLabels: {app: client}}, policyTypes: [Ingress, Egress], egress: [
  {to: [{podSelector: {matchLabels: {app: far}}}], ports: [{port: 8080}, {port: 8080, protocol: UDP}]},
  {to: [{ipBlock: {cidr: 10.96.0.0/16}}]}]}`)
	lab.Eventually(s.t, "the policy is in force", func() error { return lab.Holds(s.east.Ofctl("dump-flows"), "10.96.0.0/16") })
	s.east.Settle()
	s.mustBeDropped(toNear[0], "egress_policy")
	s.mustBeDropped(lab.Echo(s.Underlay.Addresses[1]), "egress_policy")
	for family := range 2 {
		s.mustGet(toFar[family], lab.Answer{Server: "far", Client: s.client.Addresses[family]})
		s.mustGet(toSelf[family], lab.Answer{Server: "client", Client: s.east.Gateways()[family]})
	}
	if tables := s.east.Run("nft list tables"); strings.Contains(tables, "policy") {
		s.t.Errorf("the host has a table for policies:\n%s", tables)
	}
	s.API.Policy("default/client", "")
}

func (s switched) noWayAroundPolicy() {
	toNear := s.API.Service("near", "")[0]
	outside := lab.Echo(s.Underlay.Addresses[0])
	s.client.Call(outside)
	established := s.dial(s.client.Host, "tcp", 0, outside)
	s.exchange(established)
	s.API.Policy("default/client", "{podSelector: {matchLabels: {app: client}}, policyTypes: [Ingress, Egress]}")
	lab.Eventually(s.t, "the policy is in force", func() error {
		return lab.Holds(s.east.Ofctl("dump-flows", "table=50"), "nw_src="+s.client.Addresses[0].String()+" actions=")
	})
	s.east.Settle()

	s.t.Log("a call that is denied opens no way back")
	const port = 23_000
	before := s.east.Dropped("egress_policy")
	lab.Knock(s.dial(s.client.Host, "udp", port, toNear))
	s.east.WaitDropped("egress_policy", before+1)
	before = s.east.Dropped("denied_reply")
	client := netip.AddrPortFrom(s.client.Addresses[0], port)
	answer := udpFrame(flows.GatewayMAC(), flows.PodMAC(s.near.Addresses[0]), to(s.near, 0), client, "unasked")
	s.near.Tap("eth0").Send(answer)
	s.east.WaitDropped("denied_reply", before+1)

	s.t.Log("a connection stays cut off when its destination becomes a frontend")
	s.API.Create(lab.ServicesPath, "{metadata: {name: outside}, spec: {externalIPs: [%s], ports: [{port: %d}]}}",
		outside.Addr(), outside.Port())
	s.east.WaitEndpoints("outside")
	before = s.east.Dropped("egress_policy")
	lab.Must(s.t, established.SetDeadline(time.Time{}))
	_, err := established.Write([]byte("x"))
	lab.Must(s.t, err)
	s.east.WaitDropped("egress_policy", before+1)
	s.API.Policy("default/client", "")
	lab.Must(s.t, goesOn(established))
}

// acrossANarrowPath needs the kernel's tunnel device. The userspace datapath never says that a packet is too big.
func (s switched) acrossANarrowPath() {
	service := s.API.Service("narrow", "")
	s.lead("narrow", s.far.Endpoint())
	s.east.Run("ip route add %s dev %s mtu 1400", s.west.Addresses[0], s.east.Uplink)
	conn := s.dial(s.client.Host, "tcp", 0, service[0])
	if _, err := lab.Exchange(conn, 20_000); err != nil {
		s.t.Errorf("a stream to a Service over a path below the pod's MTU: %v", err)
	}
	lab.Must(s.t, lab.Holds(s.client.Run("ip route get %s", service[0].Addr()), "mtu 1350"))
}
