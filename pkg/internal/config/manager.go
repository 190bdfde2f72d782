package config

import (
	"encoding/json"
	"fmt"
	"slices"
	"sync"

	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

// State is the settings in force, and why they may differ from the file.
type State struct {
	Settings
	// Profiles names those that apply to this node.
	Profiles []string
	// Pending describes each change that waits for a restart or a confirmation.
	Pending []string
	// TunnelConfirmed is true if a flag or confirm names the type of tunnel, so that its change may take a detour.
	TunnelConfirmed bool
	// Refused says why the file is not in force.
	Refused error
	// Tolerated says what is wrong with the file that is in force.
	Tolerated error
	// Usable is false while no good file has ever been read.
	Usable bool
}

// Manager decides which settings are in force as the file and the node's labels change.
type Manager struct {
	flags   *Flags
	hasPods func() bool

	mu    sync.Mutex
	saved saved
	// onDisk is saved as it was last read or written.
	onDisk []byte
	// file is the last good file, and usable says whether there has been one.
	file   file
	usable bool
	// refused says what is wrong with the latest file.
	refused error
	// started is true once the node's labels are known. From then on saved.Fixed changes only while idle.
	started bool
	// idle is true while the agent has yet to run a network, so that a restart would make no difference.
	idle bool
	// savedIsStale is true if saved.Fixed may not be what is in force. found is then what the bridge shows, if there is one.
	savedIsStale bool
	found        *Found
}

// NewManager starts from the saved settings. An error says that those are
// unreadable; the manager works all the same.
func NewManager(flags *Flags, hasPods func() bool) (*Manager, error) {
	m := &Manager{
		flags:   flags,
		hasPods: hasPods,
		saved:   saved{Version: savedVersion},
	}
	if flags.ConfigFile == "" {
		m.usable = true
		return m, nil
	}
	m.savedIsStale = !savingWorks(flags)
	if err := m.load(); err != nil {
		m.savedIsStale = true
		return m, fmt.Errorf("read %s: %w", flags.SavedFile(), err)
	}
	return m, nil
}

// SetFile takes the file's new content, or the error from reading it.
func (m *Manager) SetFile(data []byte, err error) {
	var parsed file
	if err == nil {
		var faults yamlfile.Faults
		parsed, faults = m.flags.parse(data)
		err = faults.Err()
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err != nil {
		m.refused = fmt.Errorf("settings file %s: %w", m.flags.ConfigFile, err)
		return
	}
	m.refused = nil
	m.file = parsed
	m.saved.File = data
	m.usable = true
}

// SetLabels takes the node's labels.
func (m *Manager) SetLabels(labels map[string]string) {
	if labels == nil {
		labels = map[string]string{}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.saved.Labels = labels
}

// SetIdle takes whether the agent has yet to run a network.
func (m *Manager) SetIdle(idle bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.idle = idle
}

// State returns the settings in force. labelsKnown says that the node's labels are current.
// Disruptive settings change only at the first call with labelsKnown set and a usable file, and while the agent is idle.
func (m *Manager) State(labelsKnown bool) State {
	m.mu.Lock()
	defer m.mu.Unlock()
	state := m.wantedState()
	wanted := state.Values()
	if !m.started {
		m.correctFixed(state.Settings)
	}
	m.releaseNegotiated(wanted)
	if labelsKnown && m.usable && (!m.started || m.idle) {
		m.started = true
		m.fixDisruptive(wanted)
	}
	m.saved.Fixed.applyTo(&state.Settings)
	m.flags.settings.applyTo(&state.Settings)
	state.Pending = m.describePending(state.Values(), wanted)
	state.TunnelConfirmed = m.confirms("tunnel", wanted)
	return state
}

// wantedState returns the state as if every change took effect at once.
func (m *Manager) wantedState() State {
	state := State{Refused: m.refused, Usable: m.usable}
	if err := m.file.tolerated.Sorted().Err(); err != nil {
		state.Tolerated = fmt.Errorf("settings file %s: %w", m.flags.ConfigFile, err)
	}
	settings, err := m.flags.resolve(m.file, m.saved.Labels)
	profiles := m.file.matchingProfiles(m.saved.Labels)
	if err != nil && len(profiles) > 0 {
		// Each profile was checked alone, so these are wrong only together. The node does without them.
		state.Refused = fmt.Errorf("settings file %s: the profiles of this node do not fit together: %w", m.flags.ConfigFile, err)
		state.Settings, _ = m.flags.resolve(m.file, nil)
		return state
	}
	state.Settings = settings
	for _, p := range profiles {
		state.Profiles = append(state.Profiles, p.name)
	}
	return state
}

// releaseNegotiated lets the settings change that agents can agree on. They
// stay in saved.Fixed, where the first release looks for them after a rollback.
func (m *Manager) releaseNegotiated(wanted layer) {
	if m.flags.NodesFile != "" || m.saved.Fixed == nil || !m.usable || m.refused != nil {
		return
	}
	for _, o := range options {
		if o.negotiated {
			m.saved.Fixed[o.key] = wanted[o.key]
		}
	}
}

// fixDisruptive puts the wanted disruptive settings in force, unless the node has pods and a change is unconfirmed.
func (m *Manager) fixDisruptive(wanted layer) {
	if len(m.unconfirmed(wanted)) > 0 && m.hasPods() {
		return
	}
	m.saved.Fixed = layer{}
	for _, o := range options {
		if o.disruptive {
			m.saved.Fixed[o.key] = wanted[o.key]
		}
	}
}

// describePending returns a sentence for each setting that is not as it is wanted.
func (m *Manager) describePending(inForce, wanted layer) []string {
	condition := ""
	if unconfirmed := m.unconfirmed(wanted); len(unconfirmed) > 0 {
		list, _ := json.Marshal(unconfirmed)
		condition = fmt.Sprintf(", if the node has no pods or the file has confirm: %s", list)
	}
	var pending []string
	for _, o := range options {
		if inForce[o.key] == wanted[o.key] {
			continue
		}
		change := fmt.Sprintf("%s changes from %q to %q when the agent restarts", o.key, inForce[o.key], wanted[o.key])
		pending = append(pending, change+condition)
	}
	return pending
}

// unconfirmed returns "key=value" for each change to saved.Fixed that neither a flag nor the file confirms.
func (m *Manager) unconfirmed(wanted layer) []string {
	var entries []string
	for _, o := range options {
		fixed, isFixed := m.saved.Fixed[o.key]
		if !isFixed || fixed == wanted[o.key] {
			continue
		}
		if !m.confirms(o.key, wanted) {
			entries = append(entries, o.key+"="+wanted[o.key])
		}
	}
	return entries
}

// confirms reports whether a flag or the file confirms a setting's wanted value.
func (m *Manager) confirms(key string, wanted layer) bool {
	_, setByFlag := m.flags.settings[key]
	return setByFlag || slices.Contains(m.file.confirmed, key+"="+wanted[key])
}
