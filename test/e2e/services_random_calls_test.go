package e2e

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/plait-net/plait/test/lab"
)

// frontKind says which of a Service's addresses is called.
type frontKind string

const (
	atClusterIP    frontKind = "ClusterIP"
	atNodePort     frontKind = "node port"
	atExternalIP   frontKind = "external IP"
	atLoadBalancer frontKind = "load balancer's IP"
)

// serviceFront is an address and port that a Service has, or once had.
type serviceFront struct {
	kind     frontKind
	portName string
	protocol corev1.Protocol
	address  netip.AddrPort
	// node is the one whose address a node port has.
	node string
}

// fronts returns all that the Service names, whether a proxy should serve them or not.
func (s drawnService) fronts(nodes []randomBackend) (all []serviceFront) {
	for _, p := range s.spec.Ports {
		add := func(kind frontKind, ips ...string) {
			for _, ip := range ips {
				address := netip.AddrPortFrom(netip.MustParseAddr(ip), uint16(p.Port))
				all = append(all, serviceFront{kind: kind, portName: p.Name, protocol: p.Protocol, address: address})
			}
		}
		if !s.headless {
			add(atClusterIP, s.spec.ClusterIPs...)
		}
		add(atExternalIP, s.spec.ExternalIPs...)
		for _, ingress := range s.ingress {
			add(atLoadBalancer, ingress.IP)
		}
		if p.NodePort == 0 {
			continue
		}
		for _, family := range s.families {
			for _, n := range nodes {
				front := serviceFront{kind: atNodePort, portName: p.Name, protocol: p.Protocol, node: n.name}
				front.address = netip.AddrPortFrom(n.in(family), uint16(p.NodePort))
				all = append(all, front)
			}
		}
	}
	return all
}

// serviceCaller is a pod, a node, or the outside client, which has no node.
type serviceCaller struct {
	randomBackend
	isPod bool
}

// serviceCase is one caller at one address.
type serviceCase struct {
	serviceFront
	caller  serviceCaller
	service drawnService
	// former is true if the Service no longer has this address and port, and deleted if it is gone altogether.
	former, deleted bool
}

func (c serviceCase) String() string {
	return fmt.Sprintf("%s calls the %s of %s, %s over %s", c.caller.name, c.kind, c.service.name(), c.address, c.protocol)
}

// source returns the caller's own address.
func (c serviceCase) source() netip.Addr {
	if c.address.Addr().Is4() {
		return c.caller.in(corev1.IPv4Protocol)
	}
	return c.caller.in(corev1.IPv6Protocol)
}

// callResult is how one connection ended: with a failure, or at a backend.
type callResult struct {
	failure string
	backend string
	port    int32
	// source is the caller's address as the backend sees it.
	source netip.Addr
}

var (
	callRefused = callResult{failure: "refused"}
	callDropped = callResult{failure: "dropped"}
)

func (r callResult) String() string {
	if r.failure != "" {
		return r.failure
	}
	return fmt.Sprintf("%s:%d as %s", r.backend, r.port, r.source)
}

// callTally counts the results of one case in one cluster.
type callTally map[callResult]int

// results returns the set that is compared. A busy machine loses or delays a packet now and then, so
// timeouts count only if they are a sixteenth of all calls. Any other result counts if it came once.
func (t callTally) results() map[callResult]bool {
	calls := 0
	set := map[callResult]bool{}
	for result, count := range t {
		calls += count
		set[result] = true
	}
	if 16*t[callDropped] < calls {
		delete(set, callDropped)
	}
	return set
}

func (t callTally) String() string {
	var parts []string
	for result, count := range t {
		parts = append(parts, fmt.Sprintf("%s (%d)", result, count))
	}
	slices.Sort(parts)
	return strings.Join(parts, ", ")
}

// callingHost makes each call from a new random port, so that none meets the conntrack entry of an earlier one.
type callingHost struct {
	*lab.Host
	ports []int
	used  atomic.Int64
}

