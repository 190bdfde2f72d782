//go:build artifacts

package artifacts

import (
	"path/filepath"
	"testing"

	"github.com/plait-net/plait/test/lab"
)

const upgradePackage = "apt-get install -y --reinstall ./next.deb"

// nextPackage returns the path of a copy of a package, with a later version.
func nextPackage(t *testing.T, deb string) string {
	dir := lab.DiskDir(t)
	run(t, dir, `dpkg-deb --raw-extract "$1" files
		sed -i 's/^Version: .*/&.1/' files/DEBIAN/control
		dpkg-deb -Znone --build files next.deb`, deb)
	return filepath.Join(dir, "next.deb")
}

func TestDebianPackageRunsANetwork(t *testing.T) {
	deb := released(t, "plait_VERSION_amd64.deb")
	n := newNetwork(t, deb, nextPackage(t, deb))
	east, west := n.east, n.west
	install := manual(t, "From the Debian package", 1)[0]
	removal := manual(t, "The Debian package", 2)
	remove, purge := removal[0], removal[1]

	t.Log("A new install brings Open vSwitch, and starts no agent.")
	n.runOnBoth(install, "Setting up openvswitch-switch", "list the hosts in /etc/plait/nodes.yaml")
	east.run("systemctl start plait")
	mustEqual(t, "the service without a nodes file", east.property("ActiveState"), "inactive")
	mustEqual(t, "the service", east.property("UnitFileState"), "enabled")
	mustEqual(t, "systemd's complaints", east.run("systemd-analyze verify plait.service"), "")
	east.run("plaitd check --config /etc/plait/settings.yaml --nodes-file /usr/share/doc/plait/examples/nodes.yaml")

	west.run(`echo 'PLAITD_FLAGS="--node-name west --state-dir /var/lib/plait-elsewhere --mtu 1400"' >>/etc/default/plait`)
	n.start(version)
	west.run("test -d /var/lib/plait-elsewhere")

	t.Log("An upgrade restarts the agents under traffic, and keeps the operator's files.")
	n.runOnBoth("echo 'logLevel: debug' >>/etc/plait/settings.yaml")
	n.replaceAgents(upgradePackage)
	n.runOnBoth("cat /etc/plait/settings.yaml", "\nlogLevel: debug")

	t.Log("The agent comes back after a crash, and after a reboot.")
	n.replaceAgents(`systemctl kill --signal KILL plait
		timeout 60 sh -c 'until [ "$(systemctl show plait --value --property NRestarts)" = 1 ]; do sleep 0.1; done'`)
	east.reboot()
	east.waitReady()
	n.web.MustReach(n.db.Addresses...)

	t.Log("Removing the package takes the network away, and installing it again brings it back.")
	west.run(remove)
	left := west.run("ovs-vsctl list-br; ls -A /etc/cni/net.d; ls /etc/plait")
	mustEqual(t, "what a removal leaves", left, "nodes.yaml\nsettings.yaml")
	west.run(install)
	west.waitReady()
	n.web.MustReach(west.Pod("cache").Addresses...)

	t.Log("An upgrade does not start a service that the operator has turned off.")
	west.run("systemctl disable --now plait")
	west.run(upgradePackage)
	mustEqual(t, "the service", west.property("ActiveState")+" and "+west.property("UnitFileState"), "inactive and disabled")

	t.Log("Without Open vSwitch the package can still be removed, and a second round finishes the work.")
	east.run("systemctl stop openvswitch-switch")
	east.run(remove, "parts of the network remain")
	east.run("systemctl start openvswitch-switch")
	east.run(install)

	t.Log("A purge leaves nothing.")
	for _, h := range n.hosts() {
		h.run(purge)
		mustEqual(t, "what a purge leaves on "+h.Name, h.leftovers(), "")
	}
}

// A node of a cluster may have the package for plaitctl alone.
func TestRemovingAnUnusedPackageLeavesAnotherAgentsFilesAlone(t *testing.T) {
	h := newHost(t, lab.New(t, lab.Spec{}), "east", []string{released(t, "plait_VERSION_amd64.deb")})
	h.run(manual(t, "From the Debian package", 1)[0])
	h.run("mkdir -p /etc/cni/net.d; echo theirs >" + lab.ConfFile)
	h.run("apt-get purge -y plait")
	h.run("cat "+lab.ConfFile, "theirs")
}

func TestFirstInstallStartsNoSecondAgent(t *testing.T) {
	h := newHost(t, lab.New(t, lab.Spec{}), "east", []string{released(t, "plait_VERSION_amd64.deb")})
	h.run(`dpkg-deb --extract plait_*.deb own
		install -D own/usr/share/doc/plait/examples/nodes.yaml /etc/plait/nodes.yaml
		systemd-run --unit by-hand own/usr/bin/plaitd --nodes-file /etc/plait/nodes.yaml`)
	lab.Eventually(t, "the operator's own agent answers", func() error {
		_, err := h.Client.Status(lab.Context(t))
		return err
	})
	h.run(manual(t, "From the Debian package", 1)[0], "the service was not started")
	mustEqual(t, "the service", h.property("ActiveState"), "inactive")
}
