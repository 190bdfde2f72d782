package inspect

import (
	"maps"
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

func (e *exam) checkOVS() {
	const remedy = "start Open vSwitch; in a cluster, see: kubectl -n kube-system logs -l app.kubernetes.io/component=ovs"
	db, err := e.database()
	if err != nil {
		e.fail(remedy, "%v", err)
		return
	}
	version, err := e.appctl("version")
	switch {
	case err != nil:
		e.fail(remedy, "ovs-vswitchd does not answer: %v", err)
	case db.Restoring():
		e.fail("ovs-vsctl remove Open_vSwitch . other_config flow-restore-wait", "flow-restore-wait is set, under which a restarted switch handles no new packet")
	}
	first, _, _ := strings.Cut(string(version), "\n")
	e.pass("%s", first)
	if datapath, exists := db.Switch().Bridges[api.Bridge]; exists && err == nil {
		e.checkOVSFaults(vswitchd.ParseVersion(first), datapath)
	}
}

func (e *exam) checkDatapath() {
	db, _ := e.database()
	bridges := db.Switch().Bridges
	datapath, exists := bridges[api.Bridge]
	status, _ := e.status()
	userspace := slices.Contains(slices.Collect(maps.Values(bridges)), ovs.Userspace) || status.Settings["userspaceUplink"] == "true"
	if (datapath == ovs.Kernel || !exists && !userspace) && !host.HasKernelDatapath() {
		e.fail("modprobe openvswitch, and then restart a host's own ovs-vswitchd; or set userspaceUplink: true",
			"the kernel has no openvswitch module, and the node's address is on no userspace bridge")
	} else if !exists {
		e.pass("one is at hand")
	}
	e.pass("%s", datapath)
}

func (e *exam) checkFlows() {
	if _, err := e.status(); err != nil {
		entries, _ := e.entries()
		if !slices.ContainsFunc(entries, func(f openflow.Entry) bool { return flows.KindOf(f.Cookie) == flows.KindPipeline }) {
			e.fail(e.restore(), "the switch has none of Plait's flows")
		}
		e.pass("the switch has %d flows; only the agent could say if they are right", len(entries))
		return
	}
	e.Diff = true
	reply, err := e.flows()
	if len(reply.Flows) > 0 { // perhaps a change on its way
		time.Sleep(300 * time.Millisecond)
		again, _ := e.flows()
		reply.Flows = slices.DeleteFunc(reply.Flows, func(f Flow) bool {
			return !slices.ContainsFunc(again.Flows[:min(len(again.Flows), 1000)], func(g Flow) bool { return g.Raw == f.Raw })
		})
	}
	if err != nil {
		e.fail(e.restore(), "%v", err)
	} else if len(reply.Flows) > 0 {
		e.fail(e.restore(), "the switch differs from what the agent wants (see plaitctl flows --diff), as in this %s flow: %s", reply.Flows[0].Change, reply.Flows[0].Raw)
	}
	e.pass("the switch holds what the agent wants")
}
