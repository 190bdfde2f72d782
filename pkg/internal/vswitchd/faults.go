package vswitchd

import "github.com/plait-net/plait/ovs"

// Fault is a defect of some releases of Open vSwitch.
type Fault struct {
	datapath ovs.Datapath
	// fixedIn has, in order, the first release with the fix in each series that got it.
	// All series after the last have the fix from their start.
	fixedIn []Version
}

// The faults. Each comment ends with the subject of the commit that fixed it in Open vSwitch.
var (
	// staleFlows: of two cached flows that overlap, OVS updates the wrong one or neither,
	// so one keeps its old actions for as long as traffic uses it.
	// "dpif-netdev: Fix dpif_netdev_flow_put."
	staleFlows = Fault{
		datapath: ovs.Userspace,
		fixedIn:  []Version{{2, 17, 8}, {3, 0, 5}, {3, 1, 3}},
	}

	// partialFlush: a flush by address skips connections if it makes the connection table shrink.
	// "conntrack: Fix flush not flushing all elements."
	partialFlush = Fault{
		datapath: ovs.Userspace,
		fixedIn:  []Version{{2, 17, 10}, {3, 0, 7}, {3, 1, 5}, {3, 2, 3}, {3, 3, 1}},
	}

	// ICMPv6FlushAborts: ovs-vswitchd aborts when a flush by address meets an ICMPv6 echo.
	// "conntrack: Do not use icmp reverse helper for icmpv6."
	ICMPv6FlushAborts = Fault{
		datapath: ovs.Userspace,
		fixedIn:  []Version{{2, 17, 10}, {3, 0, 7}, {3, 1, 5}, {3, 2, 3}, {3, 3, 1}},
	}

	// SCTPPortsIgnored: conntrack takes all SCTP packets between two addresses for one connection.
	// "conntrack: Extract l4 information for SCTP."
	SCTPPortsIgnored = Fault{
		datapath: ovs.Userspace,
		fixedIn:  []Version{{3, 2, 0}},
	}
)

// Affects reports whether a version has the fault on a datapath.
func (f Fault) Affects(v Version, datapath ovs.Datapath) bool {
	if datapath != f.datapath {
		return false
	}
	for _, fixed := range f.fixedIn {
		if v.compareSeries(fixed) == 0 {
			return v.Patch < fixed.Patch
		}
	}
	// Its series never got the fix, or had it from the start.
	newestFix := f.fixedIn[len(f.fixedIn)-1]
	return v.compareSeries(newestFix) < 0
}
