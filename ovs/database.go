// Package ovs keeps one bridge of a running Open vSwitch as it is wanted: its
// rows and ports in the database, and its flows.
package ovs

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"sync"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/ovs/ovsdb"
)

const (
	schema          = "Open_vSwitch"
	flowRestoreWait = "flow-restore-wait"
)

// The tables of the database.
const (
	rootTable      = "Open_vSwitch"
	bridgeTable    = "Bridge"
	portTable      = "Port"
	interfaceTable = "Interface"
	// flowTableTable describes the OpenFlow tables.
	flowTableTable = "Flow_Table"
)

// Datapath is the kind of datapath that a bridge runs on.
type Datapath string

// The datapaths.
const (
	Kernel    Datapath = "system"
	Userspace Datapath = "netdev"
)

type stringMap = ovsdb.Map[string, string]

// In the rows, an ovsdb.Set stands for a column of at most one value.

type rootRow struct {
	Version     ovsdb.Set[string]     `json:"ovs_version"`
	NextCfg     int64                 `json:"next_cfg"`
	CurCfg      int64                 `json:"cur_cfg"`
	OtherConfig pairs[string, string] `json:"other_config"`
}

type bridgeRow struct {
	Name        string                 `json:"name"`
	Datapath    Datapath               `json:"datapath_type"`
	FailMode    ovsdb.Set[string]      `json:"fail_mode"`
	Protocols   members[string]        `json:"protocols"`
	Controller  members[ovsdb.UUID]    `json:"controller"`
	Ports       members[ovsdb.UUID]    `json:"ports"`
	Tables      pairs[int, ovsdb.UUID] `json:"flow_tables"`
	ExternalIDs pairs[string, string]  `json:"external_ids"`
}

type portRow struct {
	Name       string              `json:"name"`
	Interfaces members[ovsdb.UUID] `json:"interfaces"`
}

type interfaceRow struct {
	Name            string                `json:"name"`
	Type            string                `json:"type"`
	Options         pairs[string, string] `json:"options"`
	MAC             ovsdb.Set[string]     `json:"mac"`
	MTU             ovsdb.Set[int]        `json:"mtu_request"`
	RequestedNumber ovsdb.Set[int]        `json:"ofport_request"`
	Number          ovsdb.Set[int]        `json:"ofport"`
	Error           ovsdb.Set[string]     `json:"error"`
	ExternalIDs     pairs[string, string] `json:"external_ids"`
}

// monitored has the columns that the copy holds, by table.
var monitored = map[string][]string{
	rootTable:      {"ovs_version", "next_cfg", "cur_cfg", "other_config"},
	bridgeTable:    {"name", "datapath_type", "fail_mode", "protocols", "controller", "ports", "flow_tables", "external_ids"},
	portTable:      {"name", "interfaces"},
	interfaceTable: {"name", "type", "options", "mac", "mtu_request", "ofport_request", "ofport", "error", "external_ids"},
	flowTableTable: {"name", "prefixes"},
}

// Database is a live copy of a switch's configuration, and the way to change it.
type Database struct {
	*ovsdb.Client

	mu         sync.Mutex
	roots      map[ovsdb.UUID]rootRow
	bridges    map[ovsdb.UUID]bridgeRow
	ports      map[ovsdb.UUID]portRow
	interfaces map[ovsdb.UUID]interfaceRow
	tables     map[ovsdb.UUID]tableRow
}

// OpenDatabase connects to the ovsdb-server whose socket lies in runDir, and
// calls changed after each change. changed must not block.
func OpenDatabase(ctx context.Context, runDir string, changed func()) (*Database, error) {
	client, err := ovsdb.Dial(ctx, filepath.Join(runDir, "db.sock"))
	if err != nil {
		return nil, err
	}
	d := &Database{
		Client:     client,
		roots:      map[ovsdb.UUID]rootRow{},
		bridges:    map[ovsdb.UUID]bridgeRow{},
		ports:      map[ovsdb.UUID]portRow{},
		interfaces: map[ovsdb.UUID]interfaceRow{},
		tables:     map[ovsdb.UUID]tableRow{},
	}
	err = client.MonitorDiffs(ctx, schema, monitored, func(changes ovsdb.Diffs) error {
		err := d.apply(changes)
		changed()
		return err
	})
	if err != nil {
		client.Close()
		return nil, fmt.Errorf("read the switch's configuration: %w", err)
	}
	return d, nil
}

// apply brings the copy up to date.
func (d *Database) apply(changes ovsdb.Diffs) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return errors.Join(
		ovsdb.ApplyDiffs(changes, rootTable, d.roots),
		ovsdb.ApplyDiffs(changes, bridgeTable, d.bridges),
		ovsdb.ApplyDiffs(changes, portTable, d.ports),
		ovsdb.ApplyDiffs(changes, interfaceTable, d.interfaces),
		ovsdb.ApplyDiffs(changes, flowTableTable, d.tables),
	)
}

// DialBridge opens an OpenFlow connection to a bridge of the switch that runs in runDir.
func DialBridge(ctx context.Context, runDir, bridge string) (*openflow.Conn, error) {
	return openflow.Dial(ctx, filepath.Join(runDir, bridge+".mgmt"))
}

// SwitchState is what the database says about the switch as a whole.
type SwitchState struct {
	Version string
	// Settled is false while ovs-vswitchd has yet to act on a change.
	Settled bool
	// Bridges has the datapath of each bridge.
	Bridges map[string]Datapath
}

