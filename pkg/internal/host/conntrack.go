package host

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"
)

// addressFilter matches the connections that have one of its addresses at either end.
type addressFilter map[netip.Addr]bool

func (f addressFilter) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	for _, ip := range [...]net.IP{flow.Forward.SrcIP, flow.Forward.DstIP, flow.Reverse.SrcIP, flow.Reverse.DstIP} {
		if addr, _ := netipx.FromStdIP(ip); f[addr] {
			return true
		}
	}
	return false
}

// Forget drops the kernel's connections of the given addresses, in all zones.
func Forget(addrs []netip.Addr) error {
	filter, families := addressFilter{}, map[int]bool{}
	for _, addr := range addrs {
		filter[addr], families[family(addr)] = true, true
	}
	for f := range families {
		if err := forgetMatching(f, filter); err != nil {
			return fmt.Errorf("forget the connections of %v: %w", addrs, err)
		}
	}
	return nil
}

// untranslatedFilter matches the connections that the rules would translate, and that conntrack has
// recorded without a translation. Rules see only a connection's first packet, so those never recover.
type untranslatedFilter struct {
	rules      Rules
	own, peers *netipx.IPSet
	survey     Survey
}

func (f untranslatedFilter) MatchConntrackFlow(flow *netlink.ConntrackFlow) bool {
	if flow.Zone != 0 || !flow.Forward.SrcIP.Equal(flow.Reverse.DstIP) {
		return false
	}
	if tcp, ok := flow.ProtoInfo.(*netlink.ProtoInfoTCP); ok && tcp.State != nl.TCP_CONNTRACK_SYN_SENT {
		return false // it has been answered, so it works as it is
	}
	source, _ := netipx.FromStdIP(flow.Forward.SrcIP)
	destination, _ := netipx.FromStdIP(flow.Reverse.SrcIP) // after a Service's translation
	if !f.own.Contains(source) {
		return f.peers.Contains(destination)
	}
	leaves := !f.own.Contains(destination) && !f.peers.Contains(destination) && !f.survey.HasAddress(destination)
	return leaves && f.rules.masquerades(destination)
}

// masquerades reports whether pods reach a destination outside the overlay under the node's address.
func (r Rules) masquerades(destination netip.Addr) bool {
	exempt := slices.ContainsFunc(r.Exempt, func(prefix netip.Prefix) bool { return prefix.Contains(destination) })
	return r.Masquerade && !exempt || slices.Contains(r.Nodes, destination)
}

// forgetUntranslated drops the connections that began while the rules were missing.
func forgetUntranslated(rules Rules) error {
	survey, err := TakeSurvey()
	if err != nil {
		return err
	}
	filter := untranslatedFilter{rules: rules, own: setOf(rules.Subnets), peers: setOf(rules.Peers), survey: survey}
	for _, subnet := range rules.Subnets {
		if err := forgetMatching(family(subnet.Addr()), filter); err != nil {
			return fmt.Errorf("forget the connections that began without Plait's nftables rules: %w", err)
		}
	}
	return nil
}

func forgetMatching(family int, filter netlink.CustomConntrackFilter) error {
	_, err := netlink.ConntrackDeleteFilters(netlink.ConntrackTable, netlink.InetFamily(family), filter)
	if errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil
	}
	return err
}

// setOf returns the addresses of some prefixes.
func setOf(prefixes []netip.Prefix) *netipx.IPSet {
	var builder netipx.IPSetBuilder
	for _, prefix := range prefixes {
		builder.AddPrefix(prefix)
	}
	set, _ := builder.IPSet() // it leaves out what is invalid
	return set
}
