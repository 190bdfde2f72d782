package local

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/ipam"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/pods"
)

func cniFiles(flags *config.Flags) host.CNI {
	// Without its own path the agent finds no plugin, and says so.
	executable, _ := os.Executable()
	return host.CNI{
		Plugin:      filepath.Join(filepath.Dir(executable), host.PluginName),
		Stock:       flags.StockPlugins,
		BinDir:      flags.CNIBinDir,
		Conf:        flags.CNIConf,
		Socket:      feature.SocketPath(flags),
		InContainer: filepath.Clean(flags.HostRoot) != "/",
	}
}

// removeFiles keeps new pods from asking for Plait.
func removeFiles(flags *config.Flags) error { return host.RemoveCNI(cniFiles(flags)) }

// removePods deletes the leases after the links, so that no address is ever free while in use.
func removePods(_ context.Context, flags *config.Flags) error {
	links, err := pods.Links()
	for _, link := range links {
		err = errors.Join(err, pods.DeleteLink(link))
	}
	if err != nil {
		return err
	}
	return errors.Join(pods.DeleteShapers(flags.LeaseDir), ipam.Remove(flags.LeaseDir))
}

// cniFault is a fault of the CNI files, as opposed to one that they wait for.
type cniFault struct {
	error
}

func (f cniFault) Unwrap() error { return f.error }

// cniWorker marks the error of the CNI files' reconciler as a cniFault.
type cniWorker struct {
	keep.Worker
}

func (w cniWorker) State() (warnings []string, err error) {
	warnings, err = w.Worker.State()
	if err != nil {
		err = cniFault{err}
	}
	return warnings, err
}
