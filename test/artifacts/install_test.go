//go:build artifacts

package artifacts

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// network is two hosts that follow docs/hosts.md:
//
//	web ── east ══ tunnel ══ west ── db
type network struct {
	t          *testing.T
	east, west *host
	web, db    *lab.Pod
}

func newNetwork(t *testing.T, files ...string) *network {
	east, west := newHosts(t, files...)
	return &network{t: t, east: east, west: west}
}

func (n *network) hosts() []*host { return []*host{n.east, n.west} }

func (n *network) runOnBoth(script string, parts ...string) {
	n.t.Helper()
	for _, h := range n.hosts() {
		h.run(script, parts...)
	}
}

// start brings the network up on hosts that have Plait installed, and attaches the pods.
func (n *network) start(wantVersion string) {
	t := n.t
	if !lab.KernelDatapath() {
		n.runOnBoth("mkdir -p /etc/plait; echo 'userspaceUplink: true' >>/etc/plait/settings.yaml")
	}
	start := manual(t, "Start", 2)
	n.runOnBoth(start[0])
	for _, h := range n.hosts() {
		status := h.waitReady()
		t.Logf("%s runs Open vSwitch %s on the %s datapath", h.Name, status.OVSVersion, status.Datapath)
		if len(status.Warnings) > 0 {
			t.Errorf("the agent on %s warns: %q", h.Name, status.Warnings)
		}
		h.run(start[1], h.Name+" is ready")
		h.run("plaitctl version; echo end", "plaitctl version "+wantVersion+"\n", h.Name+"  "+wantVersion+"\n")
	}
	n.runOnBoth(manual(t, "Change the network", 1)[0], "2 nodes")

	demo := manual(t, "Attach a container", 3)
	n.runOnBoth(demo[0])
	n.east.run(demo[1])
	n.runOnBoth(demo[2])
	for _, h := range n.hosts() {
		lab.Eventually(t, "the address is freed", func() error { return lab.Expect(h.waitReady().Pods == 0, "it is leased") })
	}

	n.web = n.east.Pod("web")
	n.db = n.west.Pod("db")
	n.web.MustReach(n.db.Addresses...)
	n.db.MustReach(n.web.Addresses...)
	n.east.run("plaitctl doctor")
}

// replaceAgents runs a script on each host in turn. It must bring a new agent, and may lose no packet.
func (n *network) replaceAgents(script string) {
	t := n.t
	pings := n.web.Flood(n.db.Addresses[0])
	stream := n.web.Stream(lab.Echo(n.db.Addresses[0]))
	for _, h := range n.hosts() {
		before := h.property("MainPID")
		h.run(script)
		h.waitReady()
		if h.property("MainPID") == before {
			t.Errorf("%s still runs the old agent", h.Name)
		}
	}
	lab.Must(t, stream.Stop())
	loss := pings.Stop()
	t.Logf("%d of %d pings were lost", loss.Lost, loss.Sent)
	if loss.Lost > 0 {
		t.Errorf("the first was lost at %s", loss.FirstLost)
	}
}

// leftovers lists what a host has of Plait's, in the kernel, in Open vSwitch and on disk.
func (h *host) leftovers() string {
	h.t.Helper()
	inKernel := h.Run("{ ip -brief link; ip route; nft list tables; } | grep plait || true")
	inContainer := h.run(`ovs-vsctl list-br
		systemctl list-units --plain --no-legend 'plait*'
		find /etc /opt /run /usr /var/lib -xdev -iname '*plait*' -prune -print | sort`)
	return strings.TrimSpace(inKernel + "\n" + inContainer)
}

func TestArchiveRunsANetwork(t *testing.T) {
	n := newNetwork(t, released(t, "plait-VERSION-linux-amd64.tar.gz"))
	install := manual(t, "From the archive", 1)[0]
	n.runOnBoth(install)
	n.start(version)

	n.replaceAgents(install + manual(t, "Upgrade", 1)[0])

	n.east.run(manual(t, "The archive, or source", 1)[0])
	mustEqual(t, "what is left", n.east.leftovers(), "")
}

func TestInstallFromGitRunsANetwork(t *testing.T) {
	// The hosts clone a copy of the repository, which has a tag for the programs to take their version from.
	dir := lab.DiskDir(t)
	run(t, dir, `git clone --quiet --bare "file://$1" plait.git
		git -C plait.git tag v999.0.0`, inCheckout(t, "."))
	n := newNetwork(t, filepath.Join(dir, "plait.git"))
	n.runOnBoth(manual(t, "From source", 1)[0])
	n.start("999.0.0")

	n.east.run(manual(t, "The archive, or source", 1)[0])
	mustEqual(t, "what is left", n.east.leftovers(), "")
}
