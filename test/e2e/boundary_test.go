package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// inboxPort is where an inbox listens.
const inboxPort = 7000

// inbox collects the datagrams that reach a host.
type inbox struct {
	t      *testing.T
	name   string
	socket *net.UDPConn
}

func openInbox(t *testing.T, h *lab.Host) inbox {
	t.Helper()
	in := inbox{t: t, name: h.Name}
	lab.Must(t, h.Do(func() (err error) {
		in.socket, err = net.ListenUDP("udp", &net.UDPAddr{IP: net.IPv6unspecified, Port: inboxPort})
		return err
	}))
	t.Cleanup(func() { _ = in.socket.Close() })
	return in
}

// next waits for a datagram, and returns its text and its source.
func (in inbox) next() (string, netip.AddrPort) {
	in.t.Helper()
	buffer := make([]byte, 200)
	lab.Must(in.t, in.socket.SetDeadline(time.Now().Add(lab.Patience())))
	n, from, err := in.socket.ReadFromUDPAddrPort(buffer)
	lab.Must(in.t, err)
	return string(buffer[:n]), netip.AddrPortFrom(from.Addr().Unmap(), from.Port())
}

func (in inbox) mustGetNext(want string) {
	in.t.Helper()
	if text, from := in.next(); text != want {
		in.t.Fatalf("%s got %q from %s, where %q should come next", in.name, text, from, want)
	}
}

// sendAs sends a datagram from any address, whether the host has it or not.
func sendAs(t *testing.T, h *lab.Host, from netip.Addr, to netip.AddrPort, text string) {
	t.Helper()
	dialer := net.Dialer{LocalAddr: &net.UDPAddr{IP: from.AsSlice()}}
	dialer.Control = func(_, _ string, socket syscall.RawConn) (err error) {
		failure := socket.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_IP, unix.IP_TRANSPARENT, 1) })
		return errors.Join(failure, err)
	}
	lab.Must(t, h.Do(func() error {
		conn, err := dialer.Dial("udp", to.String())
		if err != nil {
			return err
		}
		_, err = conn.Write([]byte(text))
		return errors.Join(err, conn.Close())
	}))
}

// dropCount returns a node's plait_dropped_packets_total for one reason, or -1.
func dropCount(n *lab.Node, reason string) int {
	_, rest, _ := strings.Cut(metrics(n), fmt.Sprintf("plait_dropped_packets_total{reason=%q} ", reason))
	value, _, _ := strings.Cut(rest, "\n")
	count, err := strconv.Atoi(value)
	if err != nil {
		return -1
	}
	return count
}

func waitDropCount(t *testing.T, n *lab.Node, reason string, want int) {
	t.Helper()
	lab.Eventually(t, fmt.Sprintf("%s counts %d drops as %s", n.Name, want, reason), func() error {
		count := dropCount(n, reason)
		return lab.Expect(count == want, "it counts %d", count)
	})
}

// routers are the underlay's addresses on the nodes' link.
var routers = []netip.Addr{lab.Router, netip.MustParseAddr("2001:db8::1")}

// routePodsThrough has the underlay reach all pods through one node, as a VPN would.
func routePodsThrough(l *lab.Lab, n *lab.Node) {
	l.Underlay.Run("ip route add 10.244.0.0/16 via %s; ip route add fd00:244::/48 via %s", n.Addresses[0], n.Addresses[1])
}

