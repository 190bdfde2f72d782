package host

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// KeepUplink gives the uplink bridge's own port a copy of the underlay address,
// without which OVS ends no tunnel there. It returns the MAC of the underlay's link.
func KeepUplink(underlay Underlay, out *keep.Outcome) (mac [6]byte, err error) {
	shared, sharedErr := netlink.LinkByName(underlay.Link)
	own, ownErr := netlink.LinkByName(api.Uplink)
	if err := errors.Join(sharedErr, ownErr); err != nil {
		return mac, fmt.Errorf("waiting for links %s and %s: %w", underlay.Link, api.Uplink, err)
	}
	if copy(mac[:], shared.Attrs().HardwareAddr) != len(mac) || shared.Attrs().EncapType != "ether" {
		return mac, fmt.Errorf("userspaceUplink needs an Ethernet link, which %s is not", underlay.Link)
	}
	if attrs := own.Attrs(); attrs.Flags&net.FlagUp == 0 || attrs.RawFlags&unix.IFF_NOARP == 0 {
		err = errors.Join(netlink.LinkSetARPOff(own), netlink.LinkSetUp(own))
		out.Changed("set %s up", api.Uplink)
	}
	if err == nil {
		err = keepAddresses(own, []netip.Prefix{netip.PrefixFrom(underlay.Address, underlay.Address.BitLen())}, out)
	}
	if err != nil {
		return mac, fmt.Errorf("configure link %s: %w", api.Uplink, err)
	}
	return mac, nil
}
