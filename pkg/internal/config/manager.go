package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/plait-net/plait/pkg/internal/host/atomicfile"
)

// State is the settings in force, and what stands between them and the file.
type State struct {
	Settings
	// Profiles names those that apply to this node.
	Profiles []string
	// Pending describes each change that waits for a restart or a confirmation.
	Pending []string
	// Refused says why the file is not in force.
	Refused error
	// Usable is false while no good file has ever been read.
	Usable bool
}

// saved is the format of settings.json in the state directory.
type saved struct {
	Version int `json:"version"`
	// File is the last good settings file.
	File   []byte            `json:"file"`
	Labels map[string]string `json:"labels"`
	// Fixed has the values in force of the settings that can split the cluster.
	Fixed layer `json:"fixed"`
}

const savedVersion = 1

// SavedFile returns where the last good settings are kept.
func (p Paths) SavedFile() string { return filepath.Join(p.StateDir, "settings.json") }

// Manager decides which settings are in force as the file and the node's labels change.
type Manager struct {
	flags   *Flags
	hasPods func() bool

	mu      sync.Mutex
	saved   saved
	written []byte
	file    file
	usable  bool
	refused error
	// started is true once the node's labels are known. From then on Fixed stays as it is.
	started bool
}

// NewManager starts from the saved settings. An error says that those are
// unreadable; the manager works all the same.
func NewManager(flags *Flags, hasPods func() bool) (*Manager, error) {
	m := &Manager{flags: flags, hasPods: hasPods, usable: flags.ConfigFile == "", saved: saved{Version: savedVersion}}
	if flags.ConfigFile == "" {
		return m, nil
	}
	data, err := os.ReadFile(flags.SavedFile())
	if errors.Is(err, fs.ErrNotExist) {
		return m, nil
	}
	var s saved
	if err == nil {
		err = json.Unmarshal(data, &s)
	}
	if err == nil && s.Version != savedVersion {
		err = fmt.Errorf("its format is version %d, and this release reads %d", s.Version, savedVersion)
	}
	if err != nil {
		return m, fmt.Errorf("read %s: %w", flags.SavedFile(), err)
	}
	// A file that a later release saved may hold keys that this one does not know.
	m.saved, m.written = s, data
	m.file, err = parseFile(s.File)
	if m.usable = err == nil; err != nil {
		return m, fmt.Errorf("read %s: %w", flags.SavedFile(), err)
	}
	return m, nil
}

// SetFile takes the file's new content, or the error from reading it.
func (m *Manager) SetFile(data []byte, err error) {
	var f file
	if err == nil {
		f, err = m.flags.parse(data)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.refused = nil; err != nil {
		m.refused = fmt.Errorf("settings file %s: %w", m.flags.ConfigFile, err)
		return
	}
	m.file, m.saved.File, m.usable = f, data, true
}

// parse refuses a file that is wrong for any group of nodes, so that all agents agree on it.
func (f *Flags) parse(data []byte) (file, error) {
	parsed, err := parseFile(data)
	if err != nil {
		return parsed, err
	}
	if _, err := f.resolve(parsed, nil); err != nil {
		return parsed, err
	}
	for _, p := range parsed.profiles {
		if _, err := f.resolve(file{settings: parsed.settings, profiles: []profile{p}}, p.labels); err != nil {
			return parsed, fmt.Errorf("profile %.80q: %w", p.name, err)
		}
	}
	return parsed, nil
}

// SetLabels takes the node's labels.
func (m *Manager) SetLabels(labels map[string]string) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.saved.Labels = labels
	if m.saved.Labels == nil {
		m.saved.Labels = map[string]string{}
	}
}

// State returns the settings in force. The first call with known set, which says
// that the labels are current, is when a change that can split the cluster is made.
func (m *Manager) State(known bool) State {
	m.mu.Lock()
	defer m.mu.Unlock()
	state := State{Refused: m.refused, Usable: m.usable}
	wanted, err := m.flags.resolve(m.file, m.saved.Labels)
	if err != nil { // profiles that are right one by one, and wrong together
		state.Refused = fmt.Errorf("settings file %s: the profiles of this node do not fit together: %w", m.flags.ConfigFile, err)
		wanted, _ = m.flags.resolve(m.file, nil)
	} else {
		for _, p := range m.file.matching(m.saved.Labels) {
			state.Profiles = append(state.Profiles, p.name)
		}
	}
	values := wanted.Values()
	if known && m.usable && !m.started {
		m.started = true
		if len(m.unconfirmed(values)) == 0 || !m.hasPods() {
			m.saved.Fixed = layer{}
			for _, o := range options {
				if o.splits {
					m.saved.Fixed[o.key] = values[o.key]
				}
			}
		}
	}
	state.Settings = wanted
	m.saved.Fixed.applyTo(&state.Settings)
	m.flags.settings.applyTo(&state.Settings)
	unconfirmed, inForce := m.unconfirmed(values), state.Values()
	for _, o := range options {
		if values[o.key] == inForce[o.key] {
			continue
		}
		pending := fmt.Sprintf("%s changes from %q to %q when the agent restarts", o.key, inForce[o.key], values[o.key])
		if len(unconfirmed) > 0 {
			pending += fmt.Sprintf(", if the node has no pods or the file has confirm: %s", jsonText(unconfirmed))
		}
		state.Pending = append(state.Pending, pending)
	}
	return state
}

// unconfirmed returns the changes to Fixed that neither a flag nor the file confirms.
func (m *Manager) unconfirmed(values layer) (entries []string) {
	for _, o := range options {
		fixed, isFixed := m.saved.Fixed[o.key]
		_, isFlag := m.flags.settings[o.key]
		entry := o.key + "=" + values[o.key]
		if isFixed && !isFlag && fixed != values[o.key] && !slices.Contains(m.file.confirmed, entry) {
			entries = append(entries, entry)
		}
	}
	return entries
}

func jsonText(entries []string) []byte {
	text, _ := json.Marshal(entries)
	return text
}

// Save stores the last good file, so that it outlives the agent.
func (m *Manager) Save() error {
	m.mu.Lock()
	data, err := json.Marshal(m.saved)
	due := m.flags.ConfigFile != "" && m.started && !bytes.Equal(data, m.written)
	m.mu.Unlock()
	if err != nil || !due {
		return err
	}
	if err = os.MkdirAll(m.flags.StateDir, 0o700); err == nil {
		err = atomicfile.Write(m.flags.SavedFile(), data, 0o600)
	}
	if err != nil {
		return fmt.Errorf("save the settings: %w", err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.written = data
	return nil
}
