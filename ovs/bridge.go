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
	// Number is a wish: read the real one from BridgeState.
	Number openflow.Port
	// Device is the index of the existing device. It is only recorded, for BridgeState.
	Device int
}

// Sync changes what differs from want, in one transaction, and returns the
// changes in words. It does not wait for ovs-vswitchd to act on them.
func (d *Database) Sync(ctx context.Context, want Bridge) (changes []string, err error) {
	err = d.transact(ctx, func(t *transaction) {
		id, have := d.bridge(want.Name)
		row := d.planSettings(t, id != "", have, want)
		added := d.planPorts(t, id, have, want)
		switch id {
		case "":
			row["name"], row["ports"] = want.Name, added
			t.add(ovsdb.Mutate("Open_vSwitch", t.root, "bridges", ovsdb.Add, t.insert("Bridge", row)))
			t.changes = []string{"created bridge " + want.Name}
		default:
			if len(row) > 0 {
				t.add(ovsdb.Update("Bridge", id, row))
			}
			if len(added) > 0 {
				t.add(ovsdb.Mutate("Bridge", id, "ports", ovsdb.Add, added))
			}
		}
		changes = t.changes
	})
	if err != nil {
		return nil, fmt.Errorf("configure bridge %s: %w", want.Name, err)
	}
	return changes, nil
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
	if !have.Protocols.Has("OpenFlow13") {
		// Plain ovs-ofctl speaks 1.0, and its bundles need 1.4.
		row["protocols"] = ovsdb.Set[string]{"OpenFlow10", "OpenFlow13", "OpenFlow14", "OpenFlow15"}
	}
	if len(have.Controller) > 0 {
		row["controller"] = ovsdb.Set[ovsdb.UUID]{}
	}
	labels := stringMap{}
	maps.Copy(labels, have.ExternalIDs)
	for key, value := range want.Labels {
		if labels[key] = value; value == "" {
			delete(labels, key)
		}
	}
	if !maps.Equal(labels, have.ExternalIDs) {
		row["external_ids"] = labels
	}
	if !d.hasTables(have, want) {
		row["flow_tables"] = insertTables(t, want)
	}
	if len(row) > 0 {
		t.note("set %s of bridge %s", columns(row), want.Name)
	}
	return row
}

// planPorts updates and removes ports, and returns the new ones to attach.
func (d *Database) planPorts(t *transaction, bridge ovsdb.UUID, have bridgeRow, want Bridge) (added ovsdb.Set[ovsdb.Ref]) {
	byName := make(map[string]ovsdb.UUID, len(d.ports))
	for id, port := range d.ports {
		byName[port.Name] = id
	}
	unlisted := make(map[ovsdb.UUID]bool, len(have.Ports))
	for _, id := range have.Ports {
		unlisted[id] = true
	}
	ports := want.Ports
	if !slices.ContainsFunc(ports, func(p Port) bool { return p.Name == want.Name }) {
		ports = append([]Port{{Name: want.Name, Type: "internal"}}, ports...)
	}
	for _, port := range ports {
		id, exists := byName[port.Name]
		attached := unlisted[id]
		delete(unlisted, id)
		if interfaces := d.ports[id].Interfaces; attached && len(interfaces) == 1 {
			if row := port.differences(d.interfaces[interfaces[0]]); len(row) > 0 {
				t.add(ovsdb.Update("Interface", interfaces[0], row))
				t.note("set %s of port %s", columns(row), port.Name)
			}
			continue
		}
		if exists { // on another bridge, or made into a bond
			d.detach(t, id)
		}
		row := port.differences(interfaceRow{})
		row["name"] = port.Name
		added = append(added, t.insert("Port", ovsdb.Row{"name": port.Name, "interfaces": t.insert("Interface", row)}))
		t.note("added port %s", port.Name)
	}
	for id := range unlisted {
		if name := d.ports[id].Name; want.Exclusive || want.PortPrefix != "" && strings.HasPrefix(name, want.PortPrefix) {
			t.add(ovsdb.Mutate("Bridge", bridge, "ports", ovsdb.Remove, id))
			t.note("removed port %s", name)
		}
	}
	return added
}

// detach takes a port off its bridge. The server then drops its rows.
func (d *Database) detach(t *transaction, port ovsdb.UUID) {
	for id, bridge := range d.bridges {
		if bridge.Ports.Has(port) {
			t.add(ovsdb.Mutate("Bridge", id, "ports", ovsdb.Remove, port))
		}
	}
}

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
	if have.Request.One() != int(p.Number) {
		row["ofport_request"] = optional(int(p.Number))
	}
	if p.Device != 0 && have.device() == 0 {
		labels := stringMap{labelDevice: strconv.Itoa(p.Device)}
		maps.Copy(labels, have.ExternalIDs)
		row["external_ids"] = labels
	}
	return row
}

const labelDevice = "plait-ifindex"

func (row interfaceRow) device() int {
	index, _ := strconv.Atoi(row.ExternalIDs[labelDevice])
	return index
}

func optional[T comparable](value T) ovsdb.Set[T] {
	var zero T
	if value == zero {
		return nil
	}
	return ovsdb.Set[T]{value}
}

func columns(row ovsdb.Row) string { return strings.Join(slices.Sorted(maps.Keys(row)), ", ") }
