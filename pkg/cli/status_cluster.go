package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// showClusterStatus shows a row for each node. A cluster of one node gets that node's own report.
func (o *options) showClusterStatus(ctx context.Context) error {
	nodes, err := o.nodeNames(ctx)
	if err != nil {
		return err
	}
	// Programs have always got one node's status where only one can be asked.
	if len(nodes) == 1 && o.format.structured() {
		return o.showStatus(ctx, nodes[0])
	}
	bare, err := o.nodesWithoutPlait(ctx)
	if err != nil {
		printError(fmt.Errorf("nodes without a pod of Plait's are left out: %w", err))
	}
	if len(nodes) == 1 && len(bare) == 0 {
		return o.showStatus(ctx, nodes[0])
	}

	all := slices.Concat(nodes, bare)
	slices.Sort(all)
	reports := onNodes(all, func(node string) agentReport { return o.reportOnAgent(ctx, node) })
	if err := o.emit(reports, func() { o.printClusterStatus(reports) }); err != nil {
		return err
	}
	if slices.ContainsFunc(reports, func(r agentReport) bool { return r.Agent != agentReady }) {
		return errFindings
	}
	return nil
}

// reportOnAgent is askAgent, but takes the API server's word where pods/exec has no running agent to reach.
func (o *options) reportOnAgent(ctx context.Context, node string) agentReport {
	if c, err := o.cluster(); err == nil && o.via == "" {
		// nodeNames has read these, so there is no error.
		byNode, _ := c.podsByNode(ctx)
		if health := byNode[node].agentHealth(); health.Agent == agentMissing || health.Agent == agentDown {
			return agentReport{Node: node, agentHealth: health}
		}
	}
	return o.askAgent(ctx, node)
}

func (o *options) printClusterStatus(reports []agentReport) {
	var rows [][]string
	readyAgents := 0
	for _, report := range reports {
		rows = append(rows, statusRow(report))
		if report.Agent == agentReady {
			readyAgents++
		}
	}
	c := green
	if readyAgents < len(reports) {
		c = red
	}
	o.out.line(c, "%d of %d agents are ready", readyAgents, len(reports))
	o.printList([]string{"NODE", "AGENT", "VERSION", "PODS", "PEERS", "FLOWS", "SETTINGS", "STATE"}, rows)
}

func statusRow(report agentReport) []string {
	s := report.Status
	if s == nil {
		return []string{report.Node, string(report.Agent), "-", "-", "-", "-", "-", report.AgentProblem}
	}
	remarks := statusRemarks(*s)
	if report.AgentProblem != "" {
		remarks = slices.Insert(remarks, 0, report.AgentProblem)
	}
	state := stateOK
	if len(remarks) > 0 {
		state = strings.Join(remarks, "; ")
	}
	return []string{
		report.Node,
		string(report.Agent),
		s.Version,
		strconv.Itoa(s.Pods),
		cmp.Or(countsByPath(s.PeersByPath), strconv.Itoa(s.Peers)),
		strconv.Itoa(s.Flows),
		s.SettingsHash,
		state,
	}
}
