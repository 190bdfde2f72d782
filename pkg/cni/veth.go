package cni

import (
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/api"
)

// sandbox is a pod's network namespace.
type sandbox struct {
	ns     netns.NsHandle
	inside *netlink.Handle
}

func enter(path string) (*sandbox, error) {
	invalid := func(err error) error {
		return types.NewError(types.ErrInvalidNetNS, fmt.Sprintf("cannot use network namespace %q", path), err.Error())
	}
	ns, err := netns.GetFromPath(path)
	if err != nil {
		return nil, invalid(err)
	}
	own, err := netns.Get()
	if err == nil {
		defer own.Close()
		if own.Equal(ns) {
			err = errors.New("it is the host's own")
		}
	}
	s := &sandbox{ns: ns}
	if err == nil {
		s.inside, err = netlink.NewHandleAt(ns, unix.NETLINK_ROUTE)
	}
	if err != nil {
		_ = ns.Close()
		return nil, invalid(err)
	}
	return s, nil
}

func (s *sandbox) close() {
	s.inside.Close()
	_ = s.ns.Close()
}

// run calls f on a thread that is inside the namespace, and ends with f.
func (s *sandbox) run(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		err := netns.Set(s.ns)
		if err == nil {
			err = f()
		}
		result <- err
	}()
	return <-result
}

// makeVeth returns the MAC of the host's end.
func (s *sandbox) makeVeth(hostName, podName string) (net.HardwareAddr, error) {
	if _, err := s.inside.LinkByName(podName); err == nil {
		return nil, fmt.Errorf("the container already has an interface named %s", podName)
	}
	// udev replaces a MAC that the kernel chose, but not one that was given.
	mac := make(net.HardwareAddr, 6)
	_, _ = rand.Read(mac)
	mac[0] = 0x06
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.HardwareAddr, attrs.NumTxQueues, attrs.NumRxQueues = hostName, mac, 1, 1
	veth := netlink.NewVeth(attrs)
	veth.PeerName, veth.PeerNamespace = podName, netlink.NsFd(s.ns)
	if err := netlink.LinkAdd(veth); errors.Is(err, unix.EEXIST) {
		return nil, fmt.Errorf("the container is attached already, through link %s", hostName)
	} else if err != nil {
		return nil, fmt.Errorf("create veth %s: %w", hostName, err)
	}
	// The host's end is a port, and must not speak for itself. A kernel without IPv6 lacks the file.
	_ = os.WriteFile("/proc/sys/net/ipv6/conf/"+hostName+"/disable_ipv6", []byte("1"), 0)
	return mac, nil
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

func (s *sandbox) configure(name string, want api.Interface) error {
	mac, macErr := net.ParseMAC(want.MAC)
	gatewayMAC, gatewayErr := net.ParseMAC(want.GatewayMAC)
	link, err := s.inside.LinkByName(name)
	if err = errors.Join(err, macErr, gatewayErr); err == nil {
		err = errors.Join(s.inside.LinkSetHardwareAddr(link, mac), s.inside.LinkSetMTU(link, want.MTU), s.tune(name, want))
	}
	if err == nil {
		err = s.inside.LinkSetUp(link)
	}
	for _, a := range want.Addresses {
		if err == nil {
			err = s.address(link, a, gatewayMAC)
		}
	}
	if err != nil {
		return fmt.Errorf("configure %s in the container: %w", name, err)
	}
	return nil
}

func (s *sandbox) tune(name string, want api.Interface) error {
	ipv6 := slices.ContainsFunc(want.Addresses, func(a api.Address) bool { return a.Gateway.Is6() })
	if !ipv6 && !want.NoOffload {
		return nil
	}
	return s.run(func() error {
		if ipv6 {
			if err := os.WriteFile("/proc/sys/net/ipv6/conf/"+name+"/disable_ipv6", []byte("0"), 0); err != nil {
				return err
			}
		}
		if !want.NoOffload {
			return nil
		}
		tool, err := ethtool.NewEthtool()
		if err != nil {
			return err
		}
		defer tool.Close()
		return tool.Change(name, map[string]bool{"tx-checksum-ip-generic": false, "tx-checksum-sctp": false})
	})
}

func (s *sandbox) verify(name string, want api.Interface, previous *current.Result) error {
	link, err := s.inside.LinkByName(name)
	if err != nil {
		return fmt.Errorf("read %s in the container: %w", name, err)
	}
	switch attrs := link.Attrs(); {
	case attrs.Flags&net.FlagUp == 0:
		return fmt.Errorf("%s is down in the container", name)
	case attrs.HardwareAddr.String() != want.MAC:
		return fmt.Errorf("%s has the MAC %s in place of %s", name, attrs.HardwareAddr, want.MAC)
	case attrs.MTU != want.MTU:
		return fmt.Errorf("%s has the MTU %d in place of %d", name, attrs.MTU, want.MTU)
	}
	addrs, addrErr := s.inside.AddrList(link, netlink.FAMILY_ALL)
	routes, routeErr := s.inside.RouteList(nil, netlink.FAMILY_ALL)
	if err := errors.Join(addrErr, routeErr); err != nil {
		return fmt.Errorf("read %s in the container: %w", name, err)
	}
	for _, a := range want.Addresses {
		if !slices.ContainsFunc(addrs, func(have netlink.Addr) bool { return have.IP.Equal(a.Prefix.Addr().AsSlice()) }) {
			return fmt.Errorf("%s lacks the address %s", name, a.Prefix)
		}
		if err := s.verifySource(link, a); err != nil {
			return err
		}
	}
	for _, r := range previous.Routes {
		if !slices.ContainsFunc(routes, func(have netlink.Route) bool { return have.Dst.String() == r.Dst.String() }) {
			return fmt.Errorf("the container lacks the route to %s", &r.Dst)
		}
	}
	return nil
}

func ipNet(p netip.Prefix) *net.IPNet {
	return &net.IPNet{IP: p.Addr().AsSlice(), Mask: net.CIDRMask(p.Bits(), p.Addr().BitLen())}
}

func toAddr(ip net.IP) netip.Addr {
	addr, _ := netip.AddrFromSlice(ip)
	return addr.Unmap()
}

// everywhere returns the default route's destination in an address's family.
func everywhere(like netip.Addr) *net.IPNet { return ipNet(netip.PrefixFrom(like, 0).Masked()) }
