package cni

import (
	"context"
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
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	iface, err := c.agent.Check(ctx, c.Attachment)
	if unavailable(err) {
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
	sandbox, err := enter(c.args.Netns)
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

// recordedInterface returns what the agent would, from the host's end of the veth and the result of ADD.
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
	i := slices.IndexFunc(previous.IPs, func(ip *current.IPConfig) bool { return toAddr(ip.Address.IP) == addr })
	if i < 0 {
		return api.Address{}, fmt.Errorf("the container's lease is for %s, which prevResult lacks", addr)
	}
	bits, _ := previous.IPs[i].Address.Mask.Size()
	return api.Address{Prefix: netip.PrefixFrom(addr, bits), Gateway: toAddr(previous.IPs[i].Gateway)}, nil
}
