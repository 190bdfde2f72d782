package inspect

import (
	"errors"
	"fmt"
	"io/fs"
)

// The checks that others depend on.
const (
	agentCheck     = "agent"
	ovsCheck       = "ovs"
	nodeCheck      = "node"
	datapathCheck  = "datapath"
	flowsCheck     = "flows"
	directCheck    = "direct"
	wireGuardCheck = "wireguard"
)

// The conditions that a check can depend on, other than another check.
const (
	// nodeSetUp holds once the node has pod subnets. Before that, little else exists.
	nodeSetUp = "node is set up"
	// hostFiles holds unless plaitctl runs in the OVS pod.
	hostFiles = "host's files are visible"
)

// doctor runs the checks of one node. It skips a check that depends on
// a failed one, so that each fault is reported once, by its cause.
type doctor struct {
	*node
	checks []Check
	// current is the name of the check that is running.
	current string
	// noted has the checks that have made a note.
	noted map[string]bool
	// notPassed has the checks that failed or could not be made.
	notPassed map[string]bool
}

// checkSpec is one entry in the doctor's list of checks.
type checkSpec struct {
	name string
	run  func()
	// needs has the earlier checks that must have passed, and the conditions that must hold.
	needs []string
}

func (d *doctor) checkList() []checkSpec {
	return []checkSpec{
		{name: agentCheck, run: d.checkAgent},
		{name: ovsCheck, run: d.checkOVS},
		{name: nodeCheck, run: d.checkNode, needs: []string{agentCheck}},
		{name: CheckSubnets, run: d.checkSubnets, needs: []string{agentCheck}},
		{name: datapathCheck, run: d.checkDatapath, needs: []string{ovsCheck}},
		{name: "ready", run: d.checkReady, needs: []string{agentCheck, ovsCheck, nodeCheck, datapathCheck}},
		{name: flowsCheck, run: d.checkFlows, needs: []string{ovsCheck, datapathCheck, nodeSetUp}},
		{name: "cni", run: d.checkCNI, needs: []string{hostFiles, nodeSetUp}},
		{name: "addresses", run: d.checkAddresses, needs: []string{agentCheck, nodeSetUp}},
		{name: "forwarding", run: d.checkForwarding, needs: []string{nodeSetUp}},
		{name: "firewall", run: d.checkFirewall, needs: []string{nodeSetUp}},
		{name: "conntrack", run: d.checkConntrack, needs: []string{ovsCheck, datapathCheck, nodeSetUp}},
		{name: "services", run: d.checkServices, needs: []string{agentCheck}},
		{name: "proxy", run: d.checkProxy, needs: []string{agentCheck}},
		{name: "audit", run: d.checkAudit, needs: []string{agentCheck}},
		{name: "daemons", run: d.checkDaemons, needs: []string{hostFiles}},
		{name: "peer-settings", run: d.checkPeerSettings, needs: []string{agentCheck, nodeSetUp}},
		{name: directCheck, run: d.checkDirect, needs: []string{ovsCheck, datapathCheck, nodeSetUp}},
		{name: wireGuardCheck, run: d.checkWireGuard, needs: []string{ovsCheck, datapathCheck, nodeSetUp}},
		{name: "paths", run: d.checkPaths, needs: []string{agentCheck, nodeSetUp, directCheck, wireGuardCheck}},
		{name: "probes", run: d.checkProbes, needs: []string{
			ovsCheck, datapathCheck, nodeSetUp, flowsCheck, directCheck, wireGuardCheck,
		}},
	}
}

func (n *node) runChecks() ([]Check, error) {
	// Without root every check would fail, and say nothing about the node.
	if _, err := n.database(); errors.Is(err, fs.ErrPermission) {
		return nil, err
	}
	d := &doctor{node: n, noted: map[string]bool{}, notPassed: map[string]bool{}}
	for _, check := range d.checkList() {
		d.current = check.name
		if reason := d.reasonToSkip(check); reason != "" {
			d.unknown("%s", reason)
			continue
		}
		check.run()
	}
	return d.checks, nil
}

// reasonToSkip describes the first need of a check that is not met, or returns "" if all are.
func (d *doctor) reasonToSkip(check checkSpec) string {
	for _, need := range check.needs {
		switch {
		case need == nodeSetUp && len(d.subnets()) == 0:
			return d.whyNoSubnets()
		case need == hostFiles && d.request.SwitchOnly:
			return "the host's files are out of sight without the agent's pod"
		case d.notPassed[need]:
			return fmt.Sprintf("it rests on the check %q", need)
		}
	}
	return ""
}

// whyNoSubnets tells a node that has no subnets from one where neither the agent nor the database can be asked for them.
func (d *doctor) whyNoSubnets() string {
	_, agentErr := d.status()
	_, databaseErr := d.database()
	if agentErr != nil && databaseErr != nil {
		return "the node's subnets are unknown, since neither the agent nor ovsdb-server answers"
	}
	return "the node has not been set up"
}

// record adds a result of the current check.
func (d *doctor) record(check Check) {
	check.Node = d.name()
	check.Name = d.current
	d.checks = append(d.checks, check)
	if check.Result != Pass {
		d.notPassed[d.current] = true
	}
}

// pass records that the current check has passed, unless it already has another result.
func (d *doctor) pass(format string, args ...any) {
	if !d.notPassed[d.current] && !d.noted[d.current] {
		d.record(Check{Result: Pass, Detail: fmt.Sprintf(format, args...)})
	}
}

// note records something that is no fault of this node, but may explain a symptom.
func (d *doctor) note(remedy, format string, args ...any) {
	d.noted[d.current] = true
	d.record(Check{Result: Pass, Note: true, Detail: fmt.Sprintf(format, args...), Remedy: remedy})
}

// fail records a fault of this node.
func (d *doctor) fail(remedy, format string, args ...any) {
	d.record(Check{Result: Fail, Detail: fmt.Sprintf(format, args...), Remedy: remedy})
}

// failPeer records a fault between this node and a peer.
func (d *doctor) failPeer(peer, remedy, format string, args ...any) {
	d.record(Check{Result: Fail, Peer: peer, Detail: fmt.Sprintf(format, args...), Remedy: remedy})
}

// unknown records why the current check could not be made.
func (d *doctor) unknown(format string, args ...any) {
	d.record(Check{Result: Unknown, Detail: fmt.Sprintf(format, args...)})
}

// repairRemedy returns the remedy for a fault that a running agent repairs by itself.
func (d *doctor) repairRemedy() string {
	status, err := d.status()
	if err != nil {
		return "start the agent, which restores this"
	}
	if !status.PausedUntil.IsZero() {
		return "repair is paused; end that with: plaitctl pause 0"
	}
	return "the agent restores this within seconds; if it does not, its log names what keeps undoing that"
}
