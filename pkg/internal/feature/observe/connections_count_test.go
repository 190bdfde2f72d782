package observe

import (
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/conntrack"
)

// tcpEntry returns a connection from 10.0.0.CLIENT to a port of 10.0.1.1.
func tcpEntry(client byte, port int) conntrack.Entry {
	from := netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 0, 0, client}), 40000)
	to := netip.AddrPortFrom(netip.MustParseAddr("10.0.1.1"), uint16(port))
	return conntrack.Entry{
		Protocol: unix.IPPROTO_TCP,
		Original: conntrack.Tuple{Source: from, Destination: to},
		Reply:    conntrack.Tuple{Source: to, Destination: from},
	}
}

func unnamed(call api.Call) api.Call { return call }

func TestPortScanIsCountedAndHidesNoOtherPod(t *testing.T) {
	const scanned = 60_000
	open := newCensus(api.Filter{})
	for port := range scanned {
		open.add(tcpEntry(2, 1+port))
	}
	open.add(tcpEntry(3, 80))
	open.add(tcpEntry(3, 80))

	got := open.summary(unnamed)
	if first := got.Calls[0]; first.Source.Address.String() != "10.0.0.3" || first.Count != 2 || first.Unanswered != 2 {
		t.Errorf("the largest call is %+v", first)
	}
	if len(got.Calls) > mostCalls || len(got.Calls)-1+got.LeftOut != scanned {
		t.Errorf("%d calls are listed, and %d left out", len(got.Calls), got.LeftOut)
	}
	if len(got.Holders) != 2 || got.Holders[0].Count != scanned {
		t.Errorf("the holders are %+v", got.Holders)
	}
}

func TestCensusIsBoundedWhateverTheSources(t *testing.T) {
	open := newCensus(api.Filter{})
	entry := tcpEntry(2, 80)
	for range 2 * mostCalls {
		entry.Original.Source = netip.AddrPortFrom(entry.Original.Source.Addr().Next(), 40000)
		open.add(entry)
	}
	if len(open.calls) != mostCalls || len(open.sources) != mostCalls || open.leftOut != mostCalls {
		t.Errorf("it has %d calls of %d sources, and has left out %d", len(open.calls), len(open.sources), open.leftOut)
	}
}

func TestOtherPortsTakeNoRoom(t *testing.T) {
	open := newCensus(api.Filter{Port: 60_000})
	for port := range 60_000 {
		open.add(tcpEntry(2, 1+port))
	}
	if got := open.summary(unnamed); len(got.Calls) != 1 || got.LeftOut != 0 {
		t.Errorf("%d calls are listed, and %d left out", len(got.Calls), got.LeftOut)
	}
}
