package bridge

import (
	"context"
	"errors"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/plan"
)

// Conn is an OpenFlow connection to the bridge, as an *openflow.Conn is.
type Conn interface {
	Commit(context.Context, openflow.Changes) error
	DumpEach(ctx context.Context, cookie, mask openflow.Cookie, visit func(openflow.Entry)) error
	Meters(context.Context) (map[openflow.MeterID]openflow.Meter, error)
	AddMeter(context.Context, openflow.MeterID, openflow.Meter) error
	ModifyMeter(context.Context, openflow.MeterID, openflow.Meter) error
	DeleteMeter(context.Context, openflow.MeterID) error
}

// State is what is known of the switch at one moment.
type State struct {
	// Config is never nil. While the database is out of reach, it is what that last said.
	*Config
	DatabaseErr error

	// Conn is nil while ConnErr says why it cannot be used.
	Conn    Conn
	ConnErr error
	// Session rises with each new connection, and so with each run of ovs-vswitchd.
	Session int
	// ForeignChanges rises whenever someone else may have changed a flow, unless the switch is Unmonitored.
	ForeignChanges int
	Unmonitored    bool

	// Transactions counts the changes to the rows.
	Transactions int
	// Faults says why the bridge would not carry a new pod's packets, and Warnings what else is amiss.
	Faults, Warnings []error
	// Converged is true if the rows and the uplink are as they were last wanted.
	Converged bool
}

// Config is what the database says. It is never changed: each change makes a new one.
type Config struct {
	Version string
	// Datapath is that of Plait's bridge, and Tunnels are its tunnel ports. They are zero if those are missing.
	Datapath  ovs.Datapath
	Tunnels   plan.Tunnels
	HasUplink bool
	// Labels and Ports are those of Plait's bridge.
	Labels map[string]string
	Ports  map[string]ovs.PortState
	// UserspacePorts has the ports of the netdev bridges that others have made.
	UserspacePorts map[string]bool
	// SharesKernel is true if another bridge uses the kernel datapath.
	SharesKernel bool
	// Restoring is true while flow-restore-wait is set.
	Restoring bool
}

// State does no I/O.
func (b *Bridge) State() State {
	s := State{
		ForeignChanges: int(b.foreignChanges.Load()),
		Unmonitored:    b.unmonitored.Load(),
		Converged:      b.rows.Converged() && b.uplink.Converged(),
	}
	s.Config, s.DatabaseErr = b.refreshConfig()
	s.Transactions = int(b.transactions.Load())
	conn, session, err := b.openflow.numbered()
	if err == nil {
		s.Conn = conn
	}
	s.Session = session
	s.ConnErr = err
	s.Faults = errorsOf(b.rows, b.uplink)
	for _, err := range errorsOf(b.workarounds, b.restore) {
		if !errors.Is(err, keep.ErrPending) {
			s.Warnings = append(s.Warnings, err)
		}
	}
	return s
}

func errorsOf(workers ...keep.Worker) (all []error) {
	for _, worker := range workers {
		if _, err := worker.State(); err != nil {
			all = append(all, err)
		}
	}
	return all
}

func (b *Bridge) currentConfig() *Config {
	config, _ := b.refreshConfig()
	return config
}

func (b *Bridge) refreshConfig() (*Config, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	changed := b.databaseChanged.Swap(false)
	db, err := b.database.get()
	if err == nil && (changed || db != b.configFrom) {
		b.config = readConfig(db)
		b.configFrom = db
	}
	if err != nil {
		b.configFrom = nil
	}
	return b.config, err
}

// readConfig reads the copy of the database that is in memory.
func readConfig(db *ovs.Database) *Config {
	whole := db.Switch()
	own, _ := db.Bridge(api.Bridge)
	config := &Config{
		Version:        whole.Version,
		Labels:         own.Labels,
		Ports:          own.Ports,
		UserspacePorts: map[string]bool{},
		Restoring:      db.Restoring(),
	}
	config.Datapath = whole.Bridges[api.Bridge]
	for wire := range config.Tunnels {
		name := plan.TunnelName(flows.Wire(wire))
		if _, exists := own.Ports[name]; exists {
			port, _ := db.Interface(name)
			config.Tunnels[wire] = plan.TunnelOf(port)
		}
	}
	_, config.HasUplink = whole.Bridges[api.Uplink]
	for name, datapath := range whole.Bridges {
		if name == api.Bridge || name == api.Uplink {
			continue
		}
		if datapath == ovs.Kernel {
			config.SharesKernel = true
			continue
		}
		other, _ := db.Bridge(name)
		for port := range other.Ports {
			config.UserspacePorts[port] = datapath == ovs.Userspace
		}
	}
	return config
}

// EachManaged hands visit the switch's flows, but for those that it has learned and the operator's.
// One of the operator's that took the place of ours leaves ours missing, and so is overwritten.
func EachManaged(ctx context.Context, conn Conn, visit func(openflow.Flow)) error {
	return conn.DumpEach(ctx, 0, 0, func(entry openflow.Entry) {
		if flows.KindOf(entry.Cookie) != flows.KindOperator && !isLearned(entry.Cookie) {
			visit(entry.Flow)
		}
	})
}

func isLearned(c openflow.Cookie) bool { return flows.KindOf(c) == flows.KindLearned }
