package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/test/lab"
)

// startNetworkManager runs Debian's, with a list of unmanaged devices of the user's own.
func startNetworkManager(t *testing.T, n *lab.Node) {
	t.Helper()
	cache, err := os.UserCacheDir()
	lab.Must(t, err)
	root := filepath.Join(cache, "plait", "network-manager")
	if _, err := os.Stat(root); err != nil {
		t.Fatalf(`%v ("make tools" installs what the lab needs)`, err)
	}
	n.Run(`mount -t overlay -o lowerdir=%s/usr:/usr overlay /usr
		rm -rf /etc/NetworkManager /var/lib/NetworkManager; mkdir /run/dbus
		mount -o remount,bind,ro /sys`, root) // a read-only /sys tells it not to wait for udev
	n.WriteFile("/etc/NetworkManager/NetworkManager.conf",
		"[main]\nplugins=keyfile\nauth-polkit=false\nno-auto-default=*\ndns=none\nhostname-mode=none\n")
	n.WriteFile("/etc/NetworkManager/conf.d/50-user.conf",
		"[keyfile]\nunmanaged-devices=interface-name:eth0;interface-name:br-*;interface-name:mine\n")
	n.WriteFile("/run/dbus/bus.conf", `<busconfig><type>system</type><listen>unix:path=/run/dbus/system_bus_socket</listen>
		<policy context="default"><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>`)
	n.Start("dbus-daemon", "--config-file=/run/dbus/bus.conf", "--nofork")
	lab.Eventually(t, "D-Bus listens", func() error { _, err := os.Stat(n.Outside("/run/dbus/system_bus_socket")); return err })
	n.Start("/usr/sbin/NetworkManager", "--debug")
}

func TestNetworkManagerIsToldToLeaveOurDevicesAlone(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{})
	east := l.AddNode("east")
	l.Register(east.Member)
	startNetworkManager(t, east)
	waitManaged := func(device string, want bool) {
		t.Helper()
		lab.Eventually(t, fmt.Sprintf("NetworkManager has %s as managed: %t", device, want), func() error {
			state, err := east.Try("/usr/bin/nmcli", "-g", "GENERAL.STATE", "device", "show", device)
			if err != nil {
				return err
			}
			return lab.Expect(strings.Contains(state, "unmanaged") != want, "its state is %s", state)
		})
	}
	east.Run(`for name in plait-probe mine other; do
		ip link add $name up type bridge; ip address add 203.0.113.${#name}/32 dev $name; done`)
	waitManaged("plait-probe", true)

	// As in a container: the host's files lie under another root, and its processes are out of sight.
	script := `mkdir -p /run/host/etc /run/host/run/dbus /run/host/proc/sys/net
		for dir in etc run/dbus proc/sys/net; do mount --bind /$dir /run/host/$dir; done
		mount -t tmpfs tmpfs /etc/NetworkManager; mount -t tmpfs tmpfs /run/dbus; exec "$@"`
	command := []string{
		"--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-ec", script, "sh", lab.Program("plaitd"),
	}
	east.Agent = east.Start("unshare", append(command, east.AgentArgs("--host-root", "/run/host")...)...)
	east.WaitReady()
	web := east.Pod("web")
	devices := map[string]bool{"plait-probe": false, api.Gateway: false, web.Link(): false, "mine": false, "other": true}
	for device, managed := range devices {
		waitManaged(device, managed)
	}
	east.MustReach(web.Addresses...)
}

func TestNetworkdGetsFilesThatSortFirst(t *testing.T) {
	_, east := single(t, lab.Spec{})
	east.Run("mkdir -p /etc/systemd/network")
	lab.Eventually(t, "the files are written", func() error {
		text, _ := east.Try("cat", "/etc/systemd/network/00-plait.network", "/etc/systemd/network/00-plait.link")
		return lab.Holds(text, "Name=plait*", "Unmanaged=yes", "MACAddressPolicy=none")
	})
}

