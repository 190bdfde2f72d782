package e2e

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// waitSeenAs waits until a server sees the caller under the given address.
func waitSeenAs(t *testing.T, caller *lab.Pod, server, want netip.Addr) {
	t.Helper()
	for _, protocol := range []string{"udp", "tcp"} {
		lab.Eventually(t, server.String()+" sees the right address over "+protocol, func() error {
			answer, err := caller.Ask(protocol, lab.Echo(server))
			return cmp.Or(err, lab.Expect(answer.Client == want, "it sees %s in place of %s", answer.Client, want))
		})
	}
}

func TestTrafficLeavesTheClusterMasqueradedUnlessTurnedOffOrExempt(t *testing.T) {
	l, web, db := pair(t, lab.Spec{Families: lab.DualStack})
	east, west := l.Nodes[0], l.Nodes[1]
	east.Serve()
	west.Serve()
	outside, router := l.Underlay.Addresses, []netip.Addr{lab.Router, netip.MustParseAddr("2001:db8::1")}
	for i, subnet := range east.Member.Subnets {
		l.Underlay.Run("ip route add %s via %s", subnet, east.Addresses[i])
	}
	for _, c := range []struct {
		flags              string
		outside, theRouter []netip.Addr
	}{
		{"", east.Addresses, east.Addresses},
		{"--masquerade-exempt=198.51.100.0/24,198.51.100.0/25,2001:db8:ffff::/48,192.0.2.12/32", web.Addresses, east.Addresses},
		{"--masquerade=false", web.Addresses, web.Addresses},
	} {
		east.RestartAgent(syscall.SIGTERM, strings.Fields(c.flags)...)
		for i := range 2 {
			waitSeenAs(t, web, outside[i], c.outside[i])
			waitSeenAs(t, web, router[i], c.theRouter[i])
			waitSeenAs(t, web, db.Addresses[i], web.Addresses[i])
			waitSeenAs(t, web, east.Gateways()[i], web.Addresses[i])
		}
		waitSeenAs(t, web, west.Addresses[0], east.Addresses[0])
	}

	north := l.AddNode("north")
	l.Register(north.Member)
	north.StartAgent()
	north.WaitReady()
	north.Serve()
	waitSeenAs(t, web, north.Addresses[0], east.Addresses[0])
}

func TestTrafficFromAPodCannotPassForTunnelPackets(t *testing.T) {
	t.Parallel()
	for _, tunnel := range []string{"vxlan", "gre"} {
		t.Run(tunnel, func(t *testing.T) {
			l, web, db := pair(t, lab.Spec{Flags: []string{"--tunnel", tunnel}})
			east, west := l.Nodes[0], l.Nodes[1]
			cache := east.Pod("cache")
			west.Serve()
			web.MustReach(west.Addresses[0])
			out, wire, taps := web.Tap("eth0"), l.Underlay.Tap(east.Port("eth0")), []*lab.Tap{db.Tap("eth0"), cache.Tap("eth0")}
			forge := func(node, from, victim netip.Addr) {
				source := netip.AddrPortFrom(from, 1)
				target := netip.AddrPortFrom(victim, 9)
				inner := udpFrame(flows.GatewayMAC(), flows.NextHopMAC(), source, target, "forged")
				own := netip.AddrPortFrom(web.Addresses[0], 5000)
				vxlan := "\x08\x00\x00\x00\x00\x00\x01\x00" + string(inner)
				frame := udpFrame(flows.GatewayMAC(), flows.PodMAC(own.Addr()), own, netip.AddrPortFrom(node, 4789), vxlan)
				if tunnel == "gre" {
					gre := append([]byte{0x20, 0, 0x65, 0x58, 0, 0, 0, 1}, inner...)
					frame = ipFrame(flows.GatewayMAC(), flows.PodMAC(own.Addr()), own.Addr(), node, protocolGRE, gre)
				}
				out.Send(frame)
			}
			forge(west.Addresses[0], cache.Addresses[0], db.Addresses[0])
			forge(east.Addresses[0], db.Addresses[0], cache.Addresses[0])
			forge(east.Gateways()[0], db.Addresses[0], cache.Addresses[0])
			waitDropCount(t, east, "forged_tunnel", 2)
			web.MustReach(west.Addresses[0], db.Addresses[0], cache.Addresses[0])
			for _, tap := range append(taps, wire) {
				if strings.Contains(string(slices.Concat(tap.Frames()...)), "forged") {
					t.Error("a forged tunnel packet got through")
				}
			}
			if entries := east.Run("conntrack -L -s %s -d %s 2>/dev/null", east.Addresses[0], west.Addresses[0]); entries != "" {
				t.Errorf("outer packets are tracked:\n%s", entries)
			}
		})
	}
}

func TestTrafficPassesAForwardChainThatDrops(t *testing.T) {
	t.Parallel()
	for name, rule := range map[string]string{
		"policy":    "-P FORWARD DROP",
		"last rule": "-A FORWARD -j REJECT --reject-with icmp-port-unreachable",
	} {
		t.Run(name, func(t *testing.T) {
			l, east := single(t, lab.Spec{})
			const own = "-A FORWARD -d 203.0.113.9/32 -j DROP"
			east.Run("iptables-nft %s; iptables-nft %s", own, rule)
			east.Pod("web").MustReach(l.Underlay.Addresses[0])
			rules := east.Run("iptables-nft -S FORWARD")
			lab.Must(t, lab.Holds(rules, rule, own+"\n-A FORWARD -"))
		})
	}
}

func TestFirewalldGetsAClearWordOnWhatToAllow(t *testing.T) {
	_, east := single(t, lab.Spec{})
	east.Run("nft add table inet firewalld")
	east.WaitWarning("firewalld", "--zone=trusted --add-interface=plait-tun0", "--add-port=4789/udp")
	east.Run(`nft 'table inet firewalld {
		chain zones { iifname "plait-tun0" accept; }
		chain through { type filter hook forward priority 10; jump zones; }
	}'`)
	east.WaitStatus("sees that the advice was taken", func(s api.Status) error {
		return lab.Expect(len(s.Warnings) == 0, "%s", s.Warnings)
	})
}
