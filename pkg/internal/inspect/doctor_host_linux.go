package inspect

import (
	"fmt"
	"maps"
	"net/netip"
	"os"
	"slices"
	"strings"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
)

func (e *exam) checkForwarding() {
	for _, subnet := range e.subnets() {
		sysctl := map[bool]string{true: "net/ipv4/ip_forward", false: "net/ipv6/conf/all/forwarding"}[subnet.Addr().Is4()]
		if text, _ := os.ReadFile("/proc/sys/" + sysctl); string(text) != "1\n" {
			e.fail(e.restore(), "%s is off, so pods reach neither Services nor the outside", strings.ReplaceAll(sysctl, "/", "."))
		}
		for _, program := range host.BlockedForwarding(subnet.Addr().Is6()) {
			e.fail(e.restore(), "the FORWARD chain of %s drops pod traffic", program)
		}
		e.checkForwardChains(subnet)
		e.checkRouteToPods(subnet)
	}
	e.pass("the host forwards for pods")
}

func (e *exam) checkForwardChains(subnet netip.Prefix) {
	chains, err := host.DroppingChains(subnet)
	if err != nil {
		e.note(Unknown, "", "", "cannot read nftables: %v", err)
	}
	for _, chain := range chains {
		detail := fmt.Sprintf("the nftables chain %q drops what it does not accept, and no rule there names %s or its pods",
			chain, api.Gateway)
		remedy := fmt.Sprintf(`add "iifname %q accept" and "oifname %[1]q accept" to that chain, and to the file that it comes from`,
			api.Gateway)
		// A chain of the inet family is found for both of the node's subnets.
		if !slices.ContainsFunc(e.checks, func(c Check) bool { return c.Detail == detail }) {
			e.fail(remedy, "%s", detail)
		}
	}
}

// checkRouteToPods asks the kernel where the answer goes when a pod calls the node's address.
func (e *exam) checkRouteToPods(subnet netip.Prefix) {
	const remedy = `see "ip rule" and "ip route show table all" for what leads there; the agent's log names any route of Plait's that it lacks`
	own := e.address()
	if !own.IsValid() || own.Is4() != subnet.Addr().Is4() {
		return
	}
	switch link, err := host.RoutedElsewhere(own, flows.Gateway(subnet).Next()); {
	case err != nil:
		e.fail(remedy, "the host has no route from its address %s to its pods: %v", own, err)
	case link != "":
		e.fail(remedy, "the host routes from its address %s to its pods through %s, so they cannot reach it there", own, link)
	}
}

func (e *exam) checkFirewall() {
	if err := host.HasRules(); err != nil {
		e.fail(e.restore(), "%v", err)
	}
	status, err := e.status()
	if err != nil {
		status.TunnelPort = 4789
	}
	for _, advice := range host.FirewalldAdvice(e.subnets()[0], status.TunnelPort) {
		cause, remedy, _ := strings.Cut(advice, "; ")
		e.fail(remedy, "%s", cause)
	}
	e.pass("Plait's rules are in place, and have dropped %d packets with a forged source", host.Dropped()[host.ForgedSource])
}

func (e *exam) checkDaemons() {
	missing := host.MissingDropIns(e.paths().HostRoot)
	for _, daemon := range slices.Sorted(maps.Keys(missing)) {
		e.fail(e.restore(), "%s may take over Plait's devices, since %s is missing or changed", daemon, missing[daemon])
	}
	e.pass("neither NetworkManager nor systemd-networkd manages Plait's devices")
}