// Switch returns the state of the switch.
func (d *Database) Switch() SwitchState {
	d.mu.Lock()
	defer d.mu.Unlock()
	_, root := d.root()
	state := SwitchState{
		Version: root.Version.One(),
		Settled: root.CurCfg >= root.NextCfg,
		Bridges: map[string]Datapath{},
	}
	for _, b := range d.bridges {
		state.Bridges[b.Name] = b.datapath()
	}
	return state
}

// BridgeState is what the database says about one bridge.
type BridgeState struct {
	Labels map[string]string
	Tables map[openflow.Table]string
	Ports  map[string]PortState
}

// PortState is what ovs-vswitchd made of a port. It is zero until it has tried.
type PortState struct {
	Number openflow.Port
	Error  string
	// Device is the one that the port was added for. The userspace datapath holds
	// on to it even after another has taken its name.
	Device int
}

// Bridge returns the state of a bridge, or false if there is none of that name.
func (d *Database) Bridge(name string) (BridgeState, bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	id, bridge := d.bridge(name)
	state := BridgeState{
		Labels: maps.Clone(bridge.ExternalIDs),
		Tables: map[openflow.Table]string{},
		Ports:  make(map[string]PortState, len(bridge.Ports)),
	}
	for number, tableID := range bridge.Tables {
		state.Tables[openflow.Table(number)] = d.tables[tableID].Name.One()
	}
	for _, portID := range bridge.Ports {
		for _, interfaceID := range d.ports[portID].Interfaces {
			row := d.interfaces[interfaceID]
			state.Ports[row.Name] = row.portState()
		}
	}
	return state, id != ""
}

func (row interfaceRow) portState() PortState {
	state := PortState{Error: row.Error.One(), Device: row.device()}
	// ovs-vswitchd gives a port that it cannot add the number -1.
	number := row.Number.One()
	if number >= 0 {
		state.Number = openflow.Port(number)
	} else if state.Error == "" {
		state.Error = "ovs-vswitchd could not add the port"
	}
	return state
}

// Restoring reports whether flow-restore-wait is set.
func (d *Database) Restoring() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	_, root := d.root()
	return root.OtherConfig[flowRestoreWait] == "true"
}

// SetRestoring sets or clears flow-restore-wait. While it is set, a starting
// ovs-vswitchd leaves the kernel's cached flows alone and handles no packet itself.
func (d *Database) SetRestoring(ctx context.Context, on bool) error {
	return d.transact(ctx, func(t *transaction) {
		t.add(ovsdb.Mutate(rootTable, t.root, "other_config", ovsdb.Remove, ovsdb.Set[string]{flowRestoreWait}))
		if on {
			t.add(ovsdb.Mutate(rootTable, t.root, "other_config", ovsdb.Add, stringMap{flowRestoreWait: "true"}))
		}
	})
}

// RemoveBridge deletes a bridge with its ports and flows, if it exists.
func (d *Database) RemoveBridge(ctx context.Context, name string) error {
	return d.transact(ctx, func(t *transaction) {
		if id, _ := d.bridge(name); id != "" {
			t.add(ovsdb.Mutate(rootTable, t.root, "bridges", ovsdb.Remove, id))
		}
	})
}

// RemovePort deletes a port, if it exists.
func (d *Database) RemovePort(ctx context.Context, name string) error {
	return d.transact(ctx, func(t *transaction) {
		for id, port := range d.ports {
			if port.Name == name {
				d.detach(t, id)
			}
		}
	})
}

// root returns the one row of the root table. Its id is "" if the database is not initialised.
func (d *Database) root() (ovsdb.UUID, rootRow) {
	for id, row := range d.roots {
		return id, row
	}
	return "", rootRow{}
}

// bridge returns the row of a bridge. Its id is "" if there is none of that name.
func (d *Database) bridge(name string) (ovsdb.UUID, bridgeRow) {
	for id, row := range d.bridges {
		if row.Name == name {
			return id, row
		}
	}
	return "", bridgeRow{}
}

func (b bridgeRow) datapath() Datapath {
	if b.Datapath == "" {
		return Kernel
	}
	return b.Datapath
}

// transaction collects operations, and what they mean in words.
type transaction struct {
	root       ovsdb.UUID
	operations []ovsdb.Operation
	changes    []string
}

func (t *transaction) add(op ovsdb.Operation) { t.operations = append(t.operations, op) }

// insert adds a row, and returns the reference by which later operations can name it.
func (t *transaction) insert(table string, row ovsdb.Row) ovsdb.Ref {
	ref := ovsdb.Ref(fmt.Sprintf("row%d", len(t.operations)))
	t.add(ovsdb.Insert(table, ref, row))
	return ref
}

func (t *transaction) note(format string, args ...any) {
	t.changes = append(t.changes, fmt.Sprintf(format, args...))
}

// transact lets plan read the copy and choose operations, and runs them if there are any.
func (d *Database) transact(ctx context.Context, plan func(*transaction)) error {
	t, err := d.prepare(plan)
	if err != nil {
		return err
	}
	if len(t.operations) == 0 {
		return nil
	}
	// ovs-vswitchd copies next_cfg to cur_cfg once it has acted on the change.
	t.add(ovsdb.Mutate(rootTable, t.root, "next_cfg", ovsdb.Increase, 1))
	return d.Transact(ctx, schema, t.operations...)
}

// prepare calls plan with the lock held.
func (d *Database) prepare(plan func(*transaction)) (*transaction, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	root, _ := d.root()
	if root == "" {
		return nil, errors.New(`the OVS database is not initialised: start ovs-vswitchd, or run "ovs-vsctl --no-wait init"`)
	}
	t := &transaction{root: root}
	plan(t)
	return t, nil
}
