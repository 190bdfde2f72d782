// Package enginetest runs the engine on a switch that is made of maps, for unit tests in a synctest bubble.
package enginetest

import (
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"sync"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/bridge"
)

// The refusals of the switch.
var (
	ErrBadAction   = openflow.Error{Type: 2, Code: 4}
	ErrTableFull   = openflow.Error{Type: 5, Code: 1}
	ErrOutOfMeters = openflow.Error{Type: 12, Code: 10}
)

// Model is the switch as a test sees and changes it.
type Model struct {
	Flows  map[openflow.Key]openflow.Flow
	Meters map[openflow.MeterID]openflow.Meter
	Config bridge.Config
	// Bundles has each one that was committed, and Attempts counts the others too.
	Bundles  []openflow.Changes
	Attempts int
	Progress bridge.Progress

	// Rejects is true of the flows that the switch will not take. It may be nil.
	Rejects func(openflow.Flow) bool
	// TableRoom and MeterRoom are limits, unless they are 0.
	TableRoom, MeterRoom int
	// BrokenPorts has the error of each port that cannot be added, or "" if it is only slow to come.
	BrokenPorts map[string]string
	// A dump or a commit does not end until its gate is closed, unless that is nil.
	DumpGate, CommitGate chan struct{}

	Down           bool
	Session        int
	ForeignChanges int

	rows     bridge.Rows
	lastPort openflow.Port
}

// Restart loses the flows and meters, and brings a new connection.
func (m *Model) Restart() {
	clear(m.Flows)
	clear(m.Meters)
	m.Session++
}

// configure does what ovs-vswitchd does with the rows.
func (m *Model) configure() {
	ports := map[string]ovs.PortState{}
	for _, row := range m.rows.Ports {
		state := ovs.PortState{Number: m.Config.Ports[row.Name].Number, Device: row.Device, Error: m.BrokenPorts[row.Name]}
		if _, broken := m.BrokenPorts[row.Name]; broken {
			state.Number = 0
		} else if state.Number == 0 {
			m.lastPort++
			state.Number = m.lastPort
		}
		ports[row.Name] = state
	}
	m.Config.Ports = ports
	labels := map[string]string{}
	maps.Copy(labels, m.Config.Labels)
	maps.Copy(labels, m.rows.Labels)
	m.Config.Labels = labels
}

// Switch is an engine.Switch, and its own connection.
type Switch struct {
	mu     sync.Mutex
	model  Model
	config *bridge.Config
	wake   func()
}

// NewSwitch returns an empty switch that is up.
func NewSwitch() *Switch {
	model := Model{Flows: map[openflow.Key]openflow.Flow{}, Meters: map[openflow.MeterID]openflow.Meter{}, Session: 1}
	return &Switch{model: model, config: &bridge.Config{}, wake: func() {}}
}

// Change alters the switch, and tells the engine.
func (s *Switch) Change(change func(*Model)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	change(&s.model)
	s.model.configure()
	config := s.model.Config
	s.config = &config
	s.wake()
}

// Model returns a copy.
func (s *Switch) Model() Model {
	s.mu.Lock()
	defer s.mu.Unlock()
	m := s.model
	m.Flows = maps.Clone(m.Flows)
	m.Meters = maps.Clone(m.Meters)
	return m
}

func (s *Switch) State() bridge.State {
	s.mu.Lock()
	defer s.mu.Unlock()
	state := bridge.State{Config: s.config, Session: s.model.Session, ForeignChanges: s.model.ForeignChanges, Converged: true}
	if s.model.Down {
		state.ConnErr = errors.New("the switch is down")
	} else {
		state.Conn = s
	}
	return state
}

func (s *Switch) SetRows(rows bridge.Rows) { s.Change(func(m *Model) { m.rows = rows }) }

func (s *Switch) SetProgress(p bridge.Progress) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.model.Progress = p
}

func pass(ctx context.Context, gate chan struct{}) error {
	if gate == nil {
		return nil
	}
	select {
	case <-gate:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// DumpEach reads the flows before it waits at its gate.
func (s *Switch) DumpEach(ctx context.Context, _, _ openflow.Cookie, visit func(openflow.Entry)) error {
	m := s.Model()
	for _, flow := range m.Flows {
		visit(openflow.Entry{Flow: flow})
	}
	return pass(ctx, m.DumpGate)
}

// Commit objects as OVS does: to all bad flows at once, and otherwise to the first that has no room.
func (s *Switch) Commit(ctx context.Context, changes openflow.Changes) error {
	if err := pass(ctx, s.Model().CommitGate); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	m := &s.model
	m.Attempts++
	if oversized := slices.DeleteFunc(slices.Clone(changes.Add), fitsInAMessage); len(oversized) > 0 {
		// A real connection refuses these before it sends anything, so it needs no socket.
		return new(openflow.Conn).Commit(ctx, openflow.Changes{Add: oversized})
	}
	bad := slices.DeleteFunc(slices.Clone(changes.Add), func(f openflow.Flow) bool { return m.Rejects == nil || !m.Rejects(f) })
	if len(bad) > 0 {
		return &openflow.RejectedError{Flows: bad, Err: ErrBadAction}
	}
	next := maps.Clone(m.Flows)
	for _, flow := range changes.Delete {
		delete(next, flow.Key())
	}
	used := map[openflow.Table]int{}
	for _, flow := range next {
		used[flow.Table]++
	}
	for _, flow := range changes.Add {
		if _, replaces := next[flow.Key()]; !replaces {
			used[flow.Table]++
		}
		if m.TableRoom > 0 && used[flow.Table] > m.TableRoom {
			return &openflow.RejectedError{Flows: []openflow.Flow{flow}, Err: ErrTableFull}
		}
		next[flow.Key()] = flow
	}
	m.Flows = next
	m.Bundles = append(m.Bundles, changes)
	return nil
}

func fitsInAMessage(flow openflow.Flow) bool {
	message, _ := flow.AppendBinary(nil)
	return len(message) <= math.MaxUint16
}

func (s *Switch) Meters(context.Context) (map[openflow.MeterID]openflow.Meter, error) {
	return s.Model().Meters, nil
}

func (s *Switch) AddMeter(ctx context.Context, id openflow.MeterID, meter openflow.Meter) error {
	if m := s.Model(); m.MeterRoom > 0 && len(m.Meters) >= m.MeterRoom {
		return ErrOutOfMeters
	}
	return s.ModifyMeter(ctx, id, meter)
}

func (s *Switch) ModifyMeter(_ context.Context, id openflow.MeterID, meter openflow.Meter) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.model.Meters[id] = meter
	return nil
}

func (s *Switch) DeleteMeter(_ context.Context, id openflow.MeterID) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.model.Meters, id)
	return nil
}
