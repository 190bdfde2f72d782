package vswitchd

import (
	"context"
	"errors"
	"strconv"
)

const (
	// userspaceDatapath is the datapath that all userspace bridges share.
	userspaceDatapath = "netdev@ovs-netdev"

	// minFragmentSize is the lowest limit that OVS accepts. By default it drops fragments
	// of under 1,200 bytes in IPv4 and 1,280 in IPv6, except for a datagram's last.
	minFragmentSize = 400
	// maxFragmentsHeld is the highest limit that OVS accepts. By default it holds 1,000 fragments for reassembly.
	maxFragmentsHeld = 5000
	// MaxFragmentsPerDatagram is the size of OVS's packet batch. Further fragments wait for another packet's batch.
	MaxFragmentsPerDatagram = 32
)

// WidenFragmentLimits makes the userspace datapath reassemble as much as it can. That lasts as long as the datapath.
func (c Control) WidenFragmentLimits(ctx context.Context) error {
	_, ipv4Err := c.Run(ctx, "dpctl/ipf-set-min-frag", userspaceDatapath, "v4", strconv.Itoa(minFragmentSize))
	_, ipv6Err := c.Run(ctx, "dpctl/ipf-set-min-frag", userspaceDatapath, "v6", strconv.Itoa(minFragmentSize))
	_, heldErr := c.Run(ctx, "dpctl/ipf-set-max-nfrags", userspaceDatapath, strconv.Itoa(maxFragmentsHeld))
	return errors.Join(ipv4Err, ipv6Err, heldErr)
}
