package host

import (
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

	"github.com/plait-net/plait/pkg/internal/keep"
)

const (
	// pluginMode is the loosest mode that a plugin may have.
	pluginMode fs.FileMode = 0o755
	// ownerReadExecute is the strictest mode with which a plugin works.
	ownerReadExecute fs.FileMode = 0o500
	// versionTimeout is how long a plugin may take to answer VERSION.
	versionTimeout = 20 * time.Second
)

// keepOwnPlugin compares the installed plugin with its source only when the installed file has changed.
func (in *Installer) keepOwnPlugin(want CNI, out *keep.Outcome) error {
	target := filepath.Join(want.BinDir, PluginName)
	upToDate := in.checks.run(target, func() bool {
		return installPlugin(want.Plugin, target, out) == nil
	})
	if upToDate {
		return nil
	}
	// The file is missing, or an attempt has failed.
	return installPlugin(want.Plugin, target, out)
}

// installStockPlugins copies the plugins that the node lacks. It replaces none.
func installStockPlugins(want CNI, out *keep.Outcome) error {
	if want.Stock == "" {
		return nil
	}
	entries, err := os.ReadDir(want.Stock)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		source := filepath.Join(want.Stock, entry.Name())
		target := filepath.Join(want.BinDir, entry.Name())
		if _, err := os.Lstat(target); err == nil {
			continue
		}
		if err := installPlugin(source, target, out); err != nil {
			return err
		}
	}
	return nil
}

func installPlugin(source, target string, out *keep.Outcome) error {
	program, err := os.Open(source)
	if err != nil {
		return fmt.Errorf("read the CNI plugin to install: %w", err)
	}
	defer program.Close()
	_, err = keepFile(target, program, modeForPlugin(target), out)
	return err
}

// modeForPlugin returns pluginMode, or the file's own mode if that is stricter and lets its owner run it.
func modeForPlugin(path string) fs.FileMode {
	info, err := os.Stat(path)
	if err != nil || info.Mode()&ownerReadExecute != ownerReadExecute {
		return pluginMode
	}
	return info.Mode() & pluginMode
}

// canChain reports whether the runtime will be able to run a stock plugin. One that it cannot run would fail every pod.
func (in *Installer) canChain(ctx context.Context, want CNI, name string, out *keep.Outcome) bool {
	path := filepath.Join(want.BinDir, name)
	if _, err := os.Lstat(path); err != nil {
		return false
	}
	_, err := os.Stat(path)
	if errors.Is(err, fs.ErrNotExist) && want.InContainer {
		// It is a symbolic link to a part of the host that is not mounted here, as on k3s.
		return true
	}
	works := in.checks.run(path, func() bool { return supportsOurVersion(ctx, path) })
	if !works {
		out.Warn("%s is left out of the CNI configuration: it does not run, or is too old for CNI %s", path, cniVersion)
	}
	return works
}

func supportsOurVersion(ctx context.Context, program string) bool {
	ctx, cancel := context.WithTimeout(ctx, versionTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, program)
	cmd.Env = []string{"CNI_COMMAND=VERSION"}
	cmd.Stdin = strings.NewReader(`{"cniVersion":"` + cniVersion + `"}`)
	output, err := cmd.Output()
	if err != nil {
		return false
	}
	var answer struct{ SupportedVersions []string }
	if err := json.Unmarshal(output, &answer); err != nil {
		return false
	}
	return slices.Contains(answer.SupportedVersions, cniVersion)
}

// checkCache remembers the result of a costly check on each program, for as long as its file stays the same.
type checkCache struct {
	results map[string]checkResult
}

type checkResult struct {
	// file is the program's file as it was before the check.
	file   fs.FileInfo
	passed bool
}

// run returns the result of check, which it calls once for each version of the file. A missing file fails.
func (c *checkCache) run(path string, check func() bool) bool {
	file, err := os.Stat(path)
	if err != nil {
		return false
	}
	if cached, ok := c.results[path]; ok && isUnchanged(cached.file, file) {
		return cached.passed
	}
	passed := check()
	if c.results == nil {
		c.results = map[string]checkResult{}
	}
	c.results[path] = checkResult{file: file, passed: passed}
	return passed
}

func isUnchanged(before, now fs.FileInfo) bool {
	return os.SameFile(before, now) &&
		before.ModTime().Equal(now.ModTime()) &&
		before.Mode() == now.Mode() &&
		before.Size() == now.Size()
}
