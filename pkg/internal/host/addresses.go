package host

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/internal/keep"
)

// listAddresses returns the addresses of a link, or of all links if it is nil.
func listAddresses(link netlink.Link) ([]netlink.Addr, error) {
	return retryDump(func() ([]netlink.Addr, error) {
		return netlink.AddrList(link, netlink.FAMILY_ALL)
	})
}

// keepAddresses gives a link the wanted addresses, and removes all others but its IPv6 link-local ones.
// It adds no route: the node's own subnet goes through the next hop like any other.
func keepAddresses(link netlink.Link, want []netip.Prefix, out *keep.Outcome) error {
	have, err := listAddresses(link)
	if err != nil {
		return err
	}
	name := link.Attrs().Name
	missing := slices.Clone(want)
	for _, addr := range have {
		prefix, _ := netipx.FromStdIPNet(addr.IPNet)
		if i := slices.Index(missing, prefix); i >= 0 {
			missing = slices.Delete(missing, i, i+1)
			continue
		}
		if prefix.Addr().Is6() && prefix.Addr().IsLinkLocalUnicast() {
			continue
		}
		err := netlink.AddrDel(link, &addr)
		if err != nil && !errors.Is(err, unix.EADDRNOTAVAIL) {
			return fmt.Errorf("remove address %s: %w", prefix, err)
		}
		out.Changed("removed address %s from %s", prefix, name)
	}
	for _, prefix := range missing {
		addr := &netlink.Addr{
			IPNet: netipx.PrefixIPNet(prefix),
			Flags: unix.IFA_F_NOPREFIXROUTE | unix.IFA_F_NODAD,
		}
		if err := netlink.AddrReplace(link, addr); err != nil {
			return fmt.Errorf("add address %s: %w", prefix, err)
		}
		out.Changed("added address %s to %s", prefix, name)
	}
	return nil
}