// The underlay is the stranger:
//
//	underlay ── east ══ tunnel ══ west
//	             └ web, cache      └ db
func TestTrafficFromOutsideCannotPassForAPodOrANode(t *testing.T) {
	l, web, db := pair(t, lab.Spec{Families: lab.DualStack})
	east, west := l.Nodes[0], l.Nodes[1]
	cache := east.Pod("cache")
	routePodsThrough(l, east)
	l.Underlay.MustReach(slices.Concat(web.Addresses, db.Addresses)...)
	victims := []*lab.Host{web.Host, db.Host, east.Host}
	var inboxes []inbox
	for _, victim := range victims {
		inboxes = append(inboxes, openInbox(t, victim))
	}

	forged := 0
	for _, filter := range []int{0, 1, 2} {
		east.Run(`cd /proc/sys/net/ipv4/conf; for link in *; do echo %d >$link/rp_filter; done`, filter)
		for family := range 2 {
			sources := []netip.Addr{
				cache.Addresses[family], db.Addresses[family].Next(), east.Gateways()[family], west.Gateways()[family],
			}
			for i, victim := range victims {
				to := netip.AddrPortFrom(victim.Addresses[family], inboxPort)
				for _, source := range sources {
					sendAs(t, l.Underlay, source, to, "forged")
					forged++
				}
				sendAs(t, l.Underlay, routers[family], to, "honest")
				inboxes[i].mustGetNext("honest")
			}
		}
		waitDropCount(t, east, "forged_source", forged)
	}

	for family, address := range web.Addresses {
		awaitEvent(t, east, api.VerdictDropped, "forged_source", cache.Addresses[family], netip.AddrPortFrom(address, inboxPort))
	}

	t.Log("the node's own address is forged")
	east.Run(`cd /proc/sys/net/ipv4/conf; echo 1 >all/accept_local; for link in *; do echo 0 >$link/rp_filter; done`)
	for family := range 2 {
		for i, pod := range victims[:2] {
			to := netip.AddrPortFrom(pod.Addresses[family], inboxPort)
			sendAs(t, l.Underlay, east.Addresses[family], to, "forged")
			forged++
			sendAs(t, l.Underlay, routers[family], to, "honest")
			inboxes[i].mustGetNext("honest")
		}
	}
	waitDropCount(t, east, "forged_source", forged)

	t.Log("a tunnel packet is forged, and then sent through a Service that would give it a node's address")
	east.Run(`nft 'table ip proxy {
		chain in { type nat hook prerouting priority dstnat; udp dport 30000 dnat to %s:4789; }
		chain out { type nat hook postrouting priority srcnat; ct status dnat masquerade; }
	}'`, west.Addresses[0])
	toDB := netip.AddrPortFrom(db.Addresses[0], inboxPort)
	inner := udpFrame(flows.GatewayMAC(), flows.NextHopMAC(), netip.AddrPortFrom(cache.Addresses[0], 1), toDB, "forged")
	const vxlanHeader = "\x08\x00\x00\x00\x00\x00\x01\x00"
	sendAs(t, l.Underlay, lab.Router, netip.AddrPortFrom(west.Addresses[0], 4789), vxlanHeader+string(inner))
	west.WaitDropped("unknown_peer", 1)
	sendAs(t, l.Underlay, lab.Router, netip.AddrPortFrom(east.Addresses[0], 30000), vxlanHeader+string(inner))
	waitDropCount(t, east, "forged_tunnel", 1)
	awaitEvent(t, east, api.VerdictDropped, "forged_tunnel", lab.Router, netip.AddrPortFrom(west.Addresses[0], 4789))

	t.Log("the node is a VPN server too, and masquerades a client that sends a tunnel packet")
	east.Run(`nft 'add rule ip proxy out ip saddr %s ip daddr %s masquerade'`, l.Underlay.Addresses[0], west.Addresses[0])
	l.Underlay.Run("ip route add %s via %s", west.Addresses[0], east.Addresses[0])
	sendAs(t, l.Underlay, l.Underlay.Addresses[0], netip.AddrPortFrom(west.Addresses[0], 4789), vxlanHeader+string(inner))
	waitDropCount(t, east, "forged_tunnel", 2)
	sendAs(t, l.Underlay, lab.Router, toDB, "honest")
	inboxes[1].mustGetNext("honest")
}

