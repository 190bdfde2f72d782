package host

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/plait-net/plait/pkg/internal/keep"
)

// daemon is a program that would otherwise manage Plait's devices.
type daemon struct {
	// name is also that of its systemd service.
	name string
	// folder exists where the daemon is installed.
	folder string
	// dropIn is the path of Plait's file for it, and content what that holds.
	dropIn, content string
	// busName is its name on D-Bus. A daemon without one notices new files by itself.
	busName string
	reload  busCall
	// needsBus is true of a daemon that cannot run on a host without D-Bus.
	needsBus bool
}

const (
	dropInHeader = "# Written by plaitd, and removed by plaitd uninstall.\n"
	dropInMode   = 0o644
	// surveyEvery is how soon a daemon that is installed or removed is noticed.
	surveyEvery = time.Minute
	// reloadConfiguration is the flag by which NetworkManager reloads its files and nothing else.
	reloadConfiguration uint32 = 1
)

var daemons = []daemon{
	{
		name:   "NetworkManager",
		folder: "etc/NetworkManager",
		dropIn: "etc/NetworkManager/conf.d/zz-plait.conf",
		// "+=" keeps other files' lists, and the device section survives a later "=".
		content: dropInHeader + `[keyfile]
unmanaged-devices+=interface-name:plait*;interface-name:ovs-system;interface-name:ovs-netdev;interface-name:*_sys;interface-name:*_sys_*

[device-plait]
match-device=interface-name:plait*
managed=0
`,
		busName:  "org.freedesktop.NetworkManager",
		needsBus: true,
		reload: busCall{
			object:    "/org/freedesktop/NetworkManager",
			method:    "org.freedesktop.NetworkManager.Reload",
			arguments: []any{reloadConfiguration},
		},
	},
	{
		name:    "systemd-networkd",
		folder:  "etc/systemd/network",
		dropIn:  "etc/systemd/network/00-plait.network",
		content: dropInHeader + "[Match]\nName=plait* ovs-system ovs-netdev *_sys *_sys_*\n\n[Link]\nUnmanaged=yes\n",
		busName: "org.freedesktop.network1",
		reload:  busCall{object: "/org/freedesktop/network1", method: "org.freedesktop.network1.Manager.Reload"},
	},
	{
		// It gives new links another MAC address, with or without networkd.
		name:    "systemd-udevd",
		folder:  "etc/systemd/network",
		dropIn:  "etc/systemd/network/00-plait.link",
		content: dropInHeader + "[Match]\nOriginalName=plait*\n\n[Link]\nMACAddressPolicy=none\n",
	},
}

// DropIns tells the host's network daemons to leave Plait's devices alone. It is
// not safe for concurrent use.
type DropIns struct {
	// unaware has the daemons that have yet to read their new files.
	unaware map[string]bool
	// absent has the daemons that the last survey found not to be installed.
	absent     map[string]bool
	surveyedAt time.Time
}

// Keep writes the file of each daemon that is installed under root, and removes those of the others.
func (d *DropIns) Keep(ctx context.Context, root string, out *keep.Outcome) error {
	if d.unaware == nil {
		d.unaware = map[string]bool{}
	}
	d.survey(ctx, root, out)
	for _, daemon := range daemons {
		if d.absent[daemon.name] {
			daemon.removeStaleDropIn(root, out)
		} else if daemon.hasFolder(root) {
			d.keepDropIn(ctx, root, daemon, out)
		}
	}
	return nil
}

// survey keeps the last answer if the host gives none. Without any answer, every daemon with a
// folder gets its file: a needless one does no harm, and a missing one does.
func (d *DropIns) survey(ctx context.Context, root string, out *keep.Outcome) {
	if time.Since(d.surveyedAt) < surveyEvery {
		return
	}
	d.surveyedAt = time.Now()
	absent, err := absentDaemons(ctx, root)
	if err != nil {
		return
	}
	// Following a daemon that has come or gone is no repair.
	out.Expected = !maps.Equal(absent, d.absent)
	d.absent = absent
}

func (d *DropIns) keepDropIn(ctx context.Context, root string, daemon daemon, out *keep.Outcome) {
	written, err := keepFile(filepath.Join(root, daemon.dropIn), strings.NewReader(daemon.content), dropInMode, out)
	if err != nil {
		out.Warn("%s may take over Plait's devices: %v", daemon.name, err)
	}
	if !written && !d.unaware[daemon.name] {
		return
	}
	err = daemon.askToReload(ctx, root)
	d.unaware[daemon.name] = err != nil
	if err != nil {
		out.Warn("tell %s to leave Plait's devices alone: %v; run: systemctl reload %[1]s", daemon.name, err)
	}
}

func (d daemon) hasFolder(root string) bool {
	_, err := os.Stat(filepath.Join(root, d.folder))
	return err == nil
}

func (d daemon) removeStaleDropIn(root string, out *keep.Outcome) {
	path := filepath.Join(root, d.dropIn)
	// On a read-only file system, even removing a missing file is an error.
	if _, err := os.Lstat(path); errors.Is(err, fs.ErrNotExist) {
		return
	}
	if _, err := removeFile(path); err != nil {
		out.Warn("%s is not installed, but its drop-in stays: %v", d.name, err)
		return
	}
	out.Changed("removed %s, since %s is not installed", path, d.name)
}

// RemoveDropIns deletes the files.
func RemoveDropIns(ctx context.Context, root string) (failures error) {
	for _, daemon := range daemons {
		removed, err := removeFile(filepath.Join(root, daemon.dropIn))
		failures = errors.Join(failures, err)
		if removed {
			// Until the daemon reads its files again, it only ignores devices that are gone.
			_ = daemon.askToReload(ctx, root)
		}
	}
	return failures
}

// MissingDropIns returns, for each installed daemon that may take over Plait's devices, the file that it lacks.
func MissingDropIns(root string) map[string]string {
	// Without an answer no daemon counts as absent, as in Keep.
	absent, _ := absentDaemons(context.Background(), root)
	missing := map[string]string{}
	for _, daemon := range daemons {
		if absent[daemon.name] || !daemon.hasFolder(root) {
			continue
		}
		if !fileMatches(filepath.Join(root, daemon.dropIn), strings.NewReader(daemon.content), dropInMode) {
			missing[daemon.name] = "/" + daemon.dropIn
		}
	}
	return missing
}
