package hostproxy

import (
	"bufio"
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/nft"
	"github.com/plait-net/plait/pkg/internal/service"
	"github.com/plait-net/plait/test/lab"
)

// The tests run in network namespaces of their own, one at a time.
func TestMain(m *testing.M) { os.Exit(lab.Main(lab.NoPrograms, m.Run)) }

// rig is a node with a Table, and no switch:
//
//	outside 192.0.2.1 --- 192.0.2.11 node 10.244.1.1 (plait-tun0) --- pods 10.244.1.2, and all of 10.244.2.0/24
//
// IPv6 is alike. The outside and the node reach Services by their default routes.
type rig struct {
	*Table
	t                   *testing.T
	outside, node, pods *lab.Host
	// touched is set when the Table hears of another program's change.
	touched atomic.Bool
	conn    *nft.Conn
}

// whoPort is a TCP port on which the pods say which address was called.
const whoPort = 81

func newRig(t *testing.T) *rig {
	l := lab.New(t, lab.Spec{})
	node := l.AddBareNode("node")
	node.Address()
	r := &rig{t: t, outside: l.Underlay, node: node.Host, pods: l.AddBareNode("pods").Host}
	r.node.Run(`sysctl -w net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1 net.ipv6.conf.default.accept_dad=0
		ip link add plait-tun0 up type veth peer name pod netns %s
		ip address add 10.244.1.1/16 dev plait-tun0
		ip address add fd00:244::1/64 dev plait-tun0`, r.pods.Path())
	r.pods.Run(`sysctl -w net.ipv6.conf.pod.accept_dad=0
		ip link set pod up
		ip address add 10.244.1.2/16 dev pod
		ip address add fd00:244::2/64 dev pod
		ip route add local 10.244.2.0/24 dev lo
		ip route add default via 10.244.1.1
		ip route add default via fd00:244::1`)
	r.outside.Run("ip route add default via 192.0.2.11; ip route add default via 2001:db8::11")
	r.node.Serve()
	r.pods.Serve()
	r.serveWho()
	r.restart()
	return r
}

func (r *rig) serveWho() {
	var listener net.Listener
	lab.Must(r.t, r.pods.Do(func() (err error) {
		listener, err = net.Listen("tcp", fmt.Sprint(":", whoPort))
		return err
	}))
	r.t.Cleanup(func() { _ = listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			_, _ = fmt.Fprintln(conn, conn.LocalAddr())
			_ = conn.Close()
		}
	}()
}

// restart takes a new Table on a new connection, as the next agent does.
func (r *rig) restart() {
	var conn *nft.Conn
	lab.Must(r.t, r.node.Do(func() (err error) {
		conn, err = nft.Dial()
		if err != nil {
			return err
		}
		return conn.EnableLog()
	}))
	ctx, cancel := context.WithCancel(context.Background())
	var watcher sync.WaitGroup
	watcher.Go(func() {
		if err := conn.Watch(ctx); err != nil {
			r.t.Error(err)
		}
	})
	r.t.Cleanup(func() {
		cancel()
		watcher.Wait()
		conn.Close()
	})
	r.conn = conn
	r.Table = NewTable(conn, func() { r.touched.Store(true) })
}

// waitForEvents waits until the Table has heard of all changes so far.
func (r *rig) waitForEvents() {
	var heard atomic.Bool
	marker := fmt.Sprint("marker", time.Now().UnixNano())
	r.conn.Keeper(marker, func() { heard.Store(true) })
	r.node.Run("nft add table inet %s; nft delete table inet %[1]s", marker)
	lab.Eventually(r.t, "all events have come", func() error { return lab.Expect(heard.Load(), "the last has not") })
}

// keep sets some Services, and calls Keep in the node.
func (r *rig) keep(services ...*service.Served) (out keep.Outcome, rewritten bool) {
	r.t.Helper()
	for _, served := range services {
		r.Set(served.Name, served)
	}
	lab.Must(r.t, r.node.Do(func() (err error) {
		rewritten, err = r.Keep(&out)
		return err
	}))
	return out, rewritten
}

// change is keep for Services that must all go in without a rewrite.
func (r *rig) change(services ...*service.Served) {
	r.t.Helper()
	if out, rewritten := r.keep(services...); rewritten || !out.Expected || len(out.Changes)+len(out.Warnings) > 0 {
		r.t.Fatalf("a change gives %+v; rewritten: %t", out, rewritten)
	}
}

// who calls a frontend that leads to whoPort, and returns the endpoint that answers.
func (r *rig) who(from *lab.Host, frontend string) netip.AddrPort {
	r.t.Helper()
	conn, err := from.Dial("tcp", 0, netip.MustParseAddrPort(frontend))
	lab.Must(r.t, err)
	defer conn.Close()
	lab.Must(r.t, conn.SetDeadline(time.Now().Add(lab.Patience())))
	line, err := bufio.NewReader(conn).ReadString('\n')
	lab.Must(r.t, err)
	return netip.MustParseAddrPort(strings.TrimSpace(line))
}

// whoEndpoints returns so many endpoints in the pods.
func whoEndpoints(count int) (endpoints []netip.AddrPort) {
	for i := range count {
		endpoints = append(endpoints, netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 244, 2, byte(i + 1)}), whoPort))
	}
	return endpoints
}

func backends(endpoints ...netip.AddrPort) *service.Backends {
	return &service.Backends{Endpoints: endpoints}
}

func frontend(address string, protocol flows.Protocol, to *service.Backends) service.Frontend {
	return service.Frontend{Key: service.Key{Address: netip.MustParseAddrPort(address), Protocol: protocol}, Backends: to}
}

// tcpService returns a Service with one frontend.
func tcpService(name, address string, endpoints ...netip.AddrPort) *service.Served {
	return &service.Served{Name: name, Frontends: []service.Frontend{frontend(address, flows.TCP, backends(endpoints...))}}
}
