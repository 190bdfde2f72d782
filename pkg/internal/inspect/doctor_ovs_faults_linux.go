package inspect

import (
	"fmt"
	"slices"
	"strings"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/vswitchd"
)

// checkOVSFaults names the faults of the running Open vSwitch that Plait cannot work around.
// Its failure blocks no other check, since the switch still answers and forwards.
func (d *doctor) checkOVSFaults(version vswitchd.Version, datapath ovs.Datapath) {
	check := Check{Node: d.name(), Name: "ovs-faults", Result: Pass, Detail: describeLimits(version, datapath)}
	if vswitchd.SCTPPortsIgnored.Affects(version, datapath) {
		entries, err := d.dumpFlows()
		switch {
		case err != nil:
			check.Result = Unknown
			check.Detail = err.Error()
		case enforcesSCTPRule(entries):
			check.Result = Fail
			check.Detail = fmt.Sprintf("a policy here has an SCTP rule, but the userspace datapath of Open vSwitch %s "+
				"tracks SCTP without its ports: a server that a client has called can reach every SCTP port of that client",
				version)
			check.Remedy = "upgrade Open vSwitch to 3.2 or later on all nodes, or use the kernel datapath"
		}
	}
	d.checks = append(d.checks, check)
}

// enforcesSCTPRule reports whether a policy's flow matches SCTP, and the policies of some pod are enforced.
func enforcesSCTPRule(entries []openflow.Entry) bool {
	return slices.ContainsFunc(entries, isPolicyDrop) && slices.ContainsFunc(entries, isSCTPRule)
}

func isPolicyDrop(entry openflow.Entry) bool {
	return flows.KindOf(entry.Cookie) == flows.KindDrop && flows.OfPolicies(entry.Flow)
}

func isSCTPRule(entry openflow.Entry) bool {
	if flows.KindOf(entry.Cookie) != flows.KindPolicy && !ofTiers(entry.Cookie) {
		return false
	}
	protocol, matched := entry.Match.Get(openflow.IPProto)
	return matched && protocol.Uint() == uint64(flows.SCTP)
}

// describeLimits lists the limits that always hold on a datapath. They are shown, but do not fail the check.
func describeLimits(version vswitchd.Version, datapath ovs.Datapath) string {
	var limits []string
	if datapath == ovs.Userspace {
		limits = append(limits, fmt.Sprintf("a datagram may have at most %d fragments", vswitchd.MaxFragmentsPerDatagram))
	}
	if vswitchd.ICMPv6FlushAborts.Affects(version, datapath) {
		limits = append(limits, "a deleted pod's ICMPv6 connections are left to time out")
	}
	if vswitchd.SCTPPortsIgnored.Affects(version, datapath) {
		limits = append(limits, "an SCTP server can reach every SCTP port of its clients, whatever their policies say")
	}
	if len(limits) == 0 {
		return "none is known on this datapath"
	}
	return "on this datapath " + strings.Join(limits, "; ")
}
