// Package ifb finds the device that the stock bandwidth plugin made for a pod.
// Earlier releases chained that plugin, and their pods outlive an upgrade.
package ifb

import (
	"crypto/sha512"
	"encoding/hex"
	"errors"
	"fmt"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Name returns the name that the plugin gives a container's device on Plait's network.
func Name(containerID string) string {
	const (
		network   = "plait"
		prefix    = "bwp"
		hashBytes = 6
	)
	sum := sha512.Sum512([]byte(network + containerID))
	return prefix + hex.EncodeToString(sum[:hashBytes])
}

// Find returns a container's device, or nil if it has none.
func Find(containerID string) (netlink.Link, error) {
	name := Name(containerID)
	link, err := netlink.LinkByName(name)
	switch {
	case errors.As(err, new(netlink.LinkNotFoundError)):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("read link %s: %w", name, err)
	case link.Type() != "ifb":
		return nil, nil
	}
	return link, nil
}

// Delete deletes a container's device, if it has one.
func Delete(containerID string) error {
	link, err := Find(containerID)
	if link == nil {
		return err
	}
	err = netlink.LinkDel(link)
	if err != nil && !errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("delete link %s: %w", link.Attrs().Name, err)
	}
	return nil
}
