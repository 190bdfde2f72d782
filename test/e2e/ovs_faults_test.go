package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// exchangeDatagram sends one datagram to an echo service, and waits for it to come back.
func exchangeDatagram(from *lab.Pod, to netip.Addr, size int) error {
	conn, err := from.Dial("udp", 0, lab.Echo(to))
	if err != nil {
		return err
	}
	defer conn.Close()
	if _, err := lab.Exchange(conn, size); err != nil {
		return fmt.Errorf("a datagram of %d bytes to %s: %w", size, to, err)
	}
	return nil
}

func TestTrafficInFragmentsPassesAtTheLowestMTUsAndAfterOVSRestarts(t *testing.T) {
	for mtu, families := range map[string]lab.Families{"576": lab.IPv4, "1180": lab.IPv4, "1280": lab.DualStack} {
		if lab.Slow() && mtu == "576" {
			continue // the kernel's datapath has no lower limit, so one case below 1,200 bytes is enough there
		}
		t.Run(mtu, func(t *testing.T) {
			l, web, db := pair(t, lab.Spec{Families: families, Flags: []string{"--mtu", mtu}})
			mustPass := func() {
				for _, addr := range db.Addresses {
					lab.Eventually(t, "fragments pass", func() error { return exchangeDatagram(web, addr, 5000) })
				}
			}
			mustPass()
			l.Nodes[0].Vswitchd.Stop(syscall.SIGKILL)
			l.Nodes[0].StartVswitchd()
			l.Nodes[0].WaitLog("back into an empty switch")
			mustPass()
		})
	}
}

func TestTrafficInLargeDatagramsPassesUpToTheLimitAndABurstSparesOtherPods(t *testing.T) {
	_, east := single(t, lab.Spec{})
	web, db, noisy := east.Pod("web"), east.Pod("db"), east.Pod("noisy")
	web.MustReach(db.Addresses...)
	noisy.MustReach(db.Addresses...)
	largest := 65_000
	if !lab.KernelDatapath() {
		largest = 45_500 // 32 fragments, with room for the line that the echo service adds
	}
	lab.Must(t, exchangeDatagram(web, db.Addresses[0], largest))

	// On the userspace datapath these are lost, and some 3,000 of their fragments are held until they expire.
	for range 100 {
		conn, err := noisy.Dial("udp", 0, netip.AddrPortFrom(db.Addresses[0], 9))
		lab.Must(t, err)
		_, err = conn.Write(make([]byte, 46_000))
		lab.Must(t, errors.Join(err, conn.Close(), noisy.Ping(db.Addresses[0], 100)))
	}
	lab.Must(t, exchangeDatagram(web, db.Addresses[0], 5000))
}

func TestTrafficOfADeletedPodLeavesNoneOfItsManyConnections(t *testing.T) {
	_, east := single(t, lab.Spec{Families: lab.DualStack})
	neighbour, old := east.Pod("neighbour"), east.Pod("old")
	const each = 150
	for _, addr := range neighbour.Addresses {
		for port := range each {
			conn, err := old.Dial("udp", 20_000+port, lab.Echo(addr))
			lab.Must(t, err)
			_, err = lab.Exchange(conn, 1)
			lab.Must(t, errors.Join(err, conn.Close()))
		}
	}
	lab.Must(t, old.Do(func() error {
		gre, err := net.Dial("ip6:47", neighbour.Addresses[1].String())
		if err != nil {
			return err
		}
		_, err = gre.Write(make([]byte, 8))
		return errors.Join(err, gre.Close())
	}))
	old.MustReach(neighbour.Addresses...)
	neighbour.MustReach(old.Addresses...)
	neighbour.WaitPing(east.Gateways()[0])
	tracked := func(p *lab.Pod) (entries []string) {
		for entry := range strings.Lines(east.Run("ovs-appctl dpctl/dump-conntrack")) {
			names := func(addr netip.Addr) bool { return strings.Contains(entry, "="+addr.String()+",") }
			if names(p.Addresses[0]) || names(p.Addresses[1]) {
				entries = append(entries, entry)
			}
		}
		return entries
	}
	if count := len(tracked(old)); count < 2*each {
		t.Fatalf("the pod has only %d connections", count)
	}
	report := ctl(t, east.Host, "doctor", 0)
	keepsICMPv6 := strings.Contains(report, "ICMPv6 connections are left to time out")

	lab.Must(t, old.Del())
	var left []string
	for _, entry := range tracked(old) {
		if !keepsICMPv6 || !strings.HasPrefix(entry, "icmpv6,") {
			left = append(left, entry)
		}
	}
	if len(left) > 0 {
		t.Errorf("%d connections are left, such as %s", len(left), left[0])
	}
	if len(tracked(neighbour)) == 0 {
		t.Error("the neighbour has lost its connection to the gateway")
	}
}
