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
	// InContainer says that of the host's files the agent sees only some directories.
	InContainer bool
}

// Installer keeps the CNI files. It is not safe for concurrent use.
type Installer struct {
	// checked has each program as it was when last examined, and the verdict.
	checked map[string]verdict
	conf    confFile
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
	own := ownEntries{socket: want.Socket, portmap: in.canChain(ctx, want, portmapName, out)}
	if err := in.conf.keep(want.Conf, own, out); err != nil {
		return err
	}
	if rival, found := FindRival(want.Conf); found {
		out.Warn("%s; %s", rival.Problem, rival.Remedy)
	}
	return nil
}

// canChain reports whether the runtime will be able to run a stock plugin. One that it cannot would fail every pod.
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
	if in.examine(path, func() bool { return speaksOurVersion(ctx, path) }) {
		return true
	}
	out.Warn("%s is left out of the CNI configuration: it does not run, or is too old for CNI %s", path, cniVersion)
	return false
}

func (in *Installer) keepPrograms(want CNI, out *keep.Outcome) (err error) {
	install := func(source, target string) bool {
		var f *os.File
		if f, err = os.Open(source); err != nil {
			err = fmt.Errorf("read the CNI plugin to install: %w", err)
			return false
		}
		defer f.Close()
		_, err = keepFile(target, f, programMode(target), out)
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

// programMode returns the mode for a plugin: 755, or a stricter one that it has and that lets its owner run it.
func programMode(path string) fs.FileMode {
	const usual, ownerRuns fs.FileMode = 0o755, 0o500
	info, err := os.Stat(path)
	if err != nil || info.Mode()&ownerRuns != ownerRuns {
		return usual
	}
	return info.Mode() & usual
}

// RemoveCNI deletes the configuration and Plait's plugin. Stock plugins stay, since others may use them.
func RemoveCNI(c CNI) error {
	_, confErr := removeFile(c.Conf)
	_, pluginErr := removeFile(filepath.Join(c.BinDir, PluginName))
	return errors.Join(confErr, pluginErr)
}
