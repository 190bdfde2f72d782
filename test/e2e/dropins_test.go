package e2e

import (
	"testing"

	"github.com/plait-net/plait/test/lab"
)

// The kubelet makes the folders that the manifest mounts, whether their daemons are installed or not.
func TestHostWithoutNetworkManagerGetsNoDropInAndLosesAStaleOne(t *testing.T) {
	t.Parallel()
	const (
		root   = "/run/host"
		dropIn = root + "/etc/NetworkManager/conf.d/zz-plait.conf"
		other  = root + "/etc/NetworkManager/conf.d/other.conf"
	)
	l := lab.New(t, lab.Spec{})
	east := l.AddNode("east")
	l.Register(east.Member)
	east.Run("mkdir -p %s/etc/systemd/network %[1]s/run/dbus %[1]s/proc/sys/net", root)
	east.Run("mount --bind /proc/sys/net %s/proc/sys/net", root)
	east.WriteFile(dropIn, "# Written by plaitd, and removed by plaitd uninstall.\n")
	east.WriteFile(other, "")
	east.StartAgent("--host-root", root)
	east.WaitReady()

	// networkd can run without D-Bus, so on this host nothing shows that it is absent.
	lab.Eventually(t, "only networkd has a drop-in", func() error {
		_, err := east.Try("test", "-e", root+"/etc/systemd/network/00-plait.network", "-a", "!", "-e", dropIn)
		return err
	})
	east.Run("test -e %s", other)
	diagnose(t, east, "", "")
}
