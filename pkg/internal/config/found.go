package config

import (
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/plait-net/plait/ovs"
)

// Found is what the bridge of an earlier agent shows of the disruptive settings.
type Found struct {
	Tunnel Tunnel
	// Port is the tunnel's UDP port, or 0 for GRE.
	Port     int
	Datapath ovs.Datapath
	// Uplink is true if the uplink bridge exists.
	Uplink bool
}

// savingWorks reports whether settings have been saved, and could have been saved again since.
func savingWorks(flags *Flags) bool {
	return unix.Access(flags.SavedFile(), unix.R_OK) == nil && unix.Access(flags.StateDir, unix.W_OK) == nil
}

// SetFound takes what the bridge shows at the start. That counts as in force if the saved settings
// are missing or may be out of date. Otherwise a bridge that differs from them needs repair.
func (m *Manager) SetFound(found Found) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.savedIsStale {
		m.found = &found
	}
}

// correctFixed makes saved.Fixed agree with the bridge. It leaves alone the values that already lead to what that shows.
func (m *Manager) correctFixed(wanted Settings) {
	if m.found == nil {
		return
	}
	if m.saved.Fixed == nil {
		m.saved.Fixed = layer{}
	}
	found, fixed := *m.found, m.saved.Fixed
	inForce := wanted
	fixed.applyTo(&inForce)

	fixed["tunnel"] = string(found.Tunnel)
	inForce.Tunnel = found.Tunnel
	wanted.Tunnel = found.Tunnel
	switch {
	case inForce.Port() == found.Port:
	case wanted.Port() == found.Port:
		fixed["tunnelPort"] = wanted.Values()["tunnelPort"]
	default:
		fixed["tunnelPort"] = strconv.Itoa(found.Port)
	}
	if inForce.Datapath != AutoDatapath && inForce.Datapath != found.Datapath {
		fixed["datapath"] = string(found.Datapath)
	}
	// With the setting on, the agent makes no uplink where the node's address is on a netdev bridge already.
	if found.Uplink || found.Datapath == ovs.Kernel {
		fixed["userspaceUplink"] = strconv.FormatBool(found.Uplink)
	}
}
