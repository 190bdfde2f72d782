package ovs

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/ovs/ovsdb"
)

// Bridge is a bridge as it should be. Only its flows forward packets.
type Bridge struct {
	Name     string
	Datapath Datapath
	Tables   map[openflow.Table]string
	// Prefixes has, for some of Tables, the address fields to look up by prefix.
	// OVS before 3.5 takes three at most. Other tables keep OVS's default.
	Prefixes map[openflow.Table][]string
	// Labels go into external_ids, beside any that others put there. An empty one is removed.
	Labels map[string]string
	// Ports need not list the bridge's own port.
	Ports []Port
	// PortPrefix marks the ports that are removed when Ports does not list them.
	// Other ports belong to someone else.
	PortPrefix string
	// Exclusive removes every port that Ports does not list.
	Exclusive bool
}

// Port is a port with one interface. Zero fields are left to OVS.
type Port struct {
	Name string
	// Type is "internal" or a tunnel type, or "" for a device that exists already.
	Type    string
	Options map[string]string
	MAC     string
	MTU     int
	// Number is only a request: read the real one from BridgeState.
	Number openflow.Port
	// Device is the index of the existing device. It is only recorded, for BridgeState.
	Device int
}

// Sync changes what differs from want, in one transaction, and returns the
// changes in words. It does not wait for ovs-vswitchd to act on them.
func (d *Database) Sync(ctx context.Context, want Bridge) (changes []string, err error) {
	err = d.transact(ctx, func(t *transaction) {
		d.planBridge(t, want)
		changes = t.changes
	})
	if err != nil {
		return nil, fmt.Errorf("configure bridge %s: %w", want.Name, err)
	}
	return changes, nil
}

func (d *Database) planBridge(t *transaction, want Bridge) {
	id, have := d.bridge(want.Name)
	exists := id != ""
	row := d.planSettings(t, exists, have, want)
	newPorts := d.planPorts(t, id, have, want)
	if !exists {
		row["name"] = want.Name
		row["ports"] = newPorts
		bridge := t.insert(bridgeTable, row)
		t.add(ovsdb.Mutate(rootTable, t.root, "bridges", ovsdb.Add, bridge))
		// This says it all, so it replaces the notes on settings and ports.
		t.changes = []string{"created bridge " + want.Name}
		return
	}
	if len(row) > 0 {
		t.add(ovsdb.Update(bridgeTable, id, row))
	}
	if len(newPorts) > 0 {
		t.add(ovsdb.Mutate(bridgeTable, id, "ports", ovsdb.Add, newPorts))
	}
}

// planSettings returns the bridge's columns that must change. Writing only those
// matters: a new fail mode wipes the flows, and new protocols drop connections.
func (d *Database) planSettings(t *transaction, exists bool, have bridgeRow, want Bridge) ovsdb.Row {
	row := ovsdb.Row{}
	if !exists || have.datapath() != want.Datapath {
		row["datapath_type"] = want.Datapath
	}
	if have.FailMode.One() != "secure" {
		row["fail_mode"] = "secure"
	}
	if !slices.Contains(have.Protocols, "OpenFlow13") {
		// Plain ovs-ofctl speaks 1.0, and its bundles need 1.4.
		row["protocols"] = ovsdb.Set[string]{"OpenFlow10", "OpenFlow13", "OpenFlow14", "OpenFlow15"}
	}
	if len(have.Controller) > 0 {
		row["controller"] = ovsdb.Set[ovsdb.UUID]{}
	}
	labels := withLabels(have.ExternalIDs, want.Labels)
	if !maps.Equal(labels, have.ExternalIDs) {
		row["external_ids"] = labels
	}
	if !d.hasTables(have, want) {
		row["flow_tables"] = insertTables(t, want)
	}
	if len(row) > 0 {
		t.note("set %s of bridge %s", columnNames(row), want.Name)
	}
	return row
}

// withLabels returns a copy of have with the wanted labels set, and the empty ones among them removed.
func withLabels(have, want map[string]string) stringMap {
	labels := stringMap{}
	maps.Copy(labels, have)
	for key, value := range want {
		if value == "" {
			delete(labels, key)
		} else {
			labels[key] = value
		}
	}
	return labels
}