func newCallingHost(h *lab.Host, d dice) *callingHost {
	// These lie between the ports of daemons and the node ports.
	const first, end = 11000, 30000
	c := &callingHost{Host: h, ports: d.Perm(end - first)}
	for i := range c.ports {
		c.ports[i] += first
	}
	return c
}

// callTime is how long a call may take. It allows for a second SYN: a host that refuses
// its own connection with ICMPv6, as kube-proxy has it do, often misses the first error.
const callTime = 1500 * time.Millisecond

// sample adds up to so many calls to a tally. It stops after one that has had to wait.
func (h *callingHost) sample(front serviceFront, calls int, tally callTally) error {
	return h.Do(func() error {
		for range calls {
			began := time.Now()
			result, err := h.call(front)
			if err != nil {
				return fmt.Errorf("%s calls %s over %s: %w", h.Name, front.address, front.protocol, err)
			}
			tally[result]++
			if result == callDropped || time.Since(began) > callTime/2 {
				break
			}
		}
		return nil
	})
}

// call must run in the host's namespace.
func (h *callingHost) call(front serviceFront) (result callResult, err error) {
	answer, err := h.fetch(front)
	switch {
	case errors.Is(err, syscall.ECONNREFUSED):
		return callRefused, nil
	case lab.TimedOut(err):
		return callDropped, nil
	case err != nil:
		return result, err
	}
	var source string
	if _, err := fmt.Sscan(answer, &result.backend, &result.port, &source); err != nil {
		return result, fmt.Errorf("read the answer %q: %w", answer, err)
	}
	from, err := netip.ParseAddrPort(source)
	result.source = from.Addr()
	return result, err
}

func (h *callingHost) fetch(front serviceFront) (string, error) {
	port := h.ports[int(h.used.Add(1))%len(h.ports)]
	dialer := net.Dialer{Deadline: time.Now().Add(callTime), LocalAddr: &net.UDPAddr{Port: port}}
	if front.protocol == corev1.ProtocolTCP {
		dialer.LocalAddr = &net.TCPAddr{Port: port}
	}
	conn, err := dialer.Dial(strings.ToLower(string(front.protocol)), front.address.String())
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_ = conn.SetDeadline(dialer.Deadline)
	switch conn := conn.(type) {
	case *net.TCPConn:
		_ = conn.SetLinger(0) // so that neither end keeps the connection in TIME_WAIT
	case *net.UDPConn:
		// EPERM means that the sender's own host has stopped the datagram. The read shows whether that was a refusal.
		if _, err := conn.Write([]byte("who")); err != nil && !errors.Is(err, syscall.EPERM) {
			return "", err
		}
	}
	answer := make([]byte, 200)
	n, err := conn.Read(answer)
	return string(answer[:n]), err
}

// serveBackendPorts answers on each of backendPorts with the host's name, that port, and the caller's address.
func serveBackendPorts(t *testing.T, h *lab.Host) {
	t.Helper()
	lab.Must(t, h.Do(func() error {
		for _, addr := range h.Addresses {
			for _, port := range backendPorts {
				address := netip.AddrPortFrom(addr, uint16(port)).String()
				listener, err := net.Listen("tcp", address)
				if err != nil {
					return err
				}
				t.Cleanup(func() { _ = listener.Close() })
				socket, err := net.ListenPacket("udp", address)
				if err != nil {
					return err
				}
				t.Cleanup(func() { _ = socket.Close() })
				identity := fmt.Sprint(h.Name, " ", port)
				go answerConnections(listener, identity)
				go answerDatagrams(socket, identity)
			}
		}
		return nil
	}))
}

func answerConnections(listener net.Listener, identity string) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return
		}
		go func() {
			defer conn.Close()
			_ = conn.SetDeadline(time.Now().Add(lab.Patience()))
			_, _ = fmt.Fprintln(conn, identity, conn.RemoteAddr())
			_, _ = io.Copy(io.Discard, conn)
		}()
	}
}

func answerDatagrams(socket net.PacketConn, identity string) {
	buffer := make([]byte, 200)
	for {
		_, from, err := socket.ReadFrom(buffer)
		if err != nil {
			return
		}
		_, _ = socket.WriteTo(fmt.Appendln(nil, identity, from), from)
	}
}
