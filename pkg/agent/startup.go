package agent

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/yamlfile"
)

// noArguments refuses arguments, and recognises one that was meant as the value of a flag that takes none.
func noArguments(commandLine []string) cobra.PositionalArgs {
	return func(command *cobra.Command, args []string) error {
		for i := 1; i < len(commandLine); i++ {
			name, isFlag := strings.CutPrefix(commandLine[i-1], "--")
			flag := command.Flags().Lookup(name)
			isSwitch := isFlag && flag != nil && flag.NoOptDefVal != ""
			value, isBoolean := booleans[strings.ToLower(commandLine[i])]
			if isSwitch && isBoolean && slices.Contains(args, commandLine[i]) {
				return fmt.Errorf("--%s takes its value after an equals sign; write --%[1]s=%t", name, value)
			}
		}
		if len(args) > 0 && command.HasParent() {
			return fmt.Errorf("%q needs a flag before it, such as --config or --nodes-file", args[0])
		}
		return cobra.NoArgs(command, args)
	}
}

var booleans = map[string]bool{
	"true": true, "yes": true, "on": true, "1": true,
	"false": false, "no": false, "off": false, "0": false,
}

// refuseHarmfulFlags returns an error for a flag that would break the node. The first release
// took such flags, so a node that already runs with one keeps running, with a warning.
func refuseHarmfulFlags(ctx context.Context, flags *config.Flags, log *zap.Logger) error {
	flags.BridgeHasPort = func(port int) bool { return bridge.HasTunnelPort(ctx, flags.OVSRunDir, port) }
	const inUse = "this node already runs with a flag that a new one would refuse"
	if tolerated, err := flags.PortFault(); err != nil {
		if !tolerated {
			return err
		}
		log.Warn(inUse, zap.Error(err))
	}
	if err := host.CheckConfName(flags.CNIConf); err != nil {
		if !host.IsOwnConf(flags.CNIConf) {
			return err
		}
		log.Warn(inUse, zap.Error(err))
	}
	return nil
}

// adoptSpelling gives this node its name as the nodes file spells it, since its peers know it by that.
func adoptSpelling(flags *config.Flags) {
	if flags.NodesFile == "" {
		return
	}
	// The overlay reports a file that cannot be read.
	if data, err := yamlfile.Read(flags.NodesFile); err == nil {
		flags.NodeName = cluster.SpellingInFile(data, flags.NodeName)
	}
}
