package bridge

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
)

const (
	// reconfigureTime is how long a transaction waits for ovs-vswitchd to act on the one before.
	reconfigureTime = time.Second
	// remakeEvery spaces the attempts at a port that OVS could not add.
	remakeEvery = 5 * time.Second
)

// Rows is the bridge as it should be in the database.
type Rows struct {
	ovs.Bridge
	// Devices has, for the ports whose link OVS makes, the name of that link. It is "" if there is none.
	Devices map[string]string
}

// rowWriter keeps the rows.
type rowWriter struct {
	bridge *Bridge
	// database is the connection of the last transaction.
	database *ovs.Database
	// wroteAt is when the rows were last changed, and remadeAt when a port was last removed to be made anew.
	wroteAt, remadeAt time.Time
	// retrying is true while a port that had failed is missing, because we removed it.
	retrying bool
}

func (w *rowWriter) apply(ctx context.Context, want Rows, out *keep.Outcome) error {
	db, err := w.bridge.database.get()
	if err != nil {
		return keep.ErrStale // the session reports that, and its next connection brings a trigger
	}
	// Each transaction makes ovs-vswitchd reconfigure every port, so pods that
	// arrive while it is busy share the next one.
	if wait := reconfigureTime - time.Since(w.wroteAt); wait > 0 && !db.Switch().Settled {
		w.bridge.rows.TriggerAfter(wait)
		return keep.ErrStale
	}
	// The port of a link that was made anew goes in one transaction, and comes back in the next.
	have := w.bridge.currentConfig()
	isOutdated := func(port ovs.Port) bool { return HasOtherDevice(have.Ports[port.Name], port) }
	rows := want.Bridge
	if slices.ContainsFunc(rows.Ports, isOutdated) {
		rows.Ports = slices.DeleteFunc(slices.Clone(rows.Ports), isOutdated)
	}
	out.Changes, err = db.Sync(ctx, rows)
	if err != nil {
		return err
	}
	restarted := db != w.database
	out.Expected = w.retrying || restarted
	w.retrying = false
	w.database = db
	if len(out.Changes) > 0 {
		w.wroteAt = time.Now()
		w.bridge.transactions.Add(1)
		w.bridge.deps.Changed()
	}
	switch {
	case len(rows.Ports) < len(want.Ports):
		return keep.ErrStale // the change brings a trigger, and then the port comes back
	case len(out.Changes) == 0:
		return w.remakeDeadPort(ctx, db, want)
	}
	return nil
}

// HasOtherDevice reports whether a port was added for an earlier link of the wanted name.
func HasOtherDevice(have ovs.PortState, want ovs.Port) bool {
	return have.Device != 0 && want.Device != 0 && have.Device != want.Device
}

// remakeDeadPort removes a port whose link OVS makes, if it has failed or lost that link.
// OVS makes neither again unless the port is added anew, as the next transaction does.
func (w *rowWriter) remakeDeadPort(ctx context.Context, db *ovs.Database, want Rows) error {
	if _, err := w.bridge.openflow.get(); err != nil || !db.Switch().Settled {
		return nil
	}
	have, _ := db.Bridge(api.Bridge) // the Config may be older than Settled
	for name, device := range want.Devices {
		port := have.Ports[name]
		failed := port.Error != ""
		lostDevice := port.Number != 0 && device != "" && !host.HasLink(device)
		if !failed && !lostDevice {
			continue
		}
		if wait := remakeEvery - time.Since(w.remadeAt); wait > 0 && !lostDevice {
			w.bridge.rows.TriggerAfter(wait)
			continue
		}
		w.remadeAt = time.Now()
		w.wroteAt = w.remadeAt
		w.retrying = !lostDevice
		if err := db.RemovePort(ctx, name); err != nil {
			return fmt.Errorf("remove port %s, to make it anew: %w", name, err)
		}
		return nil
	}
	return nil
}
