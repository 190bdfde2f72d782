package e2e

import (
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// cachedAfterScan sends a datagram to each of so many addresses of a network,
// and returns how many IPv6 flows the sender's datapath then holds.
func cachedAfterScan(t *testing.T, from *lab.Pod, network netip.Addr, count int) int {
	t.Helper()
	from.Node.Run("ovs-appctl revalidator/purge")
	var socket *net.UDPConn
	lab.Must(t, from.Do(func() (err error) {
		socket, err = net.ListenUDP("udp6", nil)
		return err
	}))
	defer socket.Close()

	const batch = 100 // fewer than the switch can queue
	target := network
	for sent := 1; sent <= count; sent++ {
		target = target.Next()
		_, err := socket.WriteToUDPAddrPort([]byte("scan"), netip.AddrPortFrom(target, 9))
		lab.Must(t, err)
		if sent%batch == 0 {
			from.WaitPing(from.Node.Gateways()[1]) // the switch has then seen the batch
		}
	}
	return strings.Count(from.Node.Run("ovs-appctl dpctl/dump-flows"), "eth_type(0x86dd)")
}

func TestTrafficToManyIPv6AddressesCostsFewDatapathFlows(t *testing.T) {
	l, web, db := pair(t, lab.Spec{Families: lab.DualStack})
	east := l.Nodes[0]
	addresses := 10_000
	if lab.Slow() {
		addresses = 1000
	}
	const few = 60
	networks := []netip.Addr{netip.MustParseAddr("fd00:244:0:1::1:0"), netip.MustParseAddr("fd00:244:0:2::1:0")}
	if lab.KernelDatapath() {
		// The userspace datapath reads the whole destination of all that goes to
		// the host, to see whether it is a tunnel packet. The lab has no route to this network.
		networks = append(networks, netip.MustParseAddr("2001:db8:5::"))
	}
	// Policies match single addresses, as these flows of an operator do.
	for _, table := range []string{"50", "60"} {
		const rule = "cookie=0x70ff000000000000,priority=60,ipv6,ipv6_dst=fd00:244:0:2::99,actions=drop"
		east.Ofctl("add-flow", "table="+table+","+rule)
	}

	// A bridge from an earlier release has no prefixes, and gets them under traffic.
	const forget = `for row in $(ovs-vsctl --bare --columns _uuid list Flow_Table); do
		echo -- clear Flow_Table $row prefixes; done | xargs ovs-vsctl`
	east.Agent.Stop(syscall.SIGTERM)
	east.Run(forget)
	waitSteady(t, l)
	ping, stream := web.Flood(db.Addresses[1]), web.Stream(lab.Echo(db.Addresses[1]))
	east.StartAgent()
	east.WaitReady()
	east.Settle()
	mustLoseNothing(t, ping, stream)

	for _, network := range networks {
		cached := cachedAfterScan(t, web, network, addresses)
		t.Logf("%d addresses after %s: %d datapath flows", addresses, network, cached)
		if cached == 0 || cached > few {
			t.Errorf("that is not from 1 to %d", few)
		}
	}

	want := east.Vsctl("--bare --columns prefixes find Flow_Table name=Route")
	lab.Must(t, lab.Holds(want, "ipv6_dst"))
	east.Vsctl("set Flow_Table Route prefixes=none")
	east.WaitLog("repaired", "set flow_tables")
	have := east.Vsctl("--bare --columns prefixes find Flow_Table name=Route")
	lab.Must(t, lab.Expect(have == want, "the repair left the prefixes %q in place of %q", have, want))
}
