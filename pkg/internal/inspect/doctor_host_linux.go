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

func (d *doctor) checkForwarding() {
	for _, subnet := range d.subnets() {
		d.checkForwardingSysctl(subnet)
		for _, program := range host.BlockedForwarding(subnet.Addr().Is6()) {
			d.fail(d.repairRemedy(), "the FORWARD chain of %s drops pod traffic", program)
		}
		d.checkForwardChains(subnet)
		d.checkRouteToPods(subnet)
	}
	// checkRouteToPods takes the node's address from the database, and does nothing without it.
	if _, err := d.database(); err != nil {
		d.unknown("the route to the pods: %v", err)
	}
	d.pass("the host forwards for pods")
}

func (d *doctor) checkForwardingSysctl(subnet netip.Prefix) {
	sysctl := "net.ipv6.conf.all.forwarding"
	if subnet.Addr().Is4() {
		sysctl = "net.ipv4.ip_forward"
	}
	value, err := os.ReadFile("/proc/sys/" + strings.ReplaceAll(sysctl, ".", "/"))
	if err != nil {
		d.unknown("cannot read %s: %v", sysctl, err)
		return
	}
	if string(value) != "1\n" {
		d.fail(d.repairRemedy(), "%s is off, so pods reach neither Services nor the outside", sysctl)
	}
}

// checkForwardChains looks for other programs' nftables chains that drop the pods' traffic.
func (d *doctor) checkForwardChains(subnet netip.Prefix) {
	chains, err := host.DroppingChains(subnet)
	if err != nil {
		d.unknown("cannot read nftables: %v", err)
	}
	remedy := fmt.Sprintf(`add "iifname %q accept" and "oifname %q accept" to that chain, and to the file that it comes from`,
		api.Gateway, api.Gateway)
	for _, chain := range chains {
		detail := fmt.Sprintf("the nftables chain %q drops what it does not accept, and no rule there names %s or its pods",
			chain, api.Gateway)
		// A chain of the inet family is found for both of the node's subnets.
		if !d.alreadyReported(detail) {
			d.fail(remedy, "%s", detail)
		}
	}
}

func (d *doctor) alreadyReported(detail string) bool {
	return slices.ContainsFunc(d.checks, func(c Check) bool { return c.Detail == detail })
}

// checkRouteToPods asks the kernel where the answer goes when a pod calls the node's address.
func (d *doctor) checkRouteToPods(subnet netip.Prefix) {
	const remedy = `see "ip rule" and "ip route show table all" for what leads there; ` +
		`the agent's log names any route of Plait's that it lacks`
	address := d.address()
	if !address.IsValid() || address.Is4() != subnet.Addr().Is4() {
		return
	}
	firstPod := flows.Gateway(subnet).Next()
	link, err := host.RoutedElsewhere(address, firstPod)
	switch {
	case err != nil:
		d.fail(remedy, "the host has no route from its address %s to its pods: %v", address, err)
	case link != "":
		d.fail(remedy, "the host routes from its address %s to its pods through %s, so they cannot reach it there",
			address, link)
	}
}

func (d *doctor) checkFirewall() {
	if err := host.HasRules(); err != nil {
		d.fail(d.repairRemedy(), "%v", err)
	}
	if host.FirewalldBlocks(d.subnets()[0]) {
		d.fail(host.FirewalldRemedy(portsOf(d.openPaths())), "%s", host.FirewalldProblem)
	}
	dropped := host.Dropped()
	// The counter stays after the cause has gone, so this is no failure.
	if calls := dropped[host.ExemptCall]; calls > 0 {
		d.note("take that address out of masqueradeExempt, or turn masquerade on; plaitctl watch --since 1h names it",
			"%d packets were dropped as %s: pods on other nodes called, under their own addresses, "+
				"an address of this node that its Node does not list", calls, host.ExemptCall)
	}
	d.pass("Plait's rules are in place, and have dropped %d packets with a forged source", dropped[host.ForgedSource])
}

// portsOf returns the UDP ports that some paths need, with 0 for GRE.
func portsOf(paths []string) (ports []uint16) {
	for _, via := range paths {
		switch via {
		case api.PathDirect:
			// These packets never meet the host's filters.
		case api.PathWireGuard:
			ports = append(ports, api.WireGuardPort)
		default:
			ports = append(ports, tunnelOf(via).Port)
		}
	}
	return ports
}

// checkDaemons checks the drop-in files that keep the host's network managers away from Plait's devices.
func (d *doctor) checkDaemons() {
	missing := host.MissingDropIns(d.paths().HostRoot)
	for _, daemon := range slices.Sorted(maps.Keys(missing)) {
		d.fail(d.repairRemedy(), "%s may take over Plait's devices, since %s is missing or changed", daemon, missing[daemon])
	}
	d.pass("neither NetworkManager nor systemd-networkd manages Plait's devices")
}
