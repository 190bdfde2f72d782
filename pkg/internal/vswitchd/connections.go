package vswitchd

import (
	"context"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
)

const (
	// maxFlushes bounds the flushes of one address. A flush misses connections only if it halves the
	// connection table, and the largest table that OVS allows by default can be halved some 20 times.
	maxFlushes = 24
	// cleanFlushesNeeded is how many flushes in a row must leave the table's size alone. The second
	// makes up for one that was cut short by a connection that expired meanwhile.
	cleanFlushesNeeded = 2
)

// commonProtocols are flushed one by one on versions that abort when a flush includes ICMPv6.
// Each costs a pass over the table.
var commonProtocols = []uint8{
	unix.IPPROTO_TCP, unix.IPPROTO_UDP, unix.IPPROTO_SCTP, unix.IPPROTO_UDPLITE,
	unix.IPPROTO_GRE, unix.IPPROTO_ESP, unix.IPPROTO_AH, unix.IPPROTO_IPIP, unix.IPPROTO_IPV6,
}

// Forget drops all connections to and from addr in a conntrack zone of the userspace datapath.
// It works without the control socket too, and then assumes that OVS has every fault.
func (c Control) Forget(ctx context.Context, bridge *openflow.Conn, zone openflow.Zone, addr netip.Addr) error {
	version, _ := c.Version(ctx)
	protocols := []uint8{openflow.AnyProtocol}
	if addr.Is6() && ICMPv6FlushAborts.Affects(version, ovs.Userspace) {
		protocols = commonProtocols
	}
	flush := func() error { return bridge.ForgetProtocols(ctx, zone, addr, protocols...) }
	if !partialFlush.Affects(version, ovs.Userspace) {
		return flush()
	}
	return c.repeatUntilComplete(ctx, flush)
}

// repeatUntilComplete repeats a flush for as long as it makes one of OVS's hash tables shrink.
// OVS counts that, which spares us a dump of all connections.
func (c Control) repeatUntilComplete(ctx context.Context, flush func() error) error {
	countShrinks := func() (string, error) { return c.Run(ctx, "coverage/read-counter", "cmap_shrink") }
	before, _ := countShrinks()
	cleanFlushes := 0
	for range maxFlushes {
		if err := flush(); err != nil {
			return err
		}
		after, err := countShrinks()
		if err == nil && after == before {
			cleanFlushes++
		} else {
			cleanFlushes = 0
		}
		if cleanFlushes == cleanFlushesNeeded {
			break
		}
		before = after
	}
	return nil
}
