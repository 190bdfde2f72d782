//go:build upgrade

package e2e

import (
	"path/filepath"
	"syscall"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// The first release took these, and a new node refuses them. East has the port from a flag, and west from its file.
func TestUpgradeKeepsANodeWhosePortAndCNIFileWouldNowBeRefused(t *testing.T) {
	forEachRelease(t, func(t *testing.T, r release) {
		const oddConf = "/etc/cni/net.d/10-plait.conf"
		l := lab.New(t, lab.Spec{})
		east, west := l.AddNode("east"), l.AddNode("west")
		l.Register(east.Member, west.Member)
		configure(west, "tunnelPort: 53")
		flags := map[*lab.Node][]string{
			east: {"--tunnel-port", "53", "--cni-conf", oddConf},
			west: {"--config", settingsFile},
		}
		for _, n := range l.Nodes {
			n.Programs = filepath.Dir(r.program("plaitd"))
			n.StartAgent(flags[n]...)
			n.WaitPeers(1)
		}
		addOnEast := func(name string) *lab.Pod {
			pod := east.Sandbox(name)
			pod.Conf = east.Run("cat %s", oddConf)
			lab.Must(t, pod.Add())
			return pod
		}
		web, db := addOnEast("default/web"), west.Pod("db")
		web.MustReach(db.Addresses...)

		for _, n := range l.Nodes {
			n.Programs = ""
			if port := n.RestartAgent(syscall.SIGTERM, flags[n]...).TunnelPort; port != 53 {
				t.Errorf("%s has the port %d", n.Name, port)
			}
		}
		east.WaitLog("already runs with", "--tunnel-port 53", "must end in .conflist")
		west.WaitWarning("line 1: tunnelPort 53 is the port of a well-known service")
		web.MustReach(db.Addresses...)
		addOnEast("default/late").MustReach(west.Pod("cache").Addresses...)
	})
}
