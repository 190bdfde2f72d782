//go:build kind

package kind

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// TestConformance makes a cluster, and runs the suite in test/conformance on it. That directory's run.sh prepares for it.
func TestConformance(t *testing.T) {
	program := filepath.Join(t.TempDir(), "conformance.test")
	if out, err := exec.Command("go", "-C", "../conformance", "test", "-c", "-o", program).CombinedOutput(); err != nil {
		t.Fatalf("building the suite: %v: %s", err, out)
	}

	// The suite has two pods that take the same ports of their nodes, so both nodes must accept pods.
	c := newCluster(t, withOneWorker)
	c.run("kubectl taint node %s node-role.kubernetes.io/control-plane-", c.nodes[0])
	c.install()
	c.run(`kind load docker-image --name %s "$AGNHOST_IMAGE"`, c.name)
	if os.Getenv("AGNHOST_IMAGE") != os.Getenv("SUITE_IMAGE") {
		// The stand-in has the real image's name only on the nodes, where nothing else can take it for that.
		for _, node := range c.nodes {
			c.run(`docker exec %s ctr -n k8s.io images tag "$AGNHOST_IMAGE" "$SUITE_IMAGE"`, node)
		}
	}

	// The agents were ready before the CRD came, and must enforce its policies without a restart.
	const listAgents = `kubectl -n kube-system get pods -l app.kubernetes.io/component=agent \
		-o jsonpath={.items[*].status.containerStatuses[*].containerID}`
	agents := c.run(listAgents)
	c.run(`kubectl create -f "$POLICY_CRD"`)
	c.wait("True", `kubectl get -f "$POLICY_CRD" -o jsonpath='{.status.conditions[?(@.type=="Established")].status}'`)

	suite := exec.Command(program, "-test.v", "-test.timeout=45m", "-kubeconfig", c.kubeconfig, "-only", os.Getenv("TESTS"))
	suite.Stdout = os.Stdout
	suite.Stderr = os.Stderr
	if err := suite.Run(); err != nil {
		t.Errorf("the suite failed: %v", err)
	}

	t.Log("The pods ran", os.Getenv("AGNHOST_IMAGE"))
	t.Log(c.run("kubectl -n kube-system exec daemonset/plait -- plaitctl status"))
	agentsNow := c.run(listAgents)
	lab.Must(t, lab.Expect(agents != "" && agentsNow == agents, "the agents' containers were %q, and are %q", agents, agentsNow))
}
