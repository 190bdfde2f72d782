package nft

import (
	"errors"
	"net"
	"net/netip"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/internal/nflog"
	"github.com/plait-net/plait/test/lab"
)

var (
	closed     = LogChain{Name: "closed", Verdict: Drop()}
	closedPort = netip.MustParseAddrPort("127.0.0.1:9")
)

// closePort returns the keeper of a table that drops what is sent to closedPort.
func closePort(t *testing.T, conn *Conn) (*Keeper, *Table) {
	t.Helper()
	lab.Must(t, exec.Command("ip", "link", "set", "lo", "up").Run())
	table := &Table{LogChains: []LogChain{closed}}
	hook := Hook{Type: nftables.ChainTypeFilter, Number: *nftables.ChainHookOutput, Priority: *nftables.ChainPriorityFilter}
	toPort := DestinationPorts(closedPort.Port(), closedPort.Port())
	table.AddChain("out", hook).Add("", Protocol(unix.IPPROTO_UDP), toPort, closed.Goto())
	keeper := conn.Keeper("ours", func() {})
	mustSync(t, keeper, table, Restored)
	return keeper, table
}

// mustBeDropped sends some large datagrams to closedPort. The kernel tells a local sender of each drop.
func mustBeDropped(t *testing.T, source netip.Addr, count int) {
	t.Helper()
	socket, err := net.ListenUDP("udp4", &net.UDPAddr{IP: source.AsSlice()})
	lab.Must(t, err)
	defer socket.Close()
	for range count {
		if _, err := socket.WriteToUDPAddrPort(make([]byte, 1000), closedPort); !errors.Is(err, unix.EPERM) {
			t.Fatalf("a datagram from %s was not dropped: %v", source, err)
		}
	}
}

func unlogged(t *testing.T) int {
	t.Helper()
	counts, err := Counts("ours")
	lab.Must(t, err)
	return int(counts[closed.UnloggedCounter()])
}

func TestNoisySourceHidesNoOtherAndEveryPacketIsDroppedAndAccountedFor(t *testing.T) {
	const flood = 2000
	noisy, quiet := netip.MustParseAddr("127.0.0.2"), netip.MustParseAddr("127.0.0.3")
	conn := dial(t)
	lab.Must(t, conn.EnableLog())
	keeper, table := closePort(t, conn)
	reader, err := nflog.Listen()
	lab.Must(t, err)
	defer reader.Close()
	defer time.AfterFunc(lab.Patience(), reader.Close).Stop()

	mustBeDropped(t, noisy, flood)
	mustBeDropped(t, quiet, 1)
	var sources []netip.Addr
	for !slices.Contains(sources, quiet) {
		packets, err := reader.Read()
		lab.Must(t, err)
		for _, packet := range packets {
			if packet.Prefix != closed.Name || len(packet.Data) != nflog.SnapLength {
				t.Fatalf("the log has %d bytes from the chain %q", len(packet.Data), packet.Prefix)
			}
			sources = append(sources, netip.AddrFrom4([4]byte(packet.Data[ipv4SourceOffset:])))
		}
	}
	if logged, left := len(sources), unlogged(t); logged+left != flood+1 || left < flood/2 {
		t.Errorf("of %d packets, %d were logged and %d were not", flood+1, logged, left)
	}

	// More sources than the set has room for.
	for i := range mostSources + 100 {
		mustBeDropped(t, netip.AddrFrom4([4]byte{127, 1, byte(i >> 8), byte(i)}), 1)
	}
	mustSync(t, keeper, table, Unchanged)
}

func TestChainStillDropsIfAnotherProgramHasTheGroup(t *testing.T) {
	other, err := nflog.Listen()
	lab.Must(t, err)
	defer other.Close()
	conn := dial(t)
	if err := conn.EnableLog(); err == nil || err.Error() != "another program listens to NFLOG group 28780" {
		t.Errorf("EnableLog gives %v", err)
	}
	closePort(t, conn)
	mustBeDropped(t, closedPort.Addr(), 3)
	if left := unlogged(t); left != 3 {
		t.Errorf("%d of 3 packets were kept from the other program", left)
	}
}
