package e2e

import (
	"fmt"
	"net/netip"
	"syscall"
	"testing"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// mustCarryLargePackets exchanges full segments, and datagrams of several fragments. The first of those may only teach the MTU.
func mustCarryLargePackets(t *testing.T, from *lab.Host, targets ...netip.AddrPort) {
	t.Helper()
	for _, to := range targets {
		for protocol, size := range map[string]int{"tcp": 100_000, "udp": 5_000} {
			isService := to.Port() != lab.EchoPort
			if protocol == "udp" && isService && !lab.KernelDatapath() {
				continue // docs/ovs.md lists this among that datapath's limits
			}
			lab.Eventually(t, fmt.Sprintf("%s exchanges large packets with %s over %s", from.Name, to, protocol), func() error {
				conn, err := from.Dial(protocol, 0, to)
				if err != nil {
					return err
				}
				defer conn.Close()
				_, err = lab.Exchange(conn, size)
				return err
			})
		}
	}
}

func echoes(addrs ...netip.Addr) (targets []netip.AddrPort) {
	for _, addr := range addrs {
		targets = append(targets, lab.Echo(addr))
	}
	return targets
}

func TestTrafficOfPodsWhoseMTUHasBecomeTooHighGoesOn(t *testing.T) {
	t.Parallel()
	l := startConfigured(t, lab.Spec{Kubernetes: true, Families: lab.DualStack}, "", "east", "west")
	east, west := l.Nodes[0], l.Nodes[1]
	web, client, db := east.Pod("web"), east.Pod("client"), west.Pod("db")
	service := l.API.Expose("db", "Cluster", west, db.Addresses)
	east.WaitService("db", hasEndpoints)
	frontends := service.ClusterIPs
	if !lab.KernelDatapath() {
		frontends = frontends[:1] // docs/ovs.md says why that datapath cannot tell an IPv6 client
	}
	tr := newTraffic(t)
	tr.between(web, db.Addresses[0], frontends...)

	for _, n := range l.Nodes {
		n.Run("ip link set %s mtu 1400", n.Uplink)
		n.WaitWarning("old MTU 1450 in place of 1350")
	}
	for _, n := range l.Nodes {
		n.Run("ip link set eth0 mtu 1400")
		l.Underlay.Run("ip link set %s mtu 1400", n.Port("eth0"))
	}
	// This pod has learned no MTU yet.
	mustCarryLargePackets(t, client.Host, frontends...)
	mustCarryLargePackets(t, client.Host, echoes(db.Addresses...)...)
	mustCarryLargePackets(t, client.Host, echoes(l.Underlay.Addresses...)...)

	young := east.Pod("young")
	mustCarryLargePackets(t, client.Host, echoes(young.Addresses...)...)
	mustCarryLargePackets(t, db.Host, echoes(young.Addresses...)...)
	mustCarryLargePackets(t, east.Host, echoes(young.Addresses...)...)
	tr.mustHaveSurvived()

	t.Log("the limits go with the last such pod")
	lab.Must(t, web.Del())
	lab.Must(t, client.Del())
	lab.Eventually(t, "east has none", func() error {
		state := east.Run("ip route; ip -6 route; ip link show %s", api.Gateway) + fmt.Sprint(east.Flows())
		return lacks(state, "mtu 1450", "mtu lock", "check_pkt_larger")
	})
}

func TestLargeDatagramsReachANodeWithSmallerFramesAndPodsWithAnOlderMTU(t *testing.T) {
	t.Parallel()
	l := startConfigured(t, lab.Spec{Kubernetes: true, Families: lab.DualStack}, "mtu: 1300", "east", "west")
	east, west := l.Nodes[0], l.Nodes[1]
	old := west.Pod("old")
	l.Underlay.Run("ip link set %s mtu 9000", east.Port("eth0"))
	east.Run("ip link set eth0 mtu 9000; ip link set %s mtu 9000", east.Uplink)
	for n, mtu := range map[*lab.Node]int{east: 8950, west: 1450} {
		configure(n, "")
		n.WaitStatus("has the new MTU", func(s api.Status) error { return lab.Expect(s.MTU == mtu, "it has %d", s.MTU) })
	}
	web, db := east.Pod("web"), west.Pod("db")
	mustCarryLargePackets(t, web.Host, echoes(old.Addresses...)...)
	mustCarryLargePackets(t, db.Host, echoes(old.Addresses...)...)
	mustCarryLargePackets(t, web.Host, echoes(db.Addresses...)...)
	mustCarryLargePackets(t, east.Host, echoes(db.Addresses...)...)

	lab.Must(t, old.Del())
	lab.Eventually(t, "the path widens", func() error { return lab.Holds(east.Run("ip route show 10.244.2.0/24"), "mtu 1450") })
}

func TestUnmasqueradedCallToAFloatingAddressIsDroppedWithAReasonOfItsOwn(t *testing.T) {
	l, web, _ := pair(t, lab.Spec{Flags: []string{"--masquerade-exempt=192.0.2.0/24"}})
	west := l.Nodes[1]
	floating := netip.MustParseAddr("192.0.2.200")
	west.Run("ip address add %s/32 dev %s", floating, west.Uplink)
	west.Serve()
	lab.Eventually(t, "west counts the call", func() error {
		whisper(t, []netip.Addr{floating}, web.Host)
		return lacks(metrics(west), `{reason="exempt_call"} 0`)
	})
	lab.Must(t, lab.Holds(metrics(west), `{reason="exempt_call"}`, `{reason="forged_source"} 0`))

	l.Nodes[0].Agent.Stop(syscall.SIGTERM)
	l.Flags = []string{"--masquerade-exempt=192.0.2.0/25"}
	l.Nodes[0].StartAgent()
	web.Call(lab.Echo(floating))
}
