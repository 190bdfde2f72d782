package host

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
)

// daemon is a program that would otherwise manage Plait's devices.
type daemon struct {
	// name is also that of its systemd service.
	name string
	// folder exists where the daemon is installed.
	folder string
	// dropIn is the path of Plait's file for it, and content what that holds.
	dropIn  string
	content string
	// busName is its name on D-Bus. A daemon without one notices new files by itself.
	busName string
	// reload makes it read its files again.
	reload busCall
	// needsBus is true of a daemon that cannot run on a host without D-Bus.
	needsBus bool
}

const (
	dropInHeader = "# Written by plaitd, and removed by plaitd uninstall.\n"
	// reloadConfiguration is the flag by which NetworkManager reloads its files and nothing else.
	reloadConfiguration uint32 = 1
)

var daemons = []daemon{
	{
		name:   "NetworkManager",
		folder: "etc/NetworkManager",
		dropIn: "etc/NetworkManager/conf.d/zz-plait.conf",
		// "+=" keeps other files' lists, and the device section survives a later "=".
		content: dropInHeader +
			"[keyfile]\n" +
			"unmanaged-devices+=interface-name:plait*;interface-name:ovs-system;interface-name:ovs-netdev;" +
			"interface-name:*_sys;interface-name:*_sys_*\n" +
			"\n" +
			"[device-plait]\n" +
			"match-device=interface-name:plait*\n" +
			"managed=0\n",
		busName:  "org.freedesktop.NetworkManager",
		needsBus: true,
		reload: busCall{
			object:    "/org/freedesktop/NetworkManager",
			method:    "org.freedesktop.NetworkManager.Reload",
			arguments: []any{reloadConfiguration},
		},
	},
	{
		name:   "systemd-networkd",
		folder: "etc/systemd/network",
		dropIn: "etc/systemd/network/00-plait.network",
		content: dropInHeader +
			"[Match]\n" +
			"Name=plait* ovs-system ovs-netdev *_sys *_sys_*\n" +
			"\n" +
			"[Link]\n" +
			"Unmanaged=yes\n",
		busName: "org.freedesktop.network1",
		reload: busCall{
			object: "/org/freedesktop/network1",
			method: "org.freedesktop.network1.Manager.Reload",
		},
	},
	{
		// It gives new links another MAC address, with or without networkd.
		name:   "systemd-udevd",
		folder: "etc/systemd/network",
		dropIn: "etc/systemd/network/00-plait.link",
		content: dropInHeader +
			"[Match]\n" +
			"OriginalName=plait*\n" +
			"\n" +
			"[Link]\n" +
			"MACAddressPolicy=none\n",
	},
}

func (d daemon) dropInPath(root string) string {
	return filepath.Join(root, d.dropIn)
}

func (d daemon) hasFolder(root string) bool {
	_, err := os.Stat(filepath.Join(root, d.folder))
	return err == nil
}

// askToReload makes the daemon read its files again, if it is running.
func (d daemon) askToReload(ctx context.Context, root string) error {
	if d.busName == "" {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	bus, err := connectBus(ctx, root)
	if errors.Is(err, errNoBus) {
		return nil
	}
	if err != nil {
		return err
	}
	running, err := bus.names(ctx)
	if err != nil {
		return err
	}
	if !slices.Contains(running, d.busName) {
		return nil
	}
	return bus.call(ctx, d.busName, d.reload).Err
}

// absentDaemons returns the daemons that are not installed, though their folders may exist.
// The kubelet makes the folders that it mounts into the agent's pod, so there they prove nothing.
func absentDaemons(ctx context.Context, root string) (map[string]bool, error) {
	absent := map[string]bool{}
	if filepath.Clean(root) == "/" {
		return absent, nil // the agent is not in a container, so the folders can be trusted
	}
	ctx, cancel := context.WithTimeout(ctx, busTimeout)
	defer cancel()
	bus, err := connectBus(ctx, root)
	if errors.Is(err, errNoBus) {
		for _, daemon := range daemons {
			absent[daemon.name] = daemon.needsBus
		}
		return absent, nil
	}
	if err != nil {
		return nil, err
	}
	running, err := bus.names(ctx)
	if err != nil {
		return nil, err
	}
	for _, daemon := range daemons {
		installed, err := daemon.isInstalled(ctx, bus, running, root)
		if err != nil {
			return nil, err
		}
		absent[daemon.name] = !installed
	}
	return absent, nil
}

// isInstalled takes the bus names of the programs that are running.
func (d daemon) isInstalled(ctx context.Context, bus systemBus, running []string, root string) (bool, error) {
	if slices.Contains(running, d.busName) {
		return true, nil
	}
	if slices.Contains(running, systemdBusName) {
		return bus.hasService(ctx, d.name)
	}
	// Without systemd, a daemon that is only stopped looks absent. So it counts as installed if it has its drop-in.
	_, err := os.Lstat(d.dropInPath(root))
	return err == nil, nil
}
