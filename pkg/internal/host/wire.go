package host

import (
	"errors"
	"fmt"
	"net/netip"
	"os"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/hello"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// The nftables tables of the netdev family, each of which joins a port of the switch to a link of the host.
const (
	DirectTable    = "plait-direct"
	WireGuardTable = "plait-wireguard"
)

// Wire joins a port of the switch to a link. Its packets pass no route, conntrack or filter of
// the host, so a lost part of it stops them, and cannot send them another way.
type Wire struct {
	Port, Link string
	Subnets    []netip.Prefix
	// Peers has the other nodes' subnets. It is needed for a link that carries other traffic too.
	Peers []netip.Prefix
	// Root is where the host's /proc/sys/net is found.
	Root string
}

// WireKeeper keeps one wire's table. It is not safe for concurrent use.
type WireKeeper struct {
	name  string
	table *nft.Keeper
}

// NewWireKeeper returns a keeper that calls changed, which must not block, when another program has touched its table.
func NewWireKeeper(conn *nft.Conn, table string, changed func()) *WireKeeper {
	return &WireKeeper{name: table, table: conn.NetdevKeeper(table, changed)}
}

// Keep sets up the port's link, which OVS makes, and the table.
func (k *WireKeeper) Keep(want Wire, out *keep.Outcome) error {
	port, portErr := netlink.LinkByName(want.Port)
	link, linkErr := netlink.LinkByName(want.Link)
	if portErr != nil || linkErr != nil {
		return keep.Pending(fmt.Sprintf("waiting for the links %s and %s", want.Port, want.Link))
	}
	err := want.configurePort(port, out)
	if err == nil {
		err = k.write(want.table(port.Attrs().Index, link.Attrs().Index), out)
	}
	switch {
	case err != nil && (!hasIndex(port) || !hasIndex(link)):
		return keep.Pending(fmt.Sprintf("waiting for the links %s and %s", want.Port, want.Link))
	case errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EOPNOTSUPP):
		return fmt.Errorf("%w; the kernel needs the module nft_fwd_netdev", err)
	}
	return err
}

// hasIndex is false once a link has been deleted.
func hasIndex(link netlink.Link) bool {
	_, err := netlink.LinkByIndex(link.Attrs().Index)
	return err == nil
}

func (k *WireKeeper) write(table *nft.Table, out *keep.Outcome) error {
	result, err := k.table.Sync(table)
	if result == nft.Restored || result == nft.Replaced {
		out.Changed("wrote nftables table netdev %s", k.name)
	}
	return err
}

// Remove deletes the table, if there is one.
func (k *WireKeeper) Remove(out *keep.Outcome) error {
	removed, err := k.table.Remove()
	if removed {
		out.Changed("removed nftables table netdev %s", k.name)
	}
	return err
}

// configurePort keeps the host itself silent on the port.
func (w Wire) configurePort(port netlink.Link, out *keep.Outcome) error {
	// A kernel without IPv6 has no such file.
	_ = os.WriteFile(Gateway{Root: w.Root}.sysctlFile("ipv6/conf/"+w.Port+"/disable_ipv6"), []byte(sysctlOn), 0)
	if port.Attrs().RawFlags&unix.IFF_NOARP == 0 {
		if err := netlink.LinkSetARPOff(port); err != nil {
			return fmt.Errorf("configure link %s: %w", w.Port, err)
		}
		out.Changed("turned ARP off on %s", w.Port)
	}
	if err := keepUp(port, out); err != nil {
		return fmt.Errorf("configure link %s: %w", w.Port, err)
	}
	return nil
}

func (w Wire) table(portIndex, linkIndex int) *nft.Table {
	t := &nft.Table{}
	leaving := t.AddChain("leaving", nft.Ingress(w.Port))
	arriving := t.AddChain("arriving", nft.Ingress(w.Link))
	isHello := nft.Protocol(hello.Protocol)
	for _, subnet := range w.Subnets {
		agent := hostPrefix(hello.Address(subnet))
		leaving.Add("only the agent speaks for this node", nft.Source.FramePrefix(agent), isHello, nft.Drop())
		arriving.Add("these are for the agent", nft.Destination.FramePrefix(agent), isHello, nft.Accept())

		forUs := nft.Destination.FramePrefix(subnet)
		if w.Link == api.WireGuard {
			// That device takes packets without an Ethernet header. Neither device asks for its neighbours.
			nextHop := flows.NextHop(subnet.Addr())
			leaving.Add("", nft.ForwardVia(nextHop, linkIndex))
			arriving.Add("", forUs, nft.ForwardVia(nextHop, portIndex))
			continue
		}
		peers := t.AddSet(nft.Ranges("peers", nft.FamilyOf(subnet.Addr()), w.Peers))
		fromPeers := nft.All(nft.ToOwnMAC(), nft.Source.FrameSet(peers))
		arriving.Add("the switch checks who sent these", forUs, fromPeers, nft.Forward(portIndex))
	}
	if w.Link != api.WireGuard {
		leaving.Add("", nft.Forward(linkIndex))
	}
	return t
}
