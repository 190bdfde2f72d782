package host

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"strings"
	"time"

	"github.com/plait-net/plait/pkg/internal/keep"
)

const (
	dropInMode = 0o644
	// detectInterval is how soon a daemon that is installed or removed is noticed.
	detectInterval = time.Minute
)

// DropIns tells the host's network daemons to leave Plait's devices alone. It is
// not safe for concurrent use.
type DropIns struct {
	// needsReload has the daemons that have yet to read their new files.
	needsReload map[string]bool
	// absent has the daemons that were not installed at detectedAt.
	absent     map[string]bool
	detectedAt time.Time
}

// Keep writes the file of each daemon that is installed under root, and removes those of the others.
func (d *DropIns) Keep(ctx context.Context, root string, out *keep.Outcome) error {
	if d.needsReload == nil {
		d.needsReload = map[string]bool{}
	}
	d.detectDaemons(ctx, root, out)
	for _, daemon := range daemons {
		if d.absent[daemon.name] {
			daemon.removeStaleDropIn(root, out)
		} else if daemon.hasFolder(root) {
			d.keepDropIn(ctx, root, daemon, out)
		}
	}
	return nil
}

// detectDaemons updates absent, or leaves it as it is if the host does not answer. Until the first answer,
// every daemon with a folder gets its file: a needless one does no harm, and a missing one does.
func (d *DropIns) detectDaemons(ctx context.Context, root string, out *keep.Outcome) {
	if time.Since(d.detectedAt) < detectInterval {
		return
	}
	d.detectedAt = time.Now()
	absent, err := absentDaemons(ctx, root)
	if err != nil {
		return
	}
	// Changes for a daemon that has come or gone are not reported as repairs.
	out.Expected = !maps.Equal(absent, d.absent)
	d.absent = absent
}

func (d *DropIns) keepDropIn(ctx context.Context, root string, daemon daemon, out *keep.Outcome) {
	written, err := keepFile(daemon.dropInPath(root), strings.NewReader(daemon.content), dropInMode, out)
	if err != nil {
		out.Warn("%s may take over Plait's devices: %v", daemon.name, err)
	}
	if !written && !d.needsReload[daemon.name] {
		return
	}
	err = daemon.askToReload(ctx, root)
	d.needsReload[daemon.name] = err != nil
	if err != nil {
		out.Warn("tell %s to leave Plait's devices alone: %v; run: systemctl reload %[1]s", daemon.name, err)
	}
}

func (d daemon) removeStaleDropIn(root string, out *keep.Outcome) {
	path := d.dropInPath(root)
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

// RemoveDropIns deletes Plait's file for each daemon.
func RemoveDropIns(ctx context.Context, root string) error {
	var errs []error
	for _, daemon := range daemons {
		removed, err := removeFile(daemon.dropInPath(root))
		errs = append(errs, err)
		if removed {
			// Until the daemon reads its files again, it only ignores devices that are gone.
			_ = daemon.askToReload(ctx, root)
		}
	}
	return errors.Join(errs...)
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
		if !fileMatches(daemon.dropInPath(root), strings.NewReader(daemon.content), dropInMode) {
			missing[daemon.name] = "/" + daemon.dropIn
		}
	}
	return missing
}
