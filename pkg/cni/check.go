package cni

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"
	"github.com/vishvananda/netlink"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// check needs no agent. A runtime remakes a sandbox that fails it, which would
// cost a working pod its network just when no new one can be made.
func check(ctx context.Context, c *call) error {
	previous, err := c.previousResult()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, agentTimeout)
	defer cancel()
	iface, err := c.agent.Check(ctx, c.Attachment)
	if isUnavailable(err) {
		iface, err = c.recordedInterface(previous)
	}
	if err != nil {
		return err
	}
	for _, a := range iface.Addresses {
		if _, err := previousAddress(previous, a.Prefix.Addr()); err != nil {
			return err
		}
	}
	sandbox, err := openSandbox(c.args.Netns)
	if err != nil {
		return err
	}
	defer sandbox.close()
	return sandbox.verify(c.IfName, iface, previous)
}

func (c *call) previousResult() (*current.Result, error) {
	if err := version.ParsePrevResult(&c.NetConf); err != nil {
		return nil, types.NewError(types.ErrDecodingFailure, "cannot read prevResult", err.Error())
	}
	if c.PrevResult == nil {
		return nil, types.NewError(types.ErrInvalidNetworkConfig, "CHECK needs prevResult", "")
	}
	previous, err := current.NewResultFromResult(c.PrevResult)
	if err != nil {
		return nil, types.NewError(types.ErrDecodingFailure, "cannot read prevResult", err.Error())
	}
	return previous, nil
}

// recordedInterface stands in for the agent's answer. It reads the alias of the host's end of the veth, and the result of ADD.
func (c *call) recordedInterface(previous *current.Result) (api.Interface, error) {
	link, err := netlink.LinkByName(c.Link())
	if isGone(err) {
		return api.Interface{}, &api.Error{Code: api.CodeUnknown, Message: "the container has no link on this node"}
	}
	if err != nil {
		return api.Interface{}, fmt.Errorf("read link %s: %w", c.Link(), err)
	}
	pod, described := pods.FromAlias(c.Link(), link.Attrs().Alias)
	if !described {
		return api.Interface{}, &api.Error{Code: api.CodeUnknown, Message: "link " + c.Link() + " records no lease"}
	}
	if link.Attrs().Flags&net.FlagUp == 0 {
		return api.Interface{}, fmt.Errorf("link %s is down on the host", c.Link())
	}

	iface := api.Interface{MTU: pod.MTU}
	for _, made := range previous.Interfaces {
		if made.Name == c.IfName && made.Sandbox != "" {
			iface.MAC = made.Mac
		}
	}
	for _, addr := range pod.Addresses {
		address, err := previousAddress(previous, addr)
		if err != nil {
			return api.Interface{}, err
		}
		iface.Addresses = append(iface.Addresses, address)
	}
	return iface, nil
}

// previousAddress finds a leased address in the result of ADD.
func previousAddress(previous *current.Result, addr netip.Addr) (api.Address, error) {
	for _, ip := range previous.IPs {
		if toAddr(ip.Address.IP) == addr {
			bits, _ := ip.Address.Mask.Size()
			return api.Address{Prefix: netip.PrefixFrom(addr, bits), Gateway: toAddr(ip.Gateway)}, nil
		}
	}
	return api.Address{}, fmt.Errorf("the container's lease is for %s, which prevResult lacks", addr)
}

// verify compares the pod's end of the veth with what it should be.
func (s *sandbox) verify(name string, want api.Interface, previous *current.Result) error {
	link, err := s.inside.LinkByName(name)
	if err != nil {
		return fmt.Errorf("read %s in the container: %w", name, err)
	}
	if err := verifyLinkSettings(name, link.Attrs(), want); err != nil {
		return err
	}

	addrs, addrErr := s.inside.AddrList(link, netlink.FAMILY_ALL)
	routes, routeErr := s.inside.RouteList(nil, netlink.FAMILY_ALL)
	if err := errors.Join(addrErr, routeErr); err != nil {
		return fmt.Errorf("read %s in the container: %w", name, err)
	}
	for _, address := range want.Addresses {
		if !containsAddress(addrs, address.Prefix.Addr()) {
			return fmt.Errorf("%s lacks the address %s", name, address.Prefix)
		}
		if err := s.verifySource(link, address); err != nil {
			return err
		}
	}
	for _, route := range previous.Routes {
		if !containsRoute(routes, &route.Dst) {
			return fmt.Errorf("the container lacks the route to %s", &route.Dst)
		}
	}
	return nil
}

func verifyLinkSettings(name string, have *netlink.LinkAttrs, want api.Interface) error {
	switch {
	case have.Flags&net.FlagUp == 0:
		return fmt.Errorf("%s is down in the container", name)
	case have.HardwareAddr.String() != want.MAC:
		return fmt.Errorf("%s has the MAC %s in place of %s", name, have.HardwareAddr, want.MAC)
	case have.MTU != want.MTU:
		return fmt.Errorf("%s has the MTU %d in place of %d", name, have.MTU, want.MTU)
	}
	return nil
}

func containsAddress(addrs []netlink.Addr, want netip.Addr) bool {
	return slices.ContainsFunc(addrs, func(have netlink.Addr) bool {
		return have.IP.Equal(want.AsSlice())
	})
}

func containsRoute(routes []netlink.Route, destination *net.IPNet) bool {
	return slices.ContainsFunc(routes, func(have netlink.Route) bool {
		return have.Dst.String() == destination.String()
	})
}
