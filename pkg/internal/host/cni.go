package host

import (
	"context"
	"errors"
	"path/filepath"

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
	Stock string
	// BinDir is where the runtime looks for plugins.
	BinDir string
	// Conf is the path of the conflist, and Socket that of the agent's socket.
	Conf   string
	Socket string
	// InContainer is true if the agent sees only some of the host's directories.
	InContainer bool
}

// Installer keeps the CNI files. It is not safe for concurrent use.
type Installer struct {
	checks checkCache
	conf   confFile
}

// Keep installs the programs, and then the configuration that names them.
func (in *Installer) Keep(ctx context.Context, want CNI, out *keep.Outcome) error {
	if err := in.keepOwnPlugin(want, out); err != nil {
		return err
	}
	if err := installStockPlugins(want, out); err != nil {
		return err
	}
	own := ownEntries{
		socket:  want.Socket,
		portmap: in.canChain(ctx, want, portmapName, out),
	}
	if err := in.conf.keep(want.Conf, own, out); err != nil {
		return err
	}
	if rival, found := FindRival(want.Conf); found {
		out.Warn("%s; %s", rival.Problem, rival.Remedy)
	}
	return nil
}

// RemoveCNI deletes the configuration and Plait's plugin. Stock plugins stay, since others may use them.
func RemoveCNI(c CNI) error {
	_, confErr := removeFile(c.Conf)
	_, pluginErr := removeFile(filepath.Join(c.BinDir, PluginName))
	return errors.Join(confErr, pluginErr)
}
