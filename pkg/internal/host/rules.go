package host

import (
	"fmt"
	"net/netip"
	"slices"

	"go4.org/netipx"
	"sigs.k8s.io/knftables"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
)

// Rules is what the node's nftables table follows from.
type Rules struct {
	Underlay netip.Addr
	Subnets  []netip.Prefix
	// Port is the tunnel's UDP port, or 0 for GRE.
	Port int
	// Uplink is true if a userspace bridge listens on the underlay's link, beside the host.
	Uplink     bool
	Masquerade bool
	Exempt     []netip.Prefix
	// Nodes has the addresses of all nodes, if NeedsNodes.
	Nodes []netip.Addr
}

// NeedsNodes reports whether the rules must tell nodes from other destinations.
func (r Rules) NeedsNodes() bool { return !r.Masquerade || len(r.Exempt) > 0 }

const (
	fromGateway = `iifname "` + api.Gateway + `"`
	toGateway   = `oifname "` + api.Gateway + `"`
	toOthers    = `oifname != "` + api.Gateway + `"`
)

// ipWord returns nft's name for an address's family.
func ipWord(addr netip.Addr) string {
	if addr.Is4() {
		return "ip"
	}
	return "ip6"
}

// table collects the content of the nftables table.
type table struct {
	*knftables.Transaction
}

// chain adds a base chain, and returns a function that adds a rule to it.
func (t table) chain(name string, kind knftables.BaseChainType, hook knftables.BaseChainHook, priority knftables.BaseChainPriority) func(why string, words ...any) {
	t.Add(&knftables.Chain{Name: name, Type: &kind, Hook: &hook, Priority: &priority})
	return func(why string, words ...any) {
		t.Add(&knftables.Rule{Chain: name, Rule: knftables.Concat(words...), Comment: &why})
	}
}

// set adds a set of the prefixes that are of like's family, and returns a reference to it.
func (t table) set(name string, like netip.Addr, prefixes []netip.Prefix) string {
	kind := "ipv4_addr"
	if like.Is6() {
		kind = "ipv6_addr"
	}
	name += "-" + ipWord(like)
	t.Add(&knftables.Set{Name: name, Type: kind, Flags: []knftables.SetFlag{knftables.IntervalFlag}})
	var merged netipx.IPSetBuilder // nft refuses intervals that overlap
	for _, p := range prefixes {
		if p.Addr().Is4() == like.Is4() {
			merged.AddPrefix(p)
		}
	}
	set, _ := merged.IPSet()
	for _, p := range set.Prefixes() {
		t.Add(&knftables.Element{Set: name, Key: []string{p.String()}})
	}
	return "@" + name
}

func (r Rules) write(t table) {
	tunnel := fmt.Sprintf("udp dport %d", r.Port)
	if r.Port == 0 {
		tunnel = "meta l4proto gre"
	}
	ip := ipWord(r.Underlay)

	rule := t.chain("prerouting", knftables.FilterType, knftables.PreroutingHook, knftables.RawPriority)
	rule("pods reach the host through the switch only", `iifname "`+api.DevicePrefix+`*" iifname != "`+api.DevicePrefix+`-*" drop`)
	rule("pods send no tunnel packets to this node", fromGateway, ip, "daddr", r.Underlay, tunnel, "drop")
	if r.Uplink {
		rule("the host has its own copy of these", `iifname "`+api.Uplink+`" drop`)
		rule("the switch has its own copy of these", ip, "daddr", r.Underlay, tunnel, "drop")
	}
	rule("outer packets need no state", ip, "daddr", r.Underlay, tunnel, "notrack")

	rule = t.chain("output", knftables.FilterType, knftables.OutputHook, knftables.RawPriority)
	rule("outer packets need no state", ip, "saddr", r.Underlay, tunnel, "notrack")
	rule("pods have one way out", toGateway, "icmp type redirect drop")
	rule("pods have one way out", toGateway, "icmpv6 type nd-redirect drop")

	rule = t.chain("origin", knftables.FilterType, knftables.OutputHook, knftables.FilterPriority)
	for _, subnet := range r.Subnets {
		// Not by oifname, which is stale after a Service's translation. IPVS forwards through this hook too.
		rule("no policy keeps this node's processes from its pods", ipWord(subnet.Addr()), "daddr", subnet, "fib saddr type local", markAsHost(subnet.Addr()))
	}

	// This hook sees where a packet really goes, after a Service's translation.
	rule = t.chain("forward", knftables.FilterType, knftables.ForwardHook, knftables.FilterPriority+"-10")
	rule("masqueraded, these would pass for a node's tunnel packets", fromGateway, toOthers, tunnel, "counter drop")

	rule = t.chain("postrouting", knftables.NATType, knftables.PostroutingHook, knftables.SNATPriority+"+10")
	for _, subnet := range r.Subnets {
		r.masquerade(t, rule, subnet)
	}
}

func (r Rules) masquerade(t table, rule func(string, ...any), subnet netip.Prefix) {
	ip := ipWord(subnet.Addr())
	rule("peers admit only this node's subnet", toGateway, ip, "saddr !=", subnet, ip, "daddr !=", subnet, "snat", ip, "to", flows.Gateway(subnet), "fully-random")
	leaving := []any{toOthers, ip, "saddr", subnet}
	masquerade := func(why string, conditions ...any) {
		if r.Port != 0 { // a reply to the tunnel's port would be taken for a tunnel packet
			ports := fmt.Sprintf(":%d-65535", max(r.Port+1, 1024))
			if r.Port > 32767 {
				ports = fmt.Sprintf(":1024-%d", r.Port-1)
			}
			rule(why, slices.Concat(leaving, conditions, []any{"meta l4proto udp masquerade to", ports, "fully-random"})...)
		}
		rule(why, slices.Concat(leaving, conditions, []any{"masquerade fully-random"})...)
	}
	if !r.NeedsNodes() {
		masquerade("leaving the cluster")
		return
	}
	nodes := make([]netip.Prefix, len(r.Nodes))
	for i, addr := range r.Nodes {
		nodes[i] = netip.PrefixFrom(addr, addr.BitLen())
	}
	masquerade("a node would answer through the tunnel, under an address that is not admitted", ip, "daddr", t.set("nodes", subnet.Addr(), nodes))
	if r.Masquerade {
		masquerade("leaving the cluster", ip, "daddr !=", t.set("exempt", subnet.Addr(), r.Exempt))
	}
}
