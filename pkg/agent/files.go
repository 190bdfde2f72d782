package agent

import (
	"os"
	"path/filepath"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/host"
)

func cniFiles(flags *config.Flags) host.CNI {
	// Without its own path the agent finds no plugin, and says so.
	executable, _ := os.Executable()
	return host.CNI{
		Plugin: filepath.Join(filepath.Dir(executable), host.PluginName), Stock: flags.StockPlugins,
		BinDir: flags.CNIBinDir, Conf: flags.CNIConf, Socket: socketPath(flags),
		InContainer: filepath.Clean(flags.HostRoot) != "/",
	}
}

func socketPath(flags *config.Flags) string {
	path, _ := filepath.Abs(filepath.Join(flags.RunDir, api.SocketName))
	return path
}
