package inspect

import (
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
)

// The first packets to a peer can be lost while neighbours are resolved.
const (
	probeTries = 5
	probeWait  = 400 * time.Millisecond
	smallProbe = 100
)

// probe pings a bounded number of peers, over the underlay and through the tunnel.
func (e *exam) probe() {
	status, _ := e.status()
	survey, _ := host.TakeSurvey()
	underlay, err := survey.Underlay("", e.address())
	gateway, missing := net.InterfaceByName(api.Gateway)
	if err = errors.Join(err, missing); err != nil {
		e.note(Unknown, "", "", "%v", err)
		return
	}
	all := e.peers()
	for _, name := range e.Peers {
		if !slices.ContainsFunc(all, func(p api.Node) bool { return p.Name == name }) && name != e.name() {
			e.fail("plaitctl nodes lists them", "this node has no peer named %q", name)
		}
	}
	peers := slices.DeleteFunc(slices.Clone(all), func(p api.Node) bool {
		return otherTunnel(status, p) || len(e.Peers) > 0 && !slices.Contains(e.Peers, p.Name)
	})
	// Taking those that follow this node by name lets the nodes' samples cover the whole cluster.
	next := max(slices.IndexFunc(peers, func(p api.Node) bool { return p.Name > e.name() }), 0)
	peers = slices.Concat(peers[next:], peers[:next])[:min(len(peers), max(e.Probes, len(e.Peers)))]

	type answers struct{ underlay, underlayFull, overlay, overlayFull bool }
	results, failures := make([]answers, len(peers)), make([]error, 4*len(peers))
	var probes sync.WaitGroup
	slots := make(chan struct{}, 128)
	for i, peer := range peers {
		far, mtu := e.farGateway(peer), gateway.MTU
		if peer.MTU > smallProbe {
			mtu = min(mtu, peer.MTU)
		}
		for j, p := range []struct {
			answered *bool
			to       netip.Addr
			size     int
		}{
			{&results[i].underlay, peer.Address, smallProbe}, {&results[i].underlayFull, peer.Address, min(underlay.MTU, mtu+40)},
			{&results[i].overlay, far, smallProbe}, {&results[i].overlayFull, far, mtu},
		} {
			slots <- struct{}{}
			probes.Go(func() {
				defer func() { <-slots }()
				if *p.answered = true; p.to.IsValid() {
					*p.answered, failures[4*i+j] = ping(p.to, p.size)
				}
			})
		}
	}
	probes.Wait()
	if i := slices.IndexFunc(failures, func(err error) bool { return err != nil }); i >= 0 {
		e.note(Unknown, "", "", "cannot send probes: %v", failures[i])
		return
	}
	for i, peer := range peers {
		const lower = "correct the MTU along the path, or lower the mtu setting and recreate the pods"
		switch r := results[i]; {
		case r.overlay && r.overlayFull:
		case !r.overlay && !r.underlay:
			e.note(Fail, peer.Name, "check that the node is up, and the network between the two", "%s (%s) answers neither over the underlay nor through the tunnel: it is dead or cut off", peer.Name, peer.Address)
		case !r.overlay:
			e.note(Fail, peer.Name, "open the tunnel's port in both directions between the two, and run plaitctl doctor there",
				"the underlay to %s (%s) works, but the tunnel does not: a firewall drops it, or Plait is not running there", peer.Name, peer.Address)
		case !r.underlayFull && r.underlay:
			e.note(Fail, peer.Name, lower, "small packets reach %s, but large ones do not, even over the underlay: the path is an MTU black hole", peer.Name)
		default:
			e.note(Fail, peer.Name, lower, "small packets reach %s through the tunnel, but full-size ones do not: the path is an MTU black hole", peer.Name)
		}
	}
	e.pass("%d of %d peers were probed, and answer small and full-size packets", len(peers), len(all))
}

// farGateway returns a peer's gateway in a family that this node has too.
func (n *node) farGateway(peer api.Node) netip.Addr {
	for _, subnet := range peer.Subnets {
		if slices.ContainsFunc(n.subnets(), func(own netip.Prefix) bool { return own.Addr().Is4() == subnet.Addr().Is4() }) {
			return flows.Gateway(subnet)
		}
	}
	return netip.Addr{}
}

// ping reports whether an address answers a packet of the given size that may not be fragmented.
func ping(to netip.Addr, size int) (bool, error) {
	network, level, option, headers := "ip4:icmp", unix.IPPROTO_IP, unix.IP_MTU_DISCOVER, 28
	request, reply := icmp.Message{Type: ipv4.ICMPTypeEcho}, byte(ipv4.ICMPTypeEchoReply)
	if to.Is6() {
		network, level, option, headers = "ip6:ipv6-icmp", unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER, 48
		request.Type, reply = ipv6.ICMPTypeEchoRequest, byte(ipv6.ICMPTypeEchoReply)
	}
	conn, err := net.DialIP(network, nil, &net.IPAddr{IP: to.AsSlice()})
	if errors.Is(err, unix.ENETUNREACH) || errors.Is(err, unix.EHOSTUNREACH) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer conn.Close()
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), level, option, unix.IP_PMTUDISC_PROBE) })
	}
	id := rand.IntN(1 << 16)
	request.Body = &icmp.Echo{ID: id, Data: make([]byte, size-headers)}
	packet, err := request.Marshal(nil)
	buffer := make([]byte, size+100)
	for try := 0; try < probeTries && err == nil; try++ {
		_ = conn.SetDeadline(time.Now().Add(probeWait))
		_, _ = conn.Write(packet) // a refusal counts as no answer
		for n, _, failure := conn.ReadFrom(buffer); failure == nil; n, _, failure = conn.ReadFrom(buffer) {
			if n == len(packet) && buffer[0] == reply && int(buffer[4])<<8|int(buffer[5]) == id {
				return true, nil
			}
		}
	}
	return false, err
}
