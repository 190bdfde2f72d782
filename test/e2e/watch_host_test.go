package e2e

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// awaitEvent waits until a node's history has a packet with a verdict and a reason, and returns its event.
func awaitEvent(t *testing.T, n *lab.Node, verdict api.Verdict, reason string, from netip.Addr, to netip.AddrPort) (e api.Event) {
	t.Helper()
	lab.Eventually(t, fmt.Sprintf("%s has %s a packet from %s to %s as %s", n.Name, verdict, from, to, reason), func() error {
		out := ctl(t, n.Host, "watch --since 1h -o json", 0)
		for line := range strings.Lines(out) {
			e = api.Event{}
			_ = json.Unmarshal([]byte(line), &e) // other lines fit nothing
			destination := netip.AddrPortFrom(e.Destination.Address, e.Destination.Port)
			if e.Verdict == verdict && e.Reason == reason && e.Source.Address == from && destination == to {
				return nil
			}
		}
		return fmt.Errorf("it has:\n%.4000s", out)
	})
	return e
}

// holdLogGroup listens to Plait's NFLOG group in a node, as another program might.
func holdLogGroup(t *testing.T, n *lab.Node) {
	t.Helper()
	var conn *netlink.Conn
	lab.Must(t, n.Do(func() (err error) {
		conn, err = netlink.Dial(unix.NETLINK_NETFILTER, nil)
		return err
	}))
	t.Cleanup(func() { _ = conn.Close() })
	const config, command, bind, group = unix.NFNL_SUBSYS_ULOG<<8 | 1, 1, 1, 28780
	attributes, err := netlink.MarshalAttributes([]netlink.Attribute{{Type: command, Data: []byte{bind}}})
	lab.Must(t, err)
	_, err = conn.Execute(netlink.Message{
		Header: netlink.Header{Type: config, Flags: netlink.Request | netlink.Acknowledge},
		Data:   append(be.AppendUint16([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0}, group), attributes...),
	})
	lab.Must(t, err)
}

func TestWatchAccountsForWhatNftablesDropsAndDoesNotCopy(t *testing.T) {
	l, east := single(t, lab.Spec{Flags: []string{"--drop-history=false"}})
	noisy, quiet := east.Pod("noisy"), east.Pod("quiet")
	noisy.MustReach(l.Underlay.Addresses[0])
	tunnelPort := netip.AddrPortFrom(l.Underlay.Addresses[0], 4789)
	waitUnheard := func() {
		lab.Eventually(t, "the agent takes no copies", func() error {
			listeners := east.Run("cat /proc/net/netfilter/nfnetlink_log")
			return lab.Expect(listeners == "", "the listeners are %s", listeners)
		})
	}
	waitUnheard()

	w := startWatch(t, east.Host, "--dropped")
	w.await(`nftables has dropped packets as forged_tunnel, more than`, sending(t, noisy.Host, tunnelPort, 100))
	sending(t, noisy.Host, tunnelPort, 100)()
	sending(t, quiet.Host, tunnelPort, 1)()
	w.await(`dropped .*quiet -> .*UDP 4789.*forged_tunnel`, func() {})
	w.Stop(syscall.SIGINT)
	waitUnheard()
	lab.Must(t, lab.Expect(east.Status().Counters.Repairs == 0, "the agent has repaired something:\n%s", east.Agent.Log()))

	t.Log("another program has the group")
	holdLogGroup(t, east)
	east.RestartAgent(syscall.SIGTERM)
	w = startWatch(t, east.Host, "--dropped")
	before := dropCount(east, "forged_tunnel")
	sending(t, quiet.Host, tunnelPort, 3)()
	waitDropCount(t, east, "forged_tunnel", before+3)
	w.await(`nftables has dropped packets as forged_tunnel, but cannot copy them`, func() {})
	log := east.Agent.Log()
	lab.Must(t, lab.Expect(strings.Count(log, "another program listens to NFLOG group") == 1, "the log is:\n%s", log))
}
