package e2e

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/test/lab"
)

// web, cache ── east ══ tunnel ══ west ── db
func TestTrafficCrossesEachTunnel(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		tunnel       string
		families     lab.Families
		ipv6Underlay bool
		mtu          int
	}{
		{"vxlan", lab.IPv4, false, 1450},
		{"gre", lab.DualStack, false, 1458},
		{"geneve", lab.DualStack, false, 1450},
		{"vxlan", lab.IPv6, false, 1450},
		{"vxlan", lab.DualStack, true, 1430},
		{"gre", lab.DualStack, true, 1438},
		{"geneve", lab.IPv6, true, 1430},
	} {
		underlay := map[bool]string{false: "ipv4", true: "ipv6"}[c.ipv6Underlay]
		name := fmt.Sprintf("%s/%s/over-%s", c.tunnel, []string{"ipv4", "ipv6", "dual"}[c.families], underlay)
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			spec := lab.Spec{Families: c.families, IPv6Underlay: c.ipv6Underlay, Flags: []string{"--tunnel", c.tunnel}}
			l := lab.Start(t, spec, "east", "west")
			east, west := l.Nodes[0], l.Nodes[1]
			wire := l.Underlay.Tap(east.Port("eth0"))
			web, cache, db := east.Pod("web"), east.Pod("cache"), west.Pod("db")
			east.Serve()
			west.Serve()

			web.MustReach(slices.Concat(cache.Addresses, db.Addresses, east.Gateways(), west.Gateways())...)
			db.MustReach(web.Addresses...)
			east.MustReach(slices.Concat(web.Addresses, db.Addresses)...)
			for i, addr := range db.Addresses {
				family := addr.BitLen() / 128
				web.MustReach(east.Addresses[family], west.Addresses[family], l.Underlay.Addresses[family])
				if seen := web.Call(lab.Echo(addr)).Client; seen != web.Addresses[i] {
					t.Errorf("db sees web as %s, not as %s", seen, web.Addresses[i])
				}
				lab.Must(t, errors.Join(web.Ping(addr, c.mtu), east.Ping(addr, c.mtu)))
				if err := web.Ping(addr, c.mtu+1); !errors.Is(err, syscall.EMSGSIZE) {
					t.Errorf("a packet of %d bytes to %s: %v, where the pod's own kernel should refuse it", c.mtu+1, addr, err)
				}
			}

			packets := unwrap(wire.Frames())
			if len(packets) == 0 {
				t.Error("the underlay carried no tunnel packet")
			}
			for _, p := range packets {
				inner := be.Uint16(p.inner[12:])
				if p.kind != c.tunnel || inner == openflow.EthTypeARP || p.from.Is6() != c.ipv6Underlay {
					t.Fatalf("the underlay carried %s from %s, with Ethernet type %#x inside", p.kind, p.from, inner)
				}
			}
			for _, reason := range []string{"spoofed", "invalid", "unknown_peer", "misdirected", "no_route"} {
				if n := east.Dropped(reason); n != 0 {
					t.Errorf("east dropped %d packets of a healthy network as %s", n, reason)
				}
			}
			if repairs := east.Status().Counters.Repairs; repairs != 0 {
				t.Errorf("the agent counted %d repairs where nobody interfered", repairs)
			}
		})
	}
}

func TestTrafficUnderAnotherAddressOrMACIsDropped(t *testing.T) {
	l, web, db := pair(t, lab.Spec{})
	east := l.Nodes[0]
	cache := east.Pod("cache")
	out, in := web.Tap("eth0"), db.Tap("eth0")
	own, other := web.Addresses[0], cache.Addresses[0]
	send := func(mac openflow.MAC, from netip.Addr, text string) {
		out.Send(udpFrame(flows.GatewayMAC(), mac, netip.AddrPortFrom(from, 1000), netip.AddrPortFrom(db.Addresses[0], 9), text))
	}
	send(flows.PodMAC(own), other, "forged address")
	send(flows.PodMAC(other), own, "forged MAC")
	send(flows.PodMAC(other), other, "forged both")
	out.Send(arpRequest(flows.PodMAC(own), other, east.Gateways()[0]))
	send(flows.PodMAC(own), own, "honest")

	lab.Eventually(t, "the honest packet arrives", func() error {
		return lab.Holds(string(bytes.Join(in.Frames(), nil)), "honest")
	})
	east.WaitDropped("spoofed", 4)
	if bytes.Contains(bytes.Join(in.Frames(), nil), []byte("forged")) {
		t.Error("a forged packet reached db")
	}
}

