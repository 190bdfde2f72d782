// Package bridge is the agent's way to Open vSwitch. It keeps the connections open, and does
// all the work there that is no commit of flows: rows, the uplink and workarounds.
package bridge

import (
	"context"
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/conntrack"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/plan"
	"github.com/plait-net/plait/pkg/internal/vswitchd"
)

const (
	// AnswerTime is how long OVS may be silent before the agent says so.
	AnswerTime = 5 * time.Second
	// WorkTime is how long it may take over one request before the agent hangs up.
	WorkTime = 5 * time.Minute
)

// Subject is the name under which repairs of the bridge's rows are counted.
const Subject = "bridge"

// Bridge is Plait's bridge in a switch that may come and go. Its methods may be called concurrently.
type Bridge struct {
	runDir   string
	deps     keep.Deps
	database *session[*ovs.Database]
	openflow *session[*openflow.Conn]

	rows        *keep.Reconciler[Rows]
	restore     *keep.Reconciler[int]
	uplink      *keep.Reconciler[uplink]
	workarounds *keep.Reconciler[programmed]

	// usesUplink is true while the plan has an uplink bridge.
	usesUplink     atomic.Bool
	unmonitored    atomic.Bool
	foreignChanges atomic.Int64
	transactions   atomic.Int64

	// databaseChanged is true while config is out of date.
	databaseChanged atomic.Bool
	mu              sync.Mutex
	config          *Config
	// configFrom is the connection that config was read from.
	configFrom *ovs.Database
}

// New returns the bridge of the switch whose sockets lie in runDir. It calls deps.Changed when its State may differ.
func New(runDir string, deps keep.Deps) *Bridge {
	b := &Bridge{runDir: runDir, deps: deps, config: &Config{}}
	b.database = newSession("ovsdb-server", deps.Log, b.openDatabase, b.onDatabaseChange)
	b.openflow = newSession("ovs-vswitchd", deps.Log, b.openBridge, b.onConnectionChange)
	b.rows = keep.NewReconciler(deps, Subject, time.Minute, (&rowWriter{bridge: b}).apply).Quiet()
	b.restore = keep.NewReconciler(deps, "flow-restore-wait", time.Minute, b.endRestore).Unpausable()
	b.uplink = keep.NewReconciler(deps, "uplink bridge", 3*time.Second, b.keepUplink).UndoneByRestarts()
	b.workarounds = keep.NewReconciler(deps, "workarounds", time.Minute, (&workarounds{bridge: b}).apply).Unpausable()
	return b
}

// Run works until ctx ends.
func (b *Bridge) Run(ctx context.Context) error {
	var workers sync.WaitGroup
	workers.Go(func() { b.database.run(ctx) })
	workers.Go(func() { b.openflow.run(ctx) })
	workers.Go(func() { b.watchSockets(ctx) })
	keep.RunAll(ctx, b.rows, b.restore, b.uplink, b.workarounds)
	workers.Wait()
	return nil
}

func (b *Bridge) openDatabase(ctx context.Context) (*ovs.Database, error) {
	return ovs.OpenDatabase(ctx, b.runDir, b.onDatabaseChange)
}

