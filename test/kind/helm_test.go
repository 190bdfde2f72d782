//go:build kind

package kind

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/plait-net/plait/test/lab"
)

// helmCluster is a cluster that has the image of "make release". chart.sh prepares for it.
type helmCluster struct {
	*cluster
	version string
	// chart is the path of the packaged chart.
	chart string
	// datapath has the flags that this kernel needs.
	datapath string
}

func newHelmCluster(t *testing.T, shape shape) *helmCluster {
	version := os.Getenv("VERSION")
	lab.Must(t, lab.Expect(version != "", `this test is for "make test-chart" to run`))
	h := &helmCluster{cluster: newCluster(t, shape), version: version, chart: "dist/plait-" + version + ".tgz"}
	if _, err := os.Stat("/sys/module/openvswitch"); err != nil {
		h.datapath = "--set settings.userspaceUplink=true"
	}
	t.Log("Helm is", h.run("helm version --short"))
	archive := filepath.Join(t.TempDir(), "image.tar")
	h.run("gunzip <dist/plait-image-%s-linux-%s.tar.gz >%s", version, runtime.GOARCH, archive)
	h.run("kind load image-archive --name %s %s", h.name, archive)
	h.run(`kind load docker-image --name %s "$WORKLOAD_IMAGE"`, h.name)
	h.wait("default", "kubectl get serviceaccount default") // no pod is admitted before that exists
	return h
}

// helm runs a command of Helm's that must succeed, and returns all that it prints.
func (h *helmCluster) helm(format string, args ...any) string {
	h.t.Helper()
	command := "helm " + fmt.Sprintf(format, args...) + " -n kube-system"
	start := time.Now()
	out := h.run("%s 2>&1", command)
	h.t.Logf("%s took %s:\n%s", command, time.Since(start).Round(time.Second), out)
	return out
}

// helmFails runs a command of Helm's that must fail, and checks what it prints.
func (h *helmCluster) helmFails(command string, parts ...string) string {
	h.t.Helper()
	out := h.run("! helm %s -n kube-system 2>&1", command)
	h.t.Logf("helm %s\n%s", command, out)
	lab.Must(h.t, lab.Holds(out, parts...))
	return out
}

// install installs the packaged chart. It does not wait.
func (h *helmCluster) install(values string) {
	h.t.Helper()
	h.helm("install plait %s %s --set %s", h.chart, h.datapath, values)
}

// waitEmpty waits until a script prints nothing.
func (h *helmCluster) waitEmpty(format string, args ...any) {
	h.t.Helper()
	h.wait("left: <>", `left=$(%s); echo "left: <$left>"`, fmt.Sprintf(format, args...))
}

// waitNoObjects waits until the API has no object whose name holds a text.
func (h *helmCluster) waitNoObjects(name string) {
	h.t.Helper()
	const kinds = "pods,daemonsets,controllerrevisions,jobs,configmaps,secrets,serviceaccounts,networkpolicies,roles," +
		"rolebindings,clusterroles,clusterrolebindings,validatingadmissionpolicies,validatingadmissionpolicybindings"
	h.waitEmpty("kubectl get %s -A -o name | sed -n '/%s/{/%s/!p}'", kinds, name, h.name)
}

// traces returns a script that lists what a node has of Plait's or of its OVS, other than empty directories.
func (h *helmCluster) traces(node string) string {
	return fmt.Sprintf(`docker exec %s sh -c 'ip -br link; ip route show table all; ip -6 route show table all
		nft list ruleset; ps -e -o comm=
		find /etc /opt /run/plait /run/openvswitch /var/lib/cni/networks /var/lib/plait* ! -type d 2>/dev/null; true' |
		sed -En '/plait|ovs|openvswitch/{/kubernetes\//!p}'`, node)
}

// mustBeGone checks that nothing of Plait's is left on the nodes, or in the API.
func (h *helmCluster) mustBeGone() {
	h.t.Helper()
	h.waitNoObjects("plait")
	for _, node := range h.nodes {
		h.waitEmpty("%s", h.traces(node))
	}
	nodes := h.run("kubectl get nodes -o jsonpath='{.items[*].metadata.annotations} {.items[*].status.conditions}'")
	if strings.Contains(nodes, "plait-net") || strings.Contains(nodes, "NetworkUnavailable") {
		h.t.Errorf("the Nodes still say: %s", nodes)
	}
}
