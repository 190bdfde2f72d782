package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/plait-net/plait/pkg/internal/atomicfile"
)

const (
	savedVersion  = 1
	stateDirMode  = 0o700
	savedFileMode = 0o600
)

// saved is the format of settings.json in the state directory.
type saved struct {
	Version int `json:"version"`
	// File is the last good settings file.
	File   []byte            `json:"file"`
	Labels map[string]string `json:"labels"`
	// Fixed has the values in force of the disruptive settings.
	Fixed layer `json:"fixed"`
}

// SavedFile returns where the last good settings are kept.
func (p Paths) SavedFile() string { return filepath.Join(p.StateDir, "settings.json") }

// readSaved returns what an earlier agent has saved, and its text.
func readSaved(path string) (saved, []byte, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return saved{}, nil, err
	}
	var stored saved
	if err := json.Unmarshal(data, &stored); err != nil {
		return saved{}, nil, err
	}
	if stored.Version != savedVersion {
		return saved{}, nil, fmt.Errorf("its format is version %d, and this release reads %d", stored.Version, savedVersion)
	}
	return stored, data, nil
}

// load starts from what an earlier agent has saved, if there is anything.
func (m *Manager) load() error {
	stored, data, err := readSaved(m.flags.SavedFile())
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	// The labels and fixed values count even if the file does not parse.
	// A later release may have saved it, with keys that this one does not know.
	m.saved = stored
	m.onDisk = data
	parsed, faults := parseFile(stored.File)
	if err := faults.Err(); err != nil {
		return err
	}
	m.file = parsed
	m.usable = true
	return nil
}

// Save stores the last good file, so that it outlives the agent.
func (m *Manager) Save() error {
	m.mu.Lock()
	data, err := json.Marshal(m.saved)
	hasSettings := m.flags.ConfigFile != "" && m.started
	upToDate := bytes.Equal(data, m.onDisk)
	m.mu.Unlock()
	if err != nil {
		return err
	}
	if !hasSettings || upToDate {
		return nil
	}

	if err := m.writeSaved(data); err != nil {
		return fmt.Errorf("save the settings: %w", err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.onDisk = data
	return nil
}

func (m *Manager) writeSaved(data []byte) error {
	if err := os.MkdirAll(m.flags.StateDir, stateDirMode); err != nil {
		return err
	}
	return atomicfile.Write(m.flags.SavedFile(), data, savedFileMode)
}