func TestTrafficFromAPodCannotBypassTheSwitch(t *testing.T) {
	l, web, db := pair(t, lab.Spec{})
	east := l.Nodes[0]
	east.Run("sysctl -qw net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.%s.rp_filter=0", web.Link())
	hostEnd := east.MAC(web.Link())
	out, in := web.Tap("eth0"), db.Tap("eth0")
	own, to := web.Addresses[0], netip.AddrPortFrom(db.Addresses[0], 9)
	out.Send(udpFrame(hostEnd, flows.PodMAC(own), netip.MustParseAddrPort("10.244.1.99:1000"), to, "forged"))
	east.WaitDropped("spoofed", 1)
	out.Send(udpFrame(hostEnd, flows.PodMAC(own), netip.AddrPortFrom(own, 1000), to, "honest"))
	lab.Eventually(t, "the honest packet arrives", func() error {
		return lab.Holds(string(bytes.Join(in.Frames(), nil)), "honest")
	})
	if bytes.Contains(bytes.Join(in.Frames(), nil), []byte("forged")) {
		t.Error("the host's kernel forwarded a packet that the switch dropped")
	}
}

func TestTrafficARPIsAnsweredInTheSwitchButNotProbesOrAnnouncements(t *testing.T) {
	_, east := single(t, lab.Spec{})
	web, cache := east.Pod("web"), east.Pod("cache")
	out, bystander := web.Tap("eth0"), cache.Tap("eth0")
	own := web.Addresses[0]
	mac := flows.PodMAC(own)
	out.Send(arpRequest(mac, netip.IPv4Unspecified(), own))
	out.Send(arpRequest(mac, own, own))
	out.Send(arpRequest(mac, own, netip.MustParseAddr("10.244.1.99")))
	out.Send(arpRequest(mac, own, cache.Addresses[0]))

	arps := func(tap *lab.Tap) [][]byte {
		isOther := func(f []byte) bool { return be.Uint16(f[12:]) != openflow.EthTypeARP }
		return slices.DeleteFunc(slices.Clone(tap.Frames()), isOther)
	}
	east.WaitDropped("unanswered_arp", 2)
	lab.Eventually(t, "a reply comes", func() error { return lab.Expect(len(arps(out)) > 0, "none has") })
	replies := arps(out)
	if len(replies) != 1 || openflow.MAC(replies[0][22:28]) != flows.PodMAC(cache.Addresses[0]) {
		t.Errorf("the replies are %x, where one should give the MAC of cache", replies)
	}
	if flooded := arps(bystander); len(flooded) > 0 {
		t.Errorf("another pod heard %x", flooded)
	}
}

func TestTrafficInFragmentsCrossesTheTunnel(t *testing.T) {
	_, web, db := pair(t, lab.Spec{Families: lab.DualStack})
	for _, addr := range db.Addresses {
		conn, err := web.Dial("udp", 0, lab.Echo(addr))
		lab.Must(t, err)
		defer conn.Close()
		if _, err := lab.Exchange(conn, 5000); err != nil {
			t.Errorf("a datagram of 5,000 bytes to %s: %v", addr, err)
		}
	}
}

func TestTrafficKeepsItsTunnelSourceWhenRoutesPreferAnother(t *testing.T) {
	l, web, db := pair(t, lab.Spec{})
	east, west := l.Nodes[0], l.Nodes[1]
	east.Run("ip address add 192.0.2.99/24 dev %s; ip route add %s dev %[1]s src 192.0.2.99", east.Uplink, west.Member.Address)
	east.Run("ovs-appctl revalidator/purge")
	wire := l.Underlay.Tap(west.Port("eth0"))
	web.MustReach(db.Addresses...)
	for _, p := range unwrap(wire.Frames()) {
		if p.from != east.Member.Address && p.from != west.Member.Address {
			t.Fatalf("a tunnel packet came from %s", p.from)
		}
	}
}

func TestAddReturnsOnlyWhenThePodIsReachable(t *testing.T) {
	_, east := single(t, lab.Spec{})
	first := east.Pod("first")
	for i := range 10 {
		pod := east.Sandbox(fmt.Sprint("pod", i))
		lab.Must(t, pod.Add())
		lab.Must(t, pod.Ping(first.Addresses[0], 100))
	}
}

func TestTrafficOfManyConnectionsSharesTheDatapathsFlows(t *testing.T) {
	l, web, db := pair(t, lab.Spec{})
	l.Nodes[0].Vsctl("set Open_vSwitch . other_config:max-idle=600000") // so that none expires before it is counted
	// The slack is for a retransmission or a reset, which takes another path once.
	const slack = 4
	if few, many := lab.CachedFlows(web, db, 10), lab.CachedFlows(web, db, 1000); few == 0 || many > few+slack {
		t.Errorf("the datapath has %d flows after 10 connections, and %d after 1,000 more", few, many)
	}
}
