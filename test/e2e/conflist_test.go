package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/test/lab"
)

// Entries of the shape that the meshes' installers append.
const (
	istioEntry   = `{"name": "istio-cni", "type": "istio-cni", "ambient_enabled": true, "exclude_namespaces": ["kube-system"]}`
	linkerdEntry = `{"name": "linkerd-cni", "type": "linkerd-cni", "linkerd": {"proxy-uid": 2102, "ports-to-redirect": []}}`
)

func readConf(n *lab.Node) (conflist map[string]any, err error) {
	text, err := n.ReadFile(lab.ConfFile)
	if err != nil {
		return nil, err
	}
	err = json.Unmarshal([]byte(text), &conflist)
	return conflist, err
}

// withEntry returns the node's conflist with one more plugin, on one line and with sorted keys.
func withEntry(t *testing.T, n *lab.Node, entry string) string {
	t.Helper()
	conflist, err := readConf(n)
	lab.Must(t, err)
	conflist["plugins"] = append(conflist["plugins"].([]any), json.RawMessage(entry))
	text, err := json.Marshal(conflist)
	lab.Must(t, err)
	return string(text)
}

// afterALook makes a change, and returns when the agent has looked at the conflist.
// The agent restores its plugin in the same pass, and logs that.
func afterALook(t *testing.T, n *lab.Node, change func()) {
	t.Helper()
	plugin := lab.BinDir + "/plait-cni"
	passes := func() int { return strings.Count(n.Agent.Log(), "wrote "+plugin) }
	before := passes()
	ctl(t, n.Host, "pause 1h", 0)
	change()
	n.Run("rm %s", plugin)
	ctl(t, n.Host, "pause 0", 0)
	lab.Eventually(t, "the agent has checked its files", func() error { return lab.Expect(passes() > before, "not yet") })
}

func TestEntriesOfServiceMeshesStayInTheConflist(t *testing.T) {
	_, east := single(t, lab.Spec{})
	east.InstallPlugins("portmap")
	east.RestartAgent(syscall.SIGTERM)
	identity := func() string { return east.Run("stat -c '%%i %%y' %[1]s; cat %[1]s", lab.ConfFile) }

	// Istio renames a new file into place.
	var saved string
	afterALook(t, east, func() {
		east.WriteFile(lab.ConfFile, withEntry(t, east, istioEntry))
		saved = identity()
	})
	lab.Must(t, lab.Expect(identity() == saved, "the file was rewritten: %s", identity()))

	// Linkerd moves one from another file system, which writes it in place.
	text := withEntry(t, east, linkerdEntry)
	half := len(text) / 2
	afterALook(t, east, func() { east.Run("printf %%s '%s' >%s", text[:half], lab.ConfFile) })
	east.Run("printf %%s '%s' >>%s", text[half:], lab.ConfFile)
	saved = identity()
	east.RestartAgent(syscall.SIGTERM)
	lab.Must(t, lab.Expect(identity() == saved && strings.HasSuffix(saved, text), "the file was rewritten: %s", identity()))

	want, err := readConf(east)
	lab.Must(t, err)
	for _, damage := range []string{
		`sed -i 's/"bandwidth": *true/"bandwidth": false/; s/"1.0.0"/"0.3.1"/'`,
		`sed -i 's/"portMappings"/"other"/'`,
		"truncate -s 100",
		"rm",
	} {
		east.Run("%s %s", damage, lab.ConfFile)
		lab.Eventually(t, "all entries are back after "+damage, func() error {
			have, err := readConf(east)
			diff := cmp.Diff(want, have)
			return errors.Join(err, lab.Expect(diff == "", "-want +have:\n%s", diff))
		})
	}
}

