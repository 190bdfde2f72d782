package inspect

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/vswitchd"
)

const (
	// secondLookDelay gives the agent time to finish a change of flows that is under way.
	secondLookDelay = 300 * time.Millisecond
	// maxComparedDifferences bounds the work of comparing the two looks.
	maxComparedDifferences = 1000
)

func (d *doctor) checkOVS() {
	const remedy = "start Open vSwitch; in a cluster, see: kubectl -n kube-system logs -l app.kubernetes.io/component=ovs"
	db, err := d.database()
	if err != nil {
		d.fail(remedy, "%v", err)
		return
	}
	output, err := d.appctl("version")
	if err != nil {
		d.fail(remedy, "ovs-vswitchd does not answer: %v", err)
		return
	}
	if db.Restoring() {
		d.fail("ovs-vsctl remove Open_vSwitch . other_config flow-restore-wait",
			"flow-restore-wait is set, under which a restarted switch handles no new packet")
	}
	version, _, _ := strings.Cut(output, "\n")
	d.pass("%s", version)

	if datapath, exists := db.Switch().Bridges[api.Bridge]; exists {
		d.checkOVSFaults(vswitchd.ParseVersion(version), datapath)
	}
}

// checkDatapath checks that the datapath is available which Plait's bridge has, or would get.
func (d *doctor) checkDatapath() {
	// This check depends on ovsCheck, which has opened the database.
	db, _ := d.database()
	bridges := db.Switch().Bridges
	datapath, bridgeExists := bridges[api.Bridge]

	needsModule := datapath == ovs.Kernel
	if !bridgeExists && !d.wouldUseUserspace(bridges) {
		needsModule = true
	}
	switch {
	case needsModule && !host.HasKernelDatapath():
		d.fail("modprobe openvswitch, and then restart a host's own ovs-vswitchd; or set userspaceUplink: true",
			"the kernel has no openvswitch module, and the node's address is on no userspace bridge")
		return
	case !bridgeExists:
		d.pass("one is at hand")
	}
	d.pass("%s", datapath)
}

// wouldUseUserspace reports whether the agent could make its bridge on the userspace datapath.
func (d *doctor) wouldUseUserspace(bridges map[string]ovs.Datapath) bool {
	for _, datapath := range bridges {
		if datapath == ovs.Userspace {
			return true
		}
	}
	// If the agent is down, the setting is taken to be off.
	status, _ := d.status()
	return status.Settings["userspaceUplink"] == "true"
}

func (d *doctor) checkFlows() {
	if _, err := d.status(); err != nil {
		d.checkFlowsWithoutAgent()
		return
	}
	differences, err := d.lastingDifferences()
	switch {
	case err != nil:
		d.fail(d.repairRemedy(), "%v", err)
	case len(differences) > 0:
		example := differences[0]
		d.fail(d.repairRemedy(),
			"the switch differs from what the agent wants (see plaitctl flows --diff), as in this %s flow: %s",
			example.Change, example.Raw)
	default:
		d.pass("the switch holds what the agent wants")
	}
}

func (d *doctor) checkFlowsWithoutAgent() {
	entries, err := d.dumpFlows()
	if err != nil {
		d.fail(d.repairRemedy(), "%v", err)
		return
	}
	if !slices.ContainsFunc(entries, isPipelineFlow) {
		d.fail(d.repairRemedy(), "the switch has none of Plait's flows")
		return
	}
	d.pass("the switch has %d flows; only the agent could say if they are right", len(entries))
}

func isPipelineFlow(entry openflow.Entry) bool {
	return flows.KindOf(entry.Cookie) == flows.KindPipeline
}

// lastingDifferences compares the switch with what the agent wants. A difference
// may be a change that is under way, so it counts only if a second look finds it too.
func (d *doctor) lastingDifferences() ([]Flow, error) {
	first, err := d.listFlows(flowQuery{diff: true})
	if err != nil || len(first.Flows) == 0 {
		return nil, err
	}
	time.Sleep(secondLookDelay)
	second, err := d.listFlows(flowQuery{diff: true})
	if err != nil {
		return nil, fmt.Errorf("the switch differed from what the agent wants, and a second look failed: %w", err)
	}

	compared := second.Flows[:min(len(second.Flows), maxComparedDifferences)]
	stillDiffers := map[string]bool{}
	for _, flow := range compared {
		stillDiffers[flow.Raw] = true
	}
	return slices.DeleteFunc(first.Flows, func(flow Flow) bool { return !stillDiffers[flow.Raw] }), nil
}