func (b *Bridge) openBridge(ctx context.Context) (*openflow.Conn, error) {
	conn, err := ovs.DialBridge(ctx, b.runDir, api.Bridge)
	if err != nil {
		return nil, err
	}
	// Policies match on ports, which a datagram's first fragment must show.
	if err := conn.MatchFirstFragments(ctx); err != nil {
		conn.Close()
		return nil, err
	}
	err = conn.MonitorExcept(ctx, isLearned, func() {
		b.foreignChanges.Add(1)
		b.deps.Changed()
	})
	refused := errors.As(err, new(openflow.Error))
	b.unmonitored.Store(refused)
	if err != nil && !refused {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

func (b *Bridge) onDatabaseChange() {
	b.databaseChanged.Store(true)
	b.deps.Changed()
	b.openflow.dialSoon()
	b.restore.Trigger()
	b.Recheck()
}

func (b *Bridge) onConnectionChange() {
	b.deps.Changed()
	b.rows.Trigger()
	b.restore.Trigger()
}

// Recheck says that one of the host's links has changed, which may be the device of a port.
func (b *Bridge) Recheck() {
	b.rows.Trigger()
	if b.usesUplink.Load() {
		b.uplink.Trigger()
	}
}

// SetRows says what the bridge's rows should be. It does not wait.
func (b *Bridge) SetRows(rows Rows) { b.rows.Want(rows) }

// Progress is how far the flows in the switch are.
type Progress struct {
	Plan plan.Plan
	// Session is the one in which the flows were last made right. It is 0 until they once were.
	Session int
	// Bundles counts the commits.
	Bundles int
	// InSync is true while they are right.
	InSync bool
	// EndRestore is true once the flows can take over from what the kernel has cached.
	EndRestore bool
}

// SetProgress starts the work that must follow the flows. It does not wait.
func (b *Bridge) SetProgress(p Progress) {
	if p.Session == 0 {
		return
	}
	b.usesUplink.Store(p.Plan.Uplink)
	b.uplink.Want(uplink{wanted: p.Plan.Uplink, underlay: p.Plan.Underlay, tunnels: p.Plan.Tunnels, session: p.Session})
	if p.EndRestore {
		b.restore.Want(p.Session)
	}
	// The workarounds empty the datapath's cache, which is all that forwards under flow-restore-wait.
	if p.Plan.Datapath == ovs.Userspace && p.InSync && !b.currentConfig().Restoring {
		b.workarounds.Want(programmed{session: p.Session, bundles: p.Bundles})
	}
}

// Dial opens another connection to the bridge, which the caller closes. It fails at once while the switch is down.
func (b *Bridge) Dial(ctx context.Context) (*openflow.Conn, error) {
	if _, err := b.openflow.get(); err != nil {
		return nil, err
	}
	return ovs.DialBridge(ctx, b.runDir, api.Bridge)
}

// ReadFlows returns the flows of some kinds with their counters. It has a connection
// of its own, so that a caller that gives up takes nothing else with it.
func (b *Bridge) ReadFlows(ctx context.Context, kinds ...flows.Kind) ([]openflow.Entry, error) {
	conn, err := b.Dial(ctx)
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	var all []openflow.Entry
	for _, kind := range kinds {
		entries, err := conn.Dump(ctx, kind.Cookie(), flows.KindMask)
		if err != nil {
			return nil, err
		}
		all = append(all, entries...)
	}
	return all, nil
}

// Forget drops the userspace datapath's connections to and from some addresses.
func (b *Bridge) Forget(ctx context.Context, addrs []netip.Addr) error {
	conn, err := b.openflow.get()
	if err != nil {
		return err
	}
	// A caller that gives up must not take the shared connection with it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), time.Minute)
	defer cancel()
	for _, addr := range addrs {
		for _, zone := range []openflow.Zone{flows.Zone, flows.TranslatedZone} {
			if err := b.control().Forget(ctx, conn, zone, addr); err != nil {
				return err
			}
		}
	}
	return nil
}

// DeleteConnections deletes those of the pipeline's connections that match.
func (b *Bridge) DeleteConnections(ctx context.Context, matches func(conntrack.Entry) bool) error {
	if b.currentConfig().Datapath != ovs.Userspace {
		return conntrack.Delete(func(entry conntrack.Entry) bool { return entry.Zone == uint16(flows.Zone) && matches(entry) })
	}
	conn, err := b.openflow.get()
	if err != nil {
		return err
	}
	// A caller that gives up must not take the shared connection with it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), WorkTime)
	defer cancel()
	return b.control().DeleteConnections(ctx, conn, flows.Zone, matches)
}

func (b *Bridge) control() vswitchd.Control { return vswitchd.Control{RunDir: b.runDir} }
