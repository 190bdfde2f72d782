package engine

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// portsFeature stands for a feature in the keys of ports' flows.
const portsFeature = -1

// Attachment is where a port's flows have it on the switch.
type Attachment struct {
	Number openflow.Port
	// Device is the index of the link that the port was wanted for.
	Device int
	// MeterErr says why the flows go without their meters.
	MeterErr error
}

// portTable has the wanted ports, and makes their flows from their numbers.
type portTable struct {
	flows  *flowTable
	meters *meterTable

	wanted map[string]*wantedPort
	// names has the keys of wanted, in order.
	names []string
	// rowsChanged is set by each change to the ports' rows, and cleared by the engine.
	rowsChanged bool
	// attached has the ports whose flows are active, and problems says why others' are not.
	// Neither map is changed once made.
	attached map[string]Attachment
	problems map[string]error
	// stale is true while those are out of date.
	stale bool
}

type wantedPort struct {
	Port
	key ownerKey
	// built is what its flows were made for, or nil if they have yet to be made.
	built *placement
	// meters has those for its number.
	meters map[openflow.MeterID]openflow.Meter
}

// placement is what a port's flows follow from. Without a number it has none.
type placement struct {
	number  openflow.Port
	metered bool
}

func portKey(name string) ownerKey {
	return ownerKey{feature: portsFeature, Owner: Owner{Kind: "port " + name}}
}

func (t *portTable) set(port Port) {
	name := port.Row.Name
	if i, found := slices.BinarySearch(t.names, name); !found {
		t.names = slices.Insert(t.names, i, name)
	}
	t.wanted[name] = &wantedPort{Port: port, key: portKey(name)}
	t.rowsChanged = true
	t.stale = true
}

func (t *portTable) remove(name string) {
	if i, found := slices.BinarySearch(t.names, name); found {
		t.names = slices.Delete(t.names, i, i+1)
	}
	delete(t.wanted, name)
	t.flows.set(portKey(name), nil, role{})
	t.rowsChanged = true
	t.stale = true
}

// update brings the ports' flows and meters in line with their rows in the database.
func (t *portTable) update(rows map[string]ovs.PortState) {
	t.stale = false
	t.flows.holdsChanged = false
	t.attached = make(map[string]Attachment, len(t.wanted))
	t.problems = map[string]error{}
	t.meters.wanted = maps.Clone(t.meters.ofFeatures)
	heldGuards := t.flows.heldGuards()
	for name, port := range t.wanted {
		row := rows[name]
		number := row.Number
		switch {
		case bridge.HasOtherDevice(row, port.Row):
			number = 0
		case row.Error != "":
			number = 0
			t.problems[name] = errors.New(row.Error)
		case heldGuards[name] != nil:
			number = 0
			t.problems[name] = heldGuards[name]
		}
		meterErr := t.place(port, number)
		if h, isHeld := t.flows.held[port.key]; isHeld {
			t.problems[name] = h.err
		} else if number != 0 {
			t.attached[name] = Attachment{Number: number, Device: port.Row.Device, MeterErr: meterErr}
		}
	}
}

// place sets a port's flows for a number, or none for 0. It returns why they go without their meters.
func (t *portTable) place(port *wantedPort, number openflow.Port) (meterErr error) {
	if port.built == nil || port.built.number != number {
		port.meters = nil
		if number != 0 && port.Meters != nil {
			port.meters = port.Meters(number)
		}
	}
	maps.Copy(t.meters.wanted, port.meters)
	// The switch would reject a flow whose meter it lacks, so such a port runs without its meters.
	meterErr = t.meters.refusal(port.meters)
	next := placement{number: number, metered: meterErr == nil}
	if port.built != nil && *port.built == next {
		return meterErr
	}
	port.built = &next
	var flows []openflow.Flow
	if number != 0 {
		flows = port.Flows(number, next.metered)
	}
	t.flows.set(port.key, flows, role{})
	return meterErr
}

// addRows adds the wanted ports to a bridge's rows.
func (t *portTable) addRows(rows *bridge.Rows) {
	rows.Ports = slices.Grow(rows.Ports, len(t.names))
	for _, name := range t.names {
		port := t.wanted[name]
		rows.Ports = append(rows.Ports, port.Row)
		if port.Vital {
			rows.Devices[name] = port.Link
		}
	}
	// Those that ask for a number come first, so that no other takes it.
	slices.SortStableFunc(rows.Ports, func(a, b ovs.Port) int { return cmp.Compare(b.Number, a.Number) })
}

// report tells of the ports that are not attached.
func (t *portTable) report(r *Report) {
	if len(t.attached) == len(t.wanted) {
		return
	}
	for _, name := range t.names {
		if _, attached := t.attached[name]; attached {
			continue
		}
		port, problem := t.wanted[name], t.problems[name]
		switch {
		case problem != nil && port.Spare:
			r.Warn("PortFailed", fmt.Sprintf("ovs-vswitchd cannot add port %s, for %s: %v", name, port.Description, problem))
		case problem == nil && port.Vital && !port.Spare:
			r.Fault(keep.Pending("waiting for Open vSwitch: ovs-vswitchd has not added port " + name + "; is it running?"))
			r.Incomplete = true
		case problem == nil:
			r.Incomplete = true
		case port.Vital:
			r.Fault(fmt.Errorf("ovs-vswitchd cannot add port %s: %w", name, problem))
		default:
			r.Warn("PortFailed", fmt.Sprintf("%s has no network, because of its port %s: %v", port.Description, name, problem))
		}
	}
}
