//go:build upgrade

package e2e

import (
	"path/filepath"
	"syscall"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// web ── east ══ west, on the release ── db
func TestUpgradeMayWaitWhileOtherNodesChangeTheirTunnel(t *testing.T) {
	forEachRelease(t, func(t *testing.T, r release) {
		l := lab.New(t, lab.Spec{Kubernetes: true, Flags: []string{"--config", settingsFile}})
		east, west := l.AddNode("east"), l.AddNode("west")
		l.Register(east.Member, west.Member)
		west.Programs = filepath.Dir(r.program("plaitd"))
		for _, n := range l.Nodes {
			configure(n, "")
			n.StartAgent()
		}
		east.WaitPeers(1)
		west.WaitPeers(1)
		web, db := east.Pod("web"), west.Pod("db")
		tr := newTraffic(t)
		tr.between(web, db.Addresses[0])

		for _, n := range l.Nodes {
			configure(n, "tunnel: geneve")
		}
		waitOwnTunnel(l, east, way{tunnel: "geneve", port: 6081})
		west.WaitWarning("when the agent restarts")
		east.RestartAgent(syscall.SIGKILL)
		east.WaitPath("west", "vxlan:4789", "it has the tunnel vxlan:4789")
		db.MustReach(web.Addresses...)

		t.Log("the upgrade completes the change")
		west.Programs = ""
		west.RestartAgent(syscall.SIGTERM)
		l.WaitPaths("geneve:6081")
		waitTunnels(east, "geneve:6081")
		waitTunnels(west, "geneve:6081")
		tr.mustHaveSurvived()

		t.Log("after a rollback, what the newer agent has offered no longer counts")
		east.RestartAgent(syscall.SIGTERM, "--direct-routing")
		west.RestartAgent(syscall.SIGTERM, "--direct-routing")
		l.WaitPaths("direct")
		west.Programs = filepath.Dir(r.program("plaitd"))
		if s := west.RestartAgent(syscall.SIGTERM); s.Tunnel != "geneve" {
			t.Errorf("the release has gone back to %s", s.Tunnel)
		}
		east.WaitPath("west", "geneve:6081", "it does not offer direct routing")
		web.MustReach(db.Addresses...)
	})
}