// Both Nodes report the same address, as all do on Vagrant.
func TestUnderlaySettingPicksAnInterfaceAndPeersLearnIt(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Kubernetes: true})
	for i, name := range []string{"east", "west"} {
		n := l.AddNode(name)
		n.Run("ip link add nat0 up type bridge; ip address add 10.0.2.15/24 dev nat0")
		l.Register(lab.Member{Name: name, Address: netip.MustParseAddr("10.0.2.15"), Subnets: n.Member.Subnets})
		n.StartAgent("--underlay", []string{n.Uplink, "192.0.2.0/24"}[i])
	}
	east, west := l.Nodes[0], l.Nodes[1]
	east.WaitPeers(1)
	west.WaitPeers(1)
	east.Pod("web").MustReach(west.Pod("db").Addresses...)
	if got := l.API.Node("west").Annotations[api.AnnotationUnderlay]; got != "192.0.2.12" {
		t.Errorf("west announces %q", got)
	}

	west.Agent.Stop(syscall.SIGTERM)
	west.StartAgent("--underlay", "eth9")
	west.WaitUnready(`no address of this node fits the underlay setting "eth9"`)
	waitRoutes(t, east, west.Member)
}

func TestRouteOfAnotherProgramIsReportedAndLeftAlone(t *testing.T) {
	l, east := single(t, lab.Spec{})
	const foreign = "10.244.7.0/24 via 192.0.2.99"
	east.Run("ip route add %s", foreign)
	l.Register(member("b", "192.0.2.21", "10.244.7.0/24"), member("c", "192.0.2.22", "10.244.9.0/24"))
	east.WaitWarning("a route that is not Plait's takes 10.244.7.0/24")
	east.WaitPeers(2)
	lab.Must(t, lab.Holds(east.Run("ip route"), foreign, "10.244.9.0/24 via 169.254.1.1"))
}

func TestRoutesAreMerged(t *testing.T) {
	l, east := single(t, lab.Spec{})
	l.Register(
		member("a", "192.0.2.20", "10.244.0.0/24"),
		member("b", "192.0.2.22", "10.244.2.0/24"),
		member("c", "192.0.2.23", "10.244.3.0/24"))
	waitOneRoute := func(want string) {
		t.Helper()
		lab.Eventually(t, "one route covers all", func() error {
			routes := east.Run("ip route show dev plait-tun0 | cut -d' ' -f1")
			return lab.Expect(routes == want, "there are %q", routes)
		})
	}
	waitOneRoute("10.244.0.0/22")
	l.Register(member("outside", "192.0.2.24", "10.245.0.0/24"))
	east.RestartAgent(syscall.SIGTERM, "--cluster-cidr", "10.244.0.0/16")
	waitOneRoute("10.244.0.0/16")
	east.WaitLog(`node "outside"`, "outside the cluster CIDR")
}

func TestTrafficStopsAndTheNodeIsAsBeforeAfterUninstall(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Spec{Families: lab.DualStack})
	east := l.AddNode("east")
	l.Register(east.Member, lab.Phantom(0))
	east.Run("mkdir -p /etc/NetworkManager /etc/systemd/network; iptables-nft -P FORWARD DROP")
	east.WriteFile("/etc/settings.yaml", "logLevel: debug")
	east.WriteFile("/etc/cni/net.d/99-other.conf", "{}")
	snapshot := func() string {
		return east.Run(`ip -br link | cut -d' ' -f1; ip -4 address; ip -4 route show table all; ip -6 route
			nft -s list ruleset 2>&1; ovs-vsctl show
			find /etc/cni /etc/NetworkManager /etc/systemd/network /opt/cni /var/lib/cni/networks /var/lib/plait /run/plait \
				! -type d 2>/dev/null | sort`)
	}
	before := snapshot()
	east.StartAgent("--config", "/etc/settings.yaml")
	east.WaitReady()
	web := east.Pod("web")
	web.MustReach(l.Underlay.Addresses...)

	uninstall := func() error {
		_, err := east.Try("env", "-u", "KUBECONFIG", lab.Program("plaitd"), "uninstall")
		return err
	}
	mustFail(t, uninstall(), "stop the agent first")
	east.Agent.Stop(syscall.SIGTERM)
	for range 2 {
		lab.Must(t, uninstall())
		if diff := cmp.Diff(strings.Split(before, "\n"), strings.Split(snapshot(), "\n")); diff != "" {
			t.Errorf("the node differs (-before +after):\n%s", diff)
		}
	}
	mustFail(t, web.Ping(lab.Router, 100), "network is unreachable")
}
