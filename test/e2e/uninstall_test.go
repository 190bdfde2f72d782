package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

func TestUninstallTakesOnlyPlaitsConditionOffTheNode(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	east := l.AddNode("east")
	l.Register(east.Member)
	east.StartAgent()
	conditions := func() string { return fmt.Sprint(l.API.Node(east.Name).Status.Conditions) }
	lab.Eventually(t, "the Node has Plait's condition", func() error { return lab.Holds(conditions(), "PlaitIsUp") })
	east.Agent.Stop(syscall.SIGTERM)
	uninstall := func() {
		t.Helper()
		_, err := east.Try(lab.Program("plaitd"), "uninstall", "--node-name", east.Name, "--kubeconfig", east.Kubeconfig)
		lab.Must(t, err)
	}

	uninstall()
	if left := conditions(); strings.Contains(left, "NetworkUnavailable") {
		t.Errorf("the Node still has: %s", left)
	}
	lab.Must(t, lab.Holds(conditions(), "MemoryPressure", "DiskPressure", "PIDPressure"))

	t.Log("the condition of the next network stays")
	l.API.Patch("/api/v1/nodes/east/status",
		`{"status": {"conditions": [{"type": "NetworkUnavailable", "status": "False", "reason": "FlannelIsUp"}]}}`)
	uninstall()
	lab.Must(t, lab.Holds(conditions(), "FlannelIsUp"))

	t.Log("a Node that is gone is no obstacle")
	l.Unregister(east.Name)
	uninstall()
}
