package e2e

import (
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/api"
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

func TestUninstallRemovesLinksThatALostDatabaseHasLeft(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{})
	east := l.AddNode("east")
	l.Register(east.Member)
	east.StartAgent()
	kernel := east.WaitReady().Datapath == string(ovs.Kernel)
	east.Agent.Stop(syscall.SIGTERM)
	east.Vswitchd.Stop(syscall.SIGKILL)
	east.Database.Stop(syscall.SIGKILL)
	lab.Must(t, os.Remove(east.Outside(lab.DatabaseFile)))
	east.StartDatabase()
	east.StartVswitchd()
	lab.Must(t, lab.Holds(east.Run("ip -br link"), api.Gateway, api.Bridge))

	_, err := east.Try("env", "-u", "KUBECONFIG", lab.Program("plaitd"), "uninstall")
	if kernel && err != nil {
		// The kernel lets only Open vSwitch delete these links, so saying that they are left is all that can be done.
		mustFail(t, err, "a reboot removes it")
		return
	}
	lab.Must(t, err)
	if links := east.Run("ip -br link"); strings.Contains(links, "plait") {
		t.Errorf("the node still has:\n%s", links)
	}
}
