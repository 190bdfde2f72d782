package host

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// KeepUplink gives the uplink bridge's own port a copy of the underlay address, without
// which OVS does not decapsulate tunnel packets there. It returns the MAC of the underlay's link.
func KeepUplink(underlay Underlay, out *keep.Outcome) (mac [6]byte, err error) {
	underlayLink, underlayErr := netlink.LinkByName(underlay.Link)
	bridgePort, bridgeErr := netlink.LinkByName(api.Uplink)
	if err := errors.Join(underlayErr, bridgeErr); err != nil {
		return mac, fmt.Errorf("waiting for links %s and %s: %w", underlay.Link, api.Uplink, err)
	}
	attrs := underlayLink.Attrs()
	copied := copy(mac[:], attrs.HardwareAddr)
	if copied != len(mac) || attrs.EncapType != "ether" {
		return mac, fmt.Errorf("userspaceUplink needs an Ethernet link, which %s is not", underlay.Link)
	}
	if err := configureUplink(bridgePort, underlay.Address, out); err != nil {
		return mac, fmt.Errorf("configure link %s: %w", api.Uplink, err)
	}
	return mac, nil
}

func configureUplink(link netlink.Link, addr netip.Addr, out *keep.Outcome) error {
	usesARP := link.Attrs().RawFlags&unix.IFF_NOARP == 0
	if usesARP || !isUp(link.Attrs()) {
		arpErr := netlink.LinkSetARPOff(link)
		upErr := netlink.LinkSetUp(link)
		out.Changed("set %s up", api.Uplink)
		if err := errors.Join(arpErr, upErr); err != nil {
			return err
		}
	}
	return keepAddresses(link, []netip.Prefix{hostPrefix(addr)}, out)
}
