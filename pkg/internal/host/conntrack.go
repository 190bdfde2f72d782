package host

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"go4.org/netipx"
)

// addressFilter matches the connections that have one of its addresses at either end.
type addressFilter map[netip.Addr]bool

func (f addressFilter) matches(conn connection) bool {
	return f.matchesTuple(conn.original) || f.matchesTuple(conn.reply)
}

func (f addressFilter) matchesTuple(t tuple) bool {
	return f[t.source] || f[t.destination]
}

// Forget drops the kernel's connections of the given addresses, in all zones.
func Forget(addrs []netip.Addr) error {
	filter := addressFilter{}
	families := map[int]bool{}
	for _, addr := range addrs {
		filter[addr] = true
		families[family(addr)] = true
	}
	for f := range families {
		if err := deleteConnections(f, filter.matches); err != nil {
			return fmt.Errorf("forget the connections of %v: %w", addrs, err)
		}
	}
	return nil
}

// untranslatedFilter matches the connections that the rules would translate, and that conntrack has
// recorded without a translation. Rules see only a connection's first packet, so those never recover.
type untranslatedFilter struct {
	rules  Rules
	own    *netipx.IPSet
	peers  *netipx.IPSet
	survey Survey
}

func (f untranslatedFilter) matches(conn connection) bool {
	translated := conn.original.source != conn.reply.destination
	if conn.zone != 0 || translated {
		return false
	}
	if conn.isTCP && conn.tcpState != nl.TCP_CONNTRACK_SYN_SENT {
		return false // it has been answered, so it works as it is
	}
	destination := conn.reply.source // after a Service's translation
	if !f.own.Contains(conn.original.source) {
		return f.peers.Contains(destination)
	}
	toPod := f.own.Contains(destination) || f.peers.Contains(destination)
	if toPod || f.survey.HasAddress(destination) {
		return false
	}
	return f.rules.masquerades(destination)
}

// masquerades reports whether pods reach a destination outside the overlay from the node's address.
func (r Rules) masquerades(destination netip.Addr) bool {
	exempt := slices.ContainsFunc(r.Exempt, func(prefix netip.Prefix) bool {
		return prefix.Contains(destination)
	})
	if r.Masquerade && !exempt {
		return true
	}
	return slices.Contains(r.Nodes, destination)
}

// forgetUntranslated drops the connections that began while the rules were missing.
func forgetUntranslated(rules Rules) error {
	survey, err := TakeSurvey()
	if err != nil {
		return err
	}
	filter := untranslatedFilter{
		rules:  rules,
		own:    setOf(rules.Subnets),
		peers:  setOf(rules.Peers),
		survey: survey,
	}
	for _, subnet := range rules.Subnets {
		if err := deleteConnections(family(subnet.Addr()), filter.matches); err != nil {
			return fmt.Errorf("forget the connections that began without Plait's nftables rules: %w", err)
		}
	}
	return nil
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
