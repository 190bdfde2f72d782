package host

import (
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/pkg/internal/conntrack"
)

// addressFilter matches the connections that have one of its addresses at either end.
type addressFilter map[netip.Addr]bool

func (f addressFilter) matches(entry conntrack.Entry) bool {
	return f.matchesTuple(entry.Original) || f.matchesTuple(entry.Reply)
}

func (f addressFilter) matchesTuple(t conntrack.Tuple) bool {
	return f[t.Source.Addr()] || f[t.Destination.Addr()]
}

// Forget drops the kernel's connections of the given addresses, in all zones.
func Forget(addrs []netip.Addr) error {
	if len(addrs) == 0 {
		return nil
	}
	filter := addressFilter{}
	for _, addr := range addrs {
		filter[addr] = true
	}
	if err := conntrack.Delete(filter.matches); err != nil {
		return fmt.Errorf("forget the connections of %v: %w", addrs, err)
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

func (f untranslatedFilter) matches(entry conntrack.Entry) bool {
	source := entry.Original.Source.Addr()
	translated := source != entry.Reply.Destination.Addr()
	if entry.Zone != conntrack.HostZone || translated {
		return false
	}
	if entry.Protocol == unix.IPPROTO_TCP && entry.Answered {
		return false // it works as it is
	}
	destination := entry.Server().Addr()
	if !f.own.Contains(source) {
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
	if err := conntrack.Delete(filter.matches); err != nil {
		return fmt.Errorf("forget the connections that began without Plait's nftables rules: %w", err)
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
