package flannel

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"

	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// pluginType is the name of flannel's CNI plugin.
const pluginType = "flannel"

// Clean removes flannel's CNI configurations, links and firewall rules from a node with the given subnets.
// Each step finds its work by itself, so a later call finishes one that was cut short.
func Clean(subnets []netip.Prefix, confDir string, out *keep.Outcome) error {
	// The configurations go first, since each new pod would bring the bridge back.
	if err := removeConfs(confDir, out); err != nil {
		return err
	}
	if err := removeLinks(subnets, out); err != nil {
		return err
	}
	if err := removeIPTablesRules(out); err != nil {
		return err
	}
	return removeNFTables(out)
}

func removeConfs(dir string, out *keep.Outcome) error {
	for _, path := range host.ConfsOf(dir, pluginType) {
		if err := os.Remove(path); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("delete flannel's CNI configuration: %w", err)
		}
		out.Changed("deleted flannel's CNI configuration %s", path)
	}
	return nil
}
