package cni

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"

	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/api"
)

// makeVeth makes a veth from the host into the sandbox, and returns the MAC of the host's end.
func (s *sandbox) makeVeth(hostName, podName string) (net.HardwareAddr, error) {
	if _, err := s.inside.LinkByName(podName); err == nil {
		return nil, fmt.Errorf("the container already has an interface named %s", podName)
	}
	// udev replaces a MAC that the kernel chose, but not one that was given.
	mac := randomMAC()
	attrs := netlink.NewLinkAttrs()
	attrs.Name = hostName
	attrs.HardwareAddr = mac
	attrs.NumTxQueues = 1
	attrs.NumRxQueues = 1
	veth := netlink.NewVeth(attrs)
	veth.PeerName = podName
	veth.PeerNamespace = netlink.NsFd(s.ns)

	err := netlink.LinkAdd(veth)
	if errors.Is(err, unix.EEXIST) {
		return nil, fmt.Errorf("the container is attached already, through link %s", hostName)
	}
	if err != nil {
		return nil, fmt.Errorf("create veth %s: %w", hostName, err)
	}
	// The host's end is a switch port, and must send no packets of its own. A kernel without IPv6 lacks the file.
	_ = os.WriteFile(disableIPv6File(hostName), []byte("1"), 0)
	return mac, nil
}

func randomMAC() net.HardwareAddr {
	const (
		macLength = 6
		// localUnicast, as the first byte, makes an address locally administered and unicast.
		localUnicast = 0x06
	)
	mac := make(net.HardwareAddr, macLength)
	_, _ = rand.Read(mac)
	mac[0] = localUnicast
	return mac
}

func disableIPv6File(link string) string {
	return "/proc/sys/net/ipv6/conf/" + link + "/disable_ipv6"
}

func deleteVeth(name string) error {
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkDel(link)
	}
	if err != nil && !isGone(err) {
		return fmt.Errorf("delete link %s: %w", name, err)
	}
	return nil
}

// isGone reports whether an error says that a link does not exist.
func isGone(err error) bool {
	return errors.As(err, new(netlink.LinkNotFoundError)) || errors.Is(err, unix.ENODEV)
}

// isAttached reports whether any of the container's interfaces is one of Plait's.
func (s *sandbox) isAttached(containerID string) (bool, error) {
	links, err := s.inside.LinkList()
	if err != nil {
		return false, fmt.Errorf("list the container's links: %w", err)
	}
	return slices.ContainsFunc(links, func(link netlink.Link) bool {
		attachment := api.Attachment{ContainerID: containerID, IfName: link.Attrs().Name}
		_, err := netlink.LinkByName(attachment.Link())
		return err == nil
	}), nil
}

// configure sets up the pod's end of the veth.
func (s *sandbox) configure(name string, want api.Interface) error {
	if err := s.configureLink(name, want); err != nil {
		return fmt.Errorf("configure %s in the container: %w", name, err)
	}
	return nil
}

func (s *sandbox) configureLink(name string, want api.Interface) error {
	link, linkErr := s.inside.LinkByName(name)
	mac, macErr := net.ParseMAC(want.MAC)
	gatewayMAC, gatewayErr := net.ParseMAC(want.GatewayMAC)
	if err := errors.Join(linkErr, macErr, gatewayErr); err != nil {
		return err
	}

	setMACErr := s.inside.LinkSetHardwareAddr(link, mac)
	setMTUErr := s.inside.LinkSetMTU(link, want.MTU)
	tuneErr := s.tune(name, want)
	if err := errors.Join(setMACErr, setMTUErr, tuneErr); err != nil {
		return err
	}

	if err := s.inside.LinkSetUp(link); err != nil {
		return err
	}
	for _, address := range want.Addresses {
		if err := s.addAddress(link, address, gatewayMAC); err != nil {
			return err
		}
	}
	return nil
}

// tune makes the settings that need a thread inside the namespace.
func (s *sandbox) tune(name string, want api.Interface) error {
	hasIPv6 := slices.ContainsFunc(want.Addresses, func(a api.Address) bool { return a.Gateway.Is6() })
	if !hasIPv6 && !want.NoOffload {
		return nil
	}
	return s.run(func() error {
		if hasIPv6 {
			if err := os.WriteFile(disableIPv6File(name), []byte("0"), 0); err != nil {
				return err
			}
		}
		if want.NoOffload {
			return disableChecksumOffload(name)
		}
		return nil
	})
}

func disableChecksumOffload(link string) error {
	tool, err := ethtool.NewEthtool()
	if err != nil {
		return err
	}
	defer tool.Close()
	return tool.Change(link, map[string]bool{
		"tx-checksum-ip-generic": false,
		"tx-checksum-sctp":       false,
	})
}
