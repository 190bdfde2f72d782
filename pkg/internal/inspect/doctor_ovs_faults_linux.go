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
// Its findings hold up no other check, since the switch still answers and forwards.
func (e *exam) checkOVSFaults(version vswitchd.Version, datapath ovs.Datapath) {
	check := Check{Node: e.name(), Name: "ovs-faults", Result: Pass, Detail: describeLimits(version, datapath)}
	if vswitchd.SCTPPortsIgnored.Affects(version, datapath) {
		entries, err := e.entries()
		switch {
		case err != nil:
			check.Result = Unknown
			check.Detail = err.Error()
		case enforcesSCTPRule(entries):
			check.Result = Fail
			check.Detail = fmt.Sprintf("a NetworkPolicy here has an SCTP rule, but the userspace datapath of Open vSwitch %s "+
				"tracks SCTP without its ports: a server that a client has called can reach every SCTP port of that client", version)
			check.Remedy = "upgrade Open vSwitch to 3.2 or later on all nodes, or use the kernel datapath"
		}
	}
	e.checks = append(e.checks, check)
}

// enforcesSCTPRule reports whether a policy's flow matches SCTP, other than in audit mode.
func enforcesSCTPRule(entries []openflow.Entry) bool {
	audits := slices.ContainsFunc(entries, func(e openflow.Entry) bool { return flows.KindOf(e.Cookie) == flows.KindAudit })
	return !audits && slices.ContainsFunc(entries, func(e openflow.Entry) bool {
		protocol, matched := e.Match.Get(openflow.IPProto)
		return matched && protocol.Uint() == uint64(flows.SCTP) && flows.KindOf(e.Cookie) == flows.KindPolicy
	})
}

// describeLimits lists what always holds on a datapath, and so is no finding.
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
