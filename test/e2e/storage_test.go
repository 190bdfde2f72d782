package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// makeReadOnly mounts a node's folder read-only. Unmounting the folder undoes that.
func makeReadOnly(n *lab.Node, dir string) {
	n.Run("mkdir -p %s; mount --bind %[1]s %[1]s; mount -o remount,bind,ro %[1]s", dir)
}

func TestReadOnlyCNIFolderIsNamedInTheLog(t *testing.T) {
	for _, dir := range []string{filepath.Dir(lab.ConfFile), lab.BinDir} {
		t.Run(filepath.Base(dir), func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Spec{})
			east := l.AddNode("east")
			l.Register(east.Member)
			makeReadOnly(east, dir)
			east.StartAgent()
			east.WaitLog(dir + ": read-only file system")
			east.Run("umount %s", dir)
			east.WaitReady()
		})
	}
}

func TestAgentStartsWithAReadOnlyLeaseFolderAndSparesRunningPods(t *testing.T) {
	_, east := single(t, lab.Spec{})
	running := east.Pod("running")
	unleased := east.Pod("unleased")
	gone := east.Pod("gone")
	east.Agent.Stop(syscall.SIGKILL)
	// The next agent will want to write one lease, and to remove another.
	east.Run("rm %s/%s", lab.LeaseDir, unleased.Addresses[0])
	gone.Vanish()
	makeReadOnly(east, lab.LeaseDir)

	east.StartAgent()
	east.WaitStatus("knows the pods", func(s api.Status) error { return lab.Expect(s.Pods == 2, "it has %d", s.Pods) })
	east.WaitUnready(lab.LeaseDir, "read-only file system")
	running.MustReach(unleased.Addresses...)
	mustFail(t, east.Sandbox("refused").Add(), lab.LeaseDir, "read-only file system")

	east.Run("umount %s", lab.LeaseDir)
	east.WaitReady()
	east.Pod("web").MustReach(running.Addresses...)
}

// fillConntrack sends datagrams to so many of a node's loopback addresses. Each leaves an entry in its conntrack table.
func fillConntrack(t *testing.T, n *lab.Node, entries int) {
	t.Helper()
	var socket *net.UDPConn
	lab.Must(t, n.Do(func() (err error) {
		socket, err = net.ListenUDP("udp4", nil)
		return err
	}))
	defer socket.Close()
	port := socket.LocalAddr().(*net.UDPAddr).AddrPort().Port()
	addr := netip.MustParseAddr("127.0.0.1")
	for range entries {
		_, err := socket.WriteToUDPAddrPort(nil, netip.AddrPortFrom(addr, port))
		lab.Must(t, err)
		addr = addr.Next()
	}
}

// peakHeap returns the most memory that the agent's heap has had, in MiB.
func peakHeap(t *testing.T, n *lab.Node) float64 {
	t.Helper()
	text := regexp.MustCompile(`(?m)^go_memstats_heap_sys_bytes (\S+)`).FindStringSubmatch(metrics(n))[1]
	bytes, err := strconv.ParseFloat(text, 64)
	lab.Must(t, err)
	return bytes / (1 << 20)
}

func TestDelNeedsNoMemoryForOtherConnections(t *testing.T) {
	const allowedMiB = 16 // a copy of 150,000 entries takes over twice as much
	entries := 150_000
	limit, _ := os.ReadFile("/proc/sys/net/netfilter/nf_conntrack_max")
	if room, err := strconv.Atoi(strings.TrimSpace(string(limit))); err == nil {
		entries = min(entries, room*9/10)
	}
	l, east := single(t, lab.Spec{})
	web := east.Pod("web")
	east.Run("echo 600 >/proc/sys/net/netfilter/nf_conntrack_udp_timeout")
	fillConntrack(t, east, entries)
	web.MustReach(l.Underlay.Addresses[0])

	before := peakHeap(t, east)
	lab.Must(t, web.Del())
	// The lease goes after the connections.
	lab.Eventually(t, "the address is free", func() error { return lab.Expect(len(east.Leases()) == 0, "it is leased") })
	growth := peakHeap(t, east) - before
	t.Logf("the heap grew by %.0f MiB beside %d entries", growth, entries)
	if growth > allowedMiB {
		t.Errorf("that is more than %d MiB", allowedMiB)
	}

	table := east.Run("conntrack -L 2>/dev/null")
	if strings.Contains(table, fmt.Sprintf("=%s ", web.Addresses[0])) {
		t.Error("the pod's connections are still there")
	}
	if left := strings.Count(table, "[UNREPLIED]"); left < entries {
		t.Errorf("only %d of the %d other connections are left", left, entries)
	}
}
