package host

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// PluginName is the file name of Plait's CNI plugin.
const PluginName = "plait-cni"

// cniVersion is the newest that containerd 1.6 and 1.7 accept.
const cniVersion = "1.0.0"

// CNI is the files through which a container runtime finds Plait.
type CNI struct {
	// Plugin is the program to copy into BinDir.
	Plugin string
	// Stock, if set, is a directory of plugins to copy where BinDir lacks them.
	Stock                string
	BinDir, Conf, Socket string
}

// chained are the stock plugins that follow Plait's, and the capability that each serves.
var chained = [][2]string{{"portmap", "portMappings"}, {"bandwidth", "bandwidth"}}

// Installer keeps the CNI files. It is not safe for concurrent use.
type Installer struct {
	// checked has each program as it was when last examined, and the verdict.
	checked map[string]verdict
}

type verdict struct {
	info fs.FileInfo
	good bool
}

// examine runs a check on a program once for each version of its file.
func (in *Installer) examine(path string, check func() bool) bool {
	info, err := os.Stat(path)
	if err != nil {
		return false
	}
	old, known := in.checked[path]
	if known && os.SameFile(info, old.info) && info.ModTime().Equal(old.info.ModTime()) && info.Mode() == old.info.Mode() && info.Size() == old.info.Size() {
		return old.good
	}
	if in.checked == nil {
		in.checked = map[string]verdict{}
	}
	in.checked[path] = verdict{info, check()}
	return in.checked[path].good
}

// Keep installs the programs, and then the configuration that names them.
func (in *Installer) Keep(ctx context.Context, want CNI, out *keep.Outcome) error {
	if err := in.keepPrograms(want, out); err != nil {
		return err
	}
	type plugin struct {
		Type         string          `json:"type"`
		Socket       string          `json:"socket,omitempty"`
		Capabilities map[string]bool `json:"capabilities,omitempty"`
	}
	plugins := []plugin{{Type: PluginName}}
	if want.Socket != api.DefaultSocket {
		plugins[0].Socket = want.Socket
	}
	for _, c := range chained {
		path := filepath.Join(want.BinDir, c[0])
		if in.examine(path, func() bool { return speaksOurVersion(ctx, path) }) {
			plugins = append(plugins, plugin{Type: c[0], Capabilities: map[string]bool{c[1]: true}})
		} else if _, err := os.Stat(path); err == nil {
			out.Warn("%s is left out of the CNI configuration: it does not run, or is too old for CNI %s", path, cniVersion)
		}
	}
	conf, err := json.MarshalIndent(struct {
		Version string   `json:"cniVersion"`
		Name    string   `json:"name"`
		Plugins []plugin `json:"plugins"`
	}{cniVersion, "plait", plugins}, "", "  ")
	if err != nil {
		return err
	}
	if _, err := keepFile(want.Conf, bytes.NewReader(append(conf, '\n')), 0o644, out); err != nil {
		return err
	}
	if first := Shadow(want.Conf); first != "" {
		out.Warn("%s sorts ahead of %s, so the container runtime uses that network; remove it", first, filepath.Base(want.Conf))
	}
	return nil
}

func (in *Installer) keepPrograms(want CNI, out *keep.Outcome) (err error) {
	install := func(source, target string) bool {
		var f *os.File
		if f, err = os.Open(source); err != nil {
			err = fmt.Errorf("read the CNI plugin to install: %w", err)
			return false
		}
		defer f.Close()
		_, err = keepFile(target, f, 0o755, out)
		return err == nil
	}
	target := filepath.Join(want.BinDir, PluginName)
	if !in.examine(target, func() bool { return install(want.Plugin, target) }) && !install(want.Plugin, target) {
		return err
	}
	if want.Stock == "" {
		return nil
	}
	stock, err := os.ReadDir(want.Stock)
	for _, entry := range stock {
		target := filepath.Join(want.BinDir, entry.Name())
		if _, missing := os.Lstat(target); missing != nil && !install(filepath.Join(want.Stock, entry.Name()), target) {
			break
		}
	}
	return err
}

func speaksOurVersion(ctx context.Context, program string) bool {
	ctx, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, program)
	cmd.Env, cmd.Stdin = []string{"CNI_COMMAND=VERSION"}, strings.NewReader(`{"cniVersion":"`+cniVersion+`"}`)
	text, err := cmd.Output()
	var answer struct{ SupportedVersions []string }
	return err == nil && json.Unmarshal(text, &answer) == nil && slices.Contains(answer.SupportedVersions, cniVersion)
}

// Shadow returns the configuration file that a runtime would choose over conf, or "".
func Shadow(conf string) string {
	entries, _ := os.ReadDir(filepath.Dir(conf))
	for _, entry := range entries {
		if entry.Name() < filepath.Base(conf) && !entry.IsDir() && slices.Contains([]string{".conf", ".conflist", ".json"}, filepath.Ext(entry.Name())) {
			return filepath.Join(filepath.Dir(conf), entry.Name())
		}
	}
	return ""
}

// RemoveCNI deletes the configuration and Plait's plugin. Stock plugins stay, since others may use them.
func RemoveCNI(c CNI) error {
	_, confErr := removeFile(c.Conf)
	_, pluginErr := removeFile(filepath.Join(c.BinDir, PluginName))
	return errors.Join(confErr, pluginErr)
}
