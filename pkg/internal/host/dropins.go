package host

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/godbus/dbus/v5"

	"github.com/plait-net/plait/pkg/internal/keep"
)

// daemon is a program that would otherwise manage Plait's devices.
type daemon struct {
	name string
	// sign is a directory that exists where the daemon is installed.
	sign  string
	files map[string]string
	// The D-Bus call that makes it read its files again.
	service, object, method string
	arguments               []any
}

const dropInHeader = "# Written by plaitd, and removed by plaitd uninstall.\n"

var daemons = []daemon{
	{
		name: "NetworkManager", sign: "etc/NetworkManager",
		// "+=" keeps other files' lists, and the device section survives a later "=".
		files: map[string]string{"etc/NetworkManager/conf.d/zz-plait.conf": dropInHeader + `[keyfile]
unmanaged-devices+=interface-name:plait*;interface-name:ovs-system;interface-name:ovs-netdev;interface-name:*_sys;interface-name:*_sys_*

[device-plait]
match-device=interface-name:plait*
managed=0
`},
		service: "org.freedesktop.NetworkManager", object: "/org/freedesktop/NetworkManager",
		method: "org.freedesktop.NetworkManager.Reload", arguments: []any{uint32(1)}, // the configuration alone
	},
	{
		name: "systemd-networkd", sign: "etc/systemd/network",
		files: map[string]string{
			"etc/systemd/network/00-plait.network": dropInHeader + "[Match]\nName=plait* ovs-system ovs-netdev *_sys *_sys_*\n\n[Link]\nUnmanaged=yes\n",
			"etc/systemd/network/00-plait.link":    dropInHeader + "[Match]\nOriginalName=plait*\n\n[Link]\nMACAddressPolicy=none\n",
		},
		service: "org.freedesktop.network1", object: "/org/freedesktop/network1", method: "org.freedesktop.network1.Manager.Reload",
	},
}

// DropIns tells the host's network daemons to leave Plait's devices alone. It is
// not safe for concurrent use.
type DropIns struct {
	// unaware has the daemons that have yet to read their new files.
	unaware map[string]bool
}

// Keep writes the files for each daemon that is installed under root.
func (d *DropIns) Keep(ctx context.Context, root string, out *keep.Outcome) error {
	if d.unaware == nil {
		d.unaware = map[string]bool{}
	}
	for _, daemon := range daemons {
		if _, err := os.Stat(filepath.Join(root, daemon.sign)); err != nil {
			continue
		}
		for path, content := range daemon.files {
			written, err := keepFile(filepath.Join(root, path), strings.NewReader(content), 0o644, out)
			if err != nil {
				out.Warn("%s may take over Plait's devices: %v", daemon.name, err)
			}
			d.unaware[daemon.name] = d.unaware[daemon.name] || written
		}
		if d.unaware[daemon.name] {
			err := daemon.reload(ctx, root)
			if d.unaware[daemon.name] = err != nil; err != nil {
				out.Warn("%v; run: systemctl reload %s", err, daemon.name)
			}
		}
	}
	return nil
}

// RemoveDropIns deletes the files.
func RemoveDropIns(ctx context.Context, root string) (failures error) {
	for _, daemon := range daemons {
		changed := false
		for path := range daemon.files {
			removed, err := removeFile(filepath.Join(root, path))
			changed, failures = changed || removed, errors.Join(failures, err)
		}
		if changed {
			// Until the daemon reads its files again, it only ignores devices that are gone.
			_ = daemon.reload(ctx, root)
		}
	}
	return failures
}

// reload goes through D-Bus, which works from a container that sees no host process.
func (d daemon) reload(ctx context.Context, root string) error {
	socket := filepath.Join(root, "run/dbus/system_bus_socket")
	if _, err := os.Stat(socket); errors.Is(err, os.ErrNotExist) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	bus, err := dbus.Connect("unix:path="+dbus.EscapeBusAddressValue(socket), dbus.WithContext(ctx))
	running := false
	if err == nil {
		defer bus.Close()
		err = bus.BusObject().CallWithContext(ctx, "org.freedesktop.DBus.NameHasOwner", 0, d.service).Store(&running)
	}
	if running {
		err = bus.Object(d.service, dbus.ObjectPath(d.object)).CallWithContext(ctx, d.method, dbus.FlagNoAutoStart, d.arguments...).Err
	}
	if err != nil {
		return fmt.Errorf("tell %s to leave Plait's devices alone: %w", d.name, err)
	}
	return nil
}

// MissingDropIns returns, for each installed daemon that may take over Plait's devices, a file that it lacks.
func MissingDropIns(root string) map[string]string {
	missing := map[string]string{}
	for _, daemon := range daemons {
		_, absent := os.Stat(filepath.Join(root, daemon.sign))
		for path, content := range daemon.files {
			if absent == nil && !holds(filepath.Join(root, path), strings.NewReader(content), 0o644) {
				missing[daemon.name] = max(missing[daemon.name], "/"+path)
			}
		}
	}
	return missing
}
