// Package openflow holds the part of OpenFlow 1.3, with Open vSwitch's
// extensions, that Plait uses: flows as comparable values, their wire and text
// forms, and a connection that commits, dumps and monitors them.
package openflow

// Table is the number of a flow table.
type Table uint8

// Port is the number of a switch port.
type Port uint32

// PortIngress sends a packet back where it came from, which Output to that
// port's own number does not.
const PortIngress Port = 0xfffffff8

// PortLocal is the port that has the bridge's name.
const PortLocal Port = 0xfffffffe

// Zone is a conntrack zone.
type Zone uint16

// Cookie is a label that the switch stores with a flow.
type Cookie uint64

// Flow is one entry of a flow table. Flows are equal under == when a switch
// would treat and report them alike.
type Flow struct {
	Table    Table
	Priority uint16
	// IdleTimeout and HardTimeout are in seconds; 0 means never.
	IdleTimeout, HardTimeout uint16
	Cookie                   Cookie
	Match                    Match
	Instructions             Instructions
}

// Key is a flow's identity: adding a flow replaces the one with the same key.
type Key struct {
	table    Table
	priority uint16
	match    Match
}

// Key returns the flow's identity.
func (f Flow) Key() Key { return Key{f.Table, f.Priority, f.Match} }

// Entry is a flow as a switch reports it.
type Entry struct {
	Flow
	Packets, Bytes uint64
	// Seconds is the time since the flow was last added.
	Seconds uint32
}

// Changes is the content of one bundle. Deletions go first, by key alone.
type Changes struct {
	Delete, Add []Flow
}

// Len returns the number of flow modifications.
func (c Changes) Len() int { return len(c.Delete) + len(c.Add) }

func (c Changes) at(i int) (Flow, command) {
	if i < len(c.Delete) {
		return c.Delete[i], commandDeleteStrict
	}
	return c.Add[i-len(c.Delete)], commandAdd
}