func TestTrafficThatIsRoutedThroughANodeIsNotTakenForThatNode(t *testing.T) {
	l, web, db := pair(t, lab.Spec{Families: lab.DualStack})
	east := l.Nodes[0]
	routePodsThrough(l, east)
	lab.Must(t, lab.Holds(east.Run("ip route get %s", db.Addresses[0]), "via 169.254.1.1 dev plait-tun0 src 10.244.1.1"))
	atDB := openInbox(t, db.Host)
	for family, subnet := range east.Member.Subnets {
		if seen := l.Underlay.Call(to(db, family)).Client; seen != subnet.Addr() {
			t.Errorf("a pod of another node sees a routed client as %s", seen)
		}
		if seen := l.Underlay.Call(to(web, family)).Client; seen != routers[family] {
			t.Errorf("a pod of the same node sees a routed client as %s", seen)
		}
		sendAs(t, east.Host, east.Addresses[family], netip.AddrPortFrom(db.Addresses[family], inboxPort), "from the node")
		if _, seen := atDB.next(); seen.Addr() != east.Gateways()[family] {
			t.Errorf("a pod of another node sees the node itself as %s", seen)
		}
	}

	ctl(t, east.Host, fmt.Sprint("--via ", l.Via(), " --node east trace ", lab.Router, " ", db.Addresses[0]), 0, "10.244.1.0")

	t.Log("the switch forgets the connection, and the server speaks next")
	outside := openInbox(t, l.Underlay)
	_, err := outside.socket.WriteToUDPAddrPort([]byte("hello"), netip.AddrPortFrom(db.Addresses[0], inboxPort))
	lab.Must(t, err)
	_, client := atDB.next()
	east.Run("ovs-appctl dpctl/flush-conntrack zone=%d", flows.Zone)
	_, err = atDB.socket.WriteToUDPAddrPort([]byte("answer"), client)
	lab.Must(t, err)
	outside.mustGetNext("answer")
}

func TestTrafficFromAPodCannotReachTheNodesLoopback(t *testing.T) {
	_, east := single(t, lab.Spec{})
	web := east.Pod("web")
	east.Run("echo 1 >/proc/sys/net/ipv4/conf/plait-tun0/route_localnet") // as portmap does for the first host port
	in, out := openInbox(t, east.Host), web.Tap("eth0")
	own := netip.AddrPortFrom(web.Addresses[0], 1000)
	send := func(to netip.Addr, text string) {
		out.Send(udpFrame(flows.GatewayMAC(), flows.PodMAC(own.Addr()), own, netip.AddrPortFrom(to, inboxPort), text))
	}
	send(netip.MustParseAddr("127.0.0.1"), "to loopback")
	send(netip.MustParseAddr("127.9.9.9"), "to loopback")
	east.WaitDropped("loopback", 2)
	send(east.Gateways()[0], "to the gateway")
	in.mustGetNext("to the gateway")
	ctl(t, east.Host, "trace web 127.0.0.1", 1, "loopback address")
}

func TestTrafficThatFitsNoConnectionDoesNotLeaveUnderAPodsAddress(t *testing.T) {
	l, east := single(t, lab.Spec{Families: lab.DualStack})
	web, wire := east.Pod("web"), l.Underlay.Tap(east.Port("eth0"))
	web.MustReach(l.Underlay.Addresses...)
	for family, server := range l.Underlay.Addresses {
		conn, err := web.Dial("tcp", 0, lab.Echo(server))
		lab.Must(t, err)
		_, err = lab.Exchange(conn, 1)
		lab.Must(t, err)
		// An acknowledgement that is still due would make a new entry, which the FIN would then fit.
		lab.Eventually(t, "all is acknowledged", func() error {
			waiting := l.Underlay.Run("ss -Htn state established | awk '$2 != 0'")
			return lab.Expect(waiting == "", "%s", waiting)
		})
		before := dropCount(east, "unmasqueraded")
		east.Run("conntrack -D -p tcp --reply-dst %s 2>&1", east.Addresses[family])
		lab.Must(t, conn.Close())
		lab.Eventually(t, "the FIN is dropped", func() error {
			return lab.Expect(dropCount(east, "unmasqueraded") > before, "none is counted")
		})
		awaitEvent(t, east, api.VerdictDropped, "unmasqueraded", web.Addresses[family], lab.Echo(server))
	}
	web.MustReach(l.Underlay.Addresses...)
	for _, frame := range wire.Frames() {
		if source := sourceOf(frame); slices.Contains(web.Addresses, source) {
			t.Fatalf("a packet left the node from %s", source)
		}
	}
}

// sourceOf returns the source of the IP packet in a frame, if it holds one.
func sourceOf(frame []byte) netip.Addr {
	switch be.Uint16(frame[12:]) {
	case openflow.EthTypeIPv4:
		return netip.AddrFrom4([4]byte(frame[26:]))
	case openflow.EthTypeIPv6:
		return netip.AddrFrom16([16]byte(frame[22:]))
	}
	return netip.Addr{}
}