func TestConflistIsForRootAloneAndAStricterModeStays(t *testing.T) {
	_, east := single(t, lab.Spec{})
	plugin := lab.BinDir + "/plait-cni"
	waitMode := func(path, want string) {
		t.Helper()
		lab.Eventually(t, path+" has the mode "+want, func() error {
			have, err := east.Try("stat", "-c", "%a", path)
			return errors.Join(err, lab.Expect(strings.TrimSpace(have) == want, "it has %s", have))
		})
	}
	waitMode(lab.ConfFile, "600")
	east.Run("chmod 666 %s", lab.ConfFile)
	waitMode(lab.ConfFile, "600")

	east.Run("chmod 400 %s; chmod 700 %s", lab.ConfFile, plugin)
	east.RestartAgent(syscall.SIGTERM)
	waitMode(lab.ConfFile, "400")
	waitMode(plugin, "700")
	east.Run("rm %s", lab.ConfFile)
	waitMode(lab.ConfFile, "400")
	lab.Must(t, east.Pod("web").Check())
}

func TestMultusIsHealthyOnlyIfItDelegatesToPlait(t *testing.T) {
	_, east := single(t, lab.Spec{})
	const path = "/etc/cni/net.d/00-multus.conf"
	own, err := east.ReadFile(lab.ConfFile)
	lab.Must(t, err)
	thin := `{"cniVersion": "1.0.0", "name": "multus-cni-network", "type": "multus", "delegates": [%s]}`
	thick := `{"cniVersion": "0.3.1", "name": "multus", "type": "multus-shim", "clusterNetwork": "/host/etc/cni/net.d/%s"}`
	for _, c := range []struct{ elsewhere, toPlait string }{
		{fmt.Sprintf(thin, `{"name": "cbr0", "plugins": [{"type": "flannel"}]}`), fmt.Sprintf(thin, own)},
		{fmt.Sprintf(thick, "10-flannel.conflist"), fmt.Sprintf(thick, "10-plait.conflist")},
	} {
		east.WriteFile(path, c.elsewhere)
		east.WaitWarning(path, "Multus's default network")
		diagnose(t, east, "cni", "Multus's default network there is not Plait")
		east.WriteFile(path, c.toPlait)
		lab.Eventually(t, "the warning is gone", func() error {
			warnings := east.Status().Warnings
			return lab.Expect(len(warnings) == 0, "%q", warnings)
		})
		diagnose(t, east, "", "")
	}
}

func TestPortmapThatLinksOutOfTheAgentsContainerIsChained(t *testing.T) {
	l, east := single(t, lab.Spec{})
	// k3s links each plugin to one program in its data directory.
	const data = "/var/lib/rancher/k3s/data"
	east.Run("mkdir -p %[1]s; ln -s %[1]s/cni %[2]s/portmap", data, lab.BinDir)
	east.WaitWarning("portmap is left out") // on the host itself, the agent can see that the link is broken
	east.Agent.Stop(syscall.SIGTERM)
	east.Run("cp %s %s/cni", lab.StockPlugin(t, "portmap"), data)

	// The container has the host's files under another root, but not that directory.
	const container = `mount -t tmpfs none /var/lib/rancher; mkdir /run/host; ln -s /etc /proc /run /run/host; exec "$0" "$@"`
	command := []string{"--mount", "sh", "-ec", container, lab.Program("plaitd")}
	east.Agent = east.Start("unshare", append(command, east.AgentArgs("--host-root", "/run/host")...)...)
	warnings := east.WaitReady().Warnings
	lab.Must(t, lab.Expect(len(warnings) == 0, "the agent warns: %q", warnings))

	web := east.Sandbox("web")
	web.Runtime.CapabilityArgs = map[string]any{
		"portMappings": json.RawMessage(`[{"hostPort": 80, "containerPort": 8080, "protocol": "tcp"}]`),
	}
	lab.Must(t, web.Add())
	web.Serve()
	lab.Eventually(t, "the host port answers", func() error {
		_, err := l.Underlay.Ask("tcp", netip.AddrPortFrom(east.Addresses[0], 80))
		return err
	})
}
