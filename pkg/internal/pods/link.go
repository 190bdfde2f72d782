package pods

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

func listLinks() (map[string]netlink.Link, error) {
	const attempts = 50 // a dump is cut short when a link changes under it
	all, err := netlink.LinkList()
	for i := 0; i < attempts && errors.Is(err, netlink.ErrDumpInterrupted); i++ {
		all, err = netlink.LinkList()
	}
	if err != nil {
		return nil, fmt.Errorf("list the links: %w", err)
	}
	links := map[string]netlink.Link{}
	for _, link := range all {
		if IsLink(link.Attrs().Name) && link.Type() == "veth" {
			links[link.Attrs().Name] = link
		}
	}
	return links, nil
}

// Links returns the name of each pod's veth, whether it has addresses or not.
func Links() ([]string, error) {
	links, err := listLinks()
	return slices.Sorted(maps.Keys(links)), err
}

// FromLinks returns the pods that links describe, for a reader that is not the agent.
func FromLinks() (pods []Pod, err error) {
	links, err := listLinks()
	for name, link := range links {
		if pod, ok := FromAlias(name, link.Attrs().Alias); ok {
			pods = append(pods, pod)
		}
	}
	return pods, err
}

func findLink(name string) (netlink.Link, error) {
	link, err := netlink.LinkByName(name)
	switch {
	case errors.As(err, new(netlink.LinkNotFoundError)):
		return nil, fmt.Errorf("pod %s: %w", name, ErrNoLink)
	case err != nil:
		return nil, fmt.Errorf("read link %s: %w", name, err)
	}
	return link, nil
}

// DeleteLink deletes a pod's veth, if it exists.
func DeleteLink(name string) error {
	link, err := findLink(name)
	if err == nil {
		err = netlink.LinkDel(link)
	}
	if err != nil && !errors.Is(err, ErrNoLink) && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("delete link %s: %w", name, err)
	}
	return nil
}

// fault is a way in which a link differs from what its pod needs.
type fault struct {
	what string
	mend func() error
}

func (p Pod) faults(link netlink.Link) []fault {
	return append(p.settingFaults(link), p.aliasFaults(link)...)
}

func (p Pod) aliasFaults(link netlink.Link) []fault {
	if link.Attrs().Alias == p.alias() {
		return nil
	}
	return []fault{{"link alias", func() error { return netlink.LinkSetAlias(link, p.alias()) }}}
}

func (p Pod) settingFaults(link netlink.Link) (faults []fault) {
	attrs := link.Attrs()
	if attrs.MTU != p.MTU {
		faults = append(faults, fault{"MTU", func() error { return netlink.LinkSetMTU(link, p.MTU) }})
	}
	// The host hears every port of a userspace bridge, and must not answer.
	if attrs.RawFlags&unix.IFF_NOARP == 0 {
		faults = append(faults, fault{"ARP setting", func() error { return netlink.LinkSetARPOff(link) }})
	}
	if attrs.Flags&net.FlagUp == 0 {
		faults = append(faults, fault{"link state", func() error { return netlink.LinkSetUp(link) }})
	}
	return faults
}

// mend names the faults that it has mended.
func (p Pod) mend(faults []fault) (mended []string, err error) {
	for _, f := range faults {
		if err := f.mend(); err != nil {
			return mended, fmt.Errorf("set the %s of link %s: %w", f.what, p.Link, err)
		}
		mended = append(mended, f.what)
	}
	return mended, nil
}
