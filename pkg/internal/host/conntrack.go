package host

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
)

// addressFilter matches the connections that have one of its addresses at either end.
type addressFilter map[netip.Addr]bool

func (f addressFilter) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	for _, ip := range [...]net.IP{flow.Forward.SrcIP, flow.Forward.DstIP, flow.Reverse.SrcIP, flow.Reverse.DstIP} {
		if addr, _ := netipx.FromStdIP(ip); f[addr] {
			return true
		}
	}
	return false
}

// Forget drops the kernel's connections of the given addresses, in all zones.
func Forget(addrs []netip.Addr) error {
	filter, families := addressFilter{}, map[int]bool{}
	for _, addr := range addrs {
		filter[addr], families[family(addr)] = true, true
	}
	for f := range families {
		_, err := netlink.ConntrackDeleteFilters(netlink.ConntrackTable, netlink.InetFamily(f), filter)
		if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
			return fmt.Errorf("forget the connections of %v: %w", addrs, err)
		}
	}
	return nil
}
