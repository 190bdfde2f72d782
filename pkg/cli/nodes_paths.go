package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// pathColumn names the path to a node. It names two if the node's subnets differ in that.
func pathColumn(node api.Node) string {
	var names []string
	for _, path := range node.Paths {
		names = append(names, pathName(path.Via))
	}
	return cmp.Or(commaSeparated(slices.Compact(names)), "-")
}

// pathRemarks says how the path to a node falls short of the settings.
func pathRemarks(node api.Node) []string {
	var remarks []string
	if slices.ContainsFunc(node.Paths, func(path api.Path) bool { return path.Unencrypted }) {
		remarks = append(remarks, "unencrypted")
	}
	for _, path := range node.Paths {
		if path.Change != "" {
			remarks = append(remarks, path.Change)
		}
	}
	return slices.Compact(remarks)
}

// pathSummary counts what the nodes of the overlay announce, and how one of them reaches the others.
type pathSummary struct {
	// from is that node's name. It is "" if it has no paths to show.
	from string

	nodes    int
	byTunnel map[string]int
	withKey  int

	peers       int
	unsettled   int
	notByTunnel int
}

func summarisePaths(nodes []listedNode) pathSummary {
	s := pathSummary{byTunnel: map[string]int{}}
	for _, node := range nodes {
		if node.Problem == "" {
			s.add(node)
		}
	}
	return s
}

func (s *pathSummary) add(node listedNode) {
	s.nodes++
	if node.Tunnel != "" {
		s.byTunnel[node.Tunnel]++
	}
	if node.PublicKey != "" {
		s.withKey++
	}
	if len(node.Paths) == 0 {
		return
	}
	s.from = node.PathsFrom
	s.peers++
	if len(pathRemarks(node.Node)) > 0 {
		s.unsettled++
	}
	if !inspect.IsOwnTunnel(node.Paths[0].Via) {
		s.notByTunnel++
	}
}

// progress says how far a change has come. It returns "" unless nodes differ or wait.
func (s pathSummary) progress() string {
	var parts []string
	if len(s.byTunnel) > 1 {
		parts = append(parts, "the nodes' tunnels are "+countsByPath(s.byTunnel))
	}
	if s.withKey > 0 && s.withKey < s.nodes {
		parts = append(parts, fmt.Sprintf("%d of %d nodes have a WireGuard key", s.withKey, s.nodes))
	}
	if s.unsettled > 0 {
		parts = append(parts, fmt.Sprintf("%s waits for %d of its %d peers", s.from, s.unsettled, s.peers))
	}
	return strings.Join(parts, "; ")
}

// isUniform reports whether one tunnel serves all nodes, so that other agents have nothing to add.
func (s pathSummary) isUniform() bool {
	return s.progress() == "" && s.withKey == 0 && s.notByTunnel == 0
}

// addStatuses asks the running agents that have not given their status yet. It asks none in a large cluster.
func (o *options) addStatuses(ctx context.Context, nodes []listedNode) {
	if len(nodes) > maxAskedAgents {
		return
	}
	var names []string
	var asked []*listedNode
	for i, node := range nodes {
		isRunning := node.Agent == agentReady || node.Agent == agentUnready
		if isRunning && node.status == nil {
			names = append(names, node.Name)
			asked = append(asked, &nodes[i])
		}
	}
	for i, report := range o.askAgents(ctx, names) {
		asked[i].status = report.Status
	}
}

func (o *options) printPathSummary(nodes []listedNode) {
	summary := summarisePaths(nodes)
	if progress := summary.progress(); progress != "" {
		o.out.line(yellow, "A change is under way: %s.", progress)
	}
	if !o.wholeCluster() || summary.from == "" {
		return
	}
	o.out.line(none, "PATH is the one from %s; --node picks another node.", summary.from)
	if !summary.isUniform() {
		o.printAgentsPaths(nodes)
	}
}

// printAgentsPaths adds up the paths of all agents that have given their status.
func (o *options) printAgentsPaths(nodes []listedNode) {
	agents := 0
	byPath := map[string]int{}
	var unencrypted []string
	for _, node := range nodes {
		if node.status == nil {
			continue
		}
		agents++
		for via, subnets := range node.status.PeersByPath {
			byPath[via] += subnets
		}
		if node.status.UnencryptedPeers > 0 {
			unencrypted = append(unencrypted, node.Name)
		}
	}
	if len(byPath) == 0 {
		o.out.line(none, "plaitctl status counts the paths of every node.")
		return
	}
	o.out.line(none, "Paths to subnets, from %d of %d nodes: %s.", agents, len(nodes), countsByPath(byPath))
	if len(unencrypted) > 0 {
		o.out.line(yellow, "Nodes with unencrypted peers: %s.", abridge(unencrypted))
	}
}
