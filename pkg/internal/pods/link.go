package pods

import (
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// dumpRetries is how often a dump is repeated. It is cut short when a link changes under it.
const dumpRetries = 50

// listLinks returns the host's end of each pod's veth, by name.
func listLinks() (map[string]netlink.Link, error) {
	all, err := netlink.LinkList()
	for range dumpRetries {
		if !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
		all, err = netlink.LinkList()
	}
	if err != nil {
		return nil, fmt.Errorf("list the links: %w", err)
	}
	links := map[string]netlink.Link{}
	for _, link := range all {
		name := link.Attrs().Name
		if IsLink(name) && link.Type() == "veth" {
			links[name] = link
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
func FromLinks() ([]Pod, error) {
	links, err := listLinks()
	if err != nil {
		return nil, err
	}
	var pods []Pod
	for name, link := range links {
		if pod, ok := FromAlias(name, link.Attrs().Alias); ok {
			pods = append(pods, pod)
		}
	}
	return pods, nil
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

// DeleteLink deletes a link, such as a pod's veth, if it exists.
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
