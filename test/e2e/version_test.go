package e2e

import (
	"encoding/json"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

func TestVersionShowsPlaitctlAndTheAgentsThatAnswer(t *testing.T) {
	t.Parallel()
	l := lab.Start(t, lab.Spec{Kubernetes: true}, "east", "west")
	east, west := l.Nodes[0], l.Nodes[1]
	version := east.Status().Version
	own := "plaitctl version " + version + "\n"
	cluster := " --kubeconfig " + l.API.Kubeconfig + " --via " + l.Via()

	ctl(t, east.Host, "--version", 0, own)
	lab.Must(t, lab.Holds(east.Run("%s --version", lab.Program("plaitd")), "plaitd version "+version))
	lab.Must(t, lab.Holds(east.Run("%s 2>&1", lab.Program("plait-cni")), "version "+version))

	if out := ctl(t, east.Host, "version", 0, own, "east  "+version); strings.Contains(out, "west") {
		t.Errorf("on east, another node is shown:\n%s", out)
	}
	ctl(t, east.Host, "version -o yaml", 0, "- node: east\n", "\nversion: ")
	ctl(t, l.Underlay, "version"+cluster, 0, own, "east  "+version, "west  "+version)

	west.Agent.Stop(syscall.SIGTERM)
	ctl(t, west.Host, "version", 0, own, "the agents' versions are unknown: ")
	ctl(t, l.Underlay, "version --kubeconfig /missing", 0, own, "unknown: read the kubeconfig")
	ctl(t, l.Underlay, "version"+cluster, 0, own, "east  "+version, "west  unknown: ")

	type agent struct{ Node, Version, Problem string }
	var report struct {
		Version string
		Agents  []agent
	}
	out := ctl(t, l.Underlay, "version -o json"+cluster, 0)
	lab.Must(t, json.Unmarshal([]byte(out), &report))
	if report.Version != version || len(report.Agents) != 2 {
		t.Fatalf("the report lacks plaitctl's version or a node:\n%s", out)
	}
	running, stopped := report.Agents[0], report.Agents[1]
	if running != (agent{Node: "east", Version: version}) || stopped.Version != "" || stopped.Problem == "" {
		t.Errorf("east should have a version, and west a problem:\n%s", out)
	}
}