// planPorts updates and removes ports, and returns the new ones to attach.
func (d *Database) planPorts(t *transaction, bridge ovsdb.UUID, have bridgeRow, want Bridge) ovsdb.Set[ovsdb.Ref] {
	idByName := make(map[string]ovsdb.UUID, len(d.ports))
	for id, port := range d.ports {
		idByName[port.Name] = id
	}
	// unlisted starts with all of the bridge's ports, and loses those that are wanted.
	unlisted := make(map[ovsdb.UUID]bool, len(have.Ports))
	for _, id := range have.Ports {
		unlisted[id] = true
	}

	var newPorts ovsdb.Set[ovsdb.Ref]
	for port := range want.allPorts {
		id, exists := idByName[port.Name]
		onThisBridge := unlisted[id]
		delete(unlisted, id)
		interfaces := d.ports[id].Interfaces
		if onThisBridge && len(interfaces) == 1 {
			d.updateInterface(t, interfaces[0], port)
			continue
		}
		if exists {
			// It is on another bridge, or has been made into a bond.
			d.detach(t, id)
		}
		newPorts = append(newPorts, insertPort(t, port))
	}

	for id := range unlisted {
		name := d.ports[id].Name
		if want.ownsPort(name) {
			t.add(ovsdb.Mutate(bridgeTable, bridge, "ports", ovsdb.Remove, id))
			t.note("removed port %s", name)
		}
	}
	return newPorts
}

// allPorts yields Ports, with the bridge's own port in front if they lack it.
func (b Bridge) allPorts(yield func(Port) bool) {
	hasOwn := slices.ContainsFunc(b.Ports, func(port Port) bool { return port.Name == b.Name })
	if !hasOwn && !yield(Port{Name: b.Name, Type: "internal"}) {
		return
	}
	slices.Values(b.Ports)(yield)
}

// ownsPort reports whether a port is removed when Ports does not list it.
func (b Bridge) ownsPort(name string) bool {
	if b.Exclusive {
		return true
	}
	return b.PortPrefix != "" && strings.HasPrefix(name, b.PortPrefix)
}

func (d *Database) updateInterface(t *transaction, id ovsdb.UUID, want Port) {
	row := want.differences(d.interfaces[id])
	if len(row) == 0 {
		return
	}
	t.add(ovsdb.Update(interfaceTable, id, row))
	t.note("set %s of port %s", columnNames(row), want.Name)
}

// insertPort adds the rows of a port and its interface, and returns the port's.
func insertPort(t *transaction, want Port) ovsdb.Ref {
	row := want.differences(interfaceRow{})
	row["name"] = want.Name
	iface := t.insert(interfaceTable, row)
	port := t.insert(portTable, ovsdb.Row{"name": want.Name, "interfaces": iface})
	t.note("added port %s", want.Name)
	return port
}

// detach takes a port off its bridge. The server then drops its rows.
func (d *Database) detach(t *transaction, port ovsdb.UUID) {
	for id, bridge := range d.bridges {
		if slices.Contains(bridge.Ports, port) {
			t.add(ovsdb.Mutate(bridgeTable, id, "ports", ovsdb.Remove, port))
		}
	}
}

// differences returns the columns of the port's interface that must change.
func (p Port) differences(have interfaceRow) ovsdb.Row {
	row := ovsdb.Row{}
	if have.Type != p.Type {
		row["type"] = p.Type
	}
	if !maps.Equal(have.Options, p.Options) {
		row["options"] = stringMap(p.Options)
	}
	if have.MAC.One() != p.MAC {
		row["mac"] = optional(p.MAC)
	}
	if have.MTU.One() != p.MTU {
		row["mtu_request"] = optional(p.MTU)
	}
	if have.RequestedNumber.One() != int(p.Number) {
		row["ofport_request"] = optional(int(p.Number))
	}
	if p.Device != 0 && have.device() == 0 {
		labels := stringMap{labelDevice: strconv.Itoa(p.Device)}
		maps.Copy(labels, have.ExternalIDs)
		row["external_ids"] = labels
	}
	return row
}

// labelDevice is the key in an interface's external_ids that records Port.Device.
const labelDevice = "plait-ifindex"

// device returns 0 if none is recorded.
func (row interfaceRow) device() int {
	index, _ := strconv.Atoi(row.ExternalIDs[labelDevice])
	return index
}

// optional returns the value of an optional column, which is empty for the zero value.
func optional[T comparable](value T) ovsdb.Set[T] {
	var zero T
	if value == zero {
		return nil
	}
	return ovsdb.Set[T]{value}
}

func columnNames(row ovsdb.Row) string {
	names := slices.Sorted(maps.Keys(row))
	return strings.Join(names, ", ")
}
