// Package agent is plaitd, the program that keeps one node's part of the overlay.
// It only wires the engine to the features.
package agent

import (
	"context"
	"fmt"
	"os"

	"github.com/go-logr/zapr"
	"github.com/spf13/cobra"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"k8s.io/klog/v2"

	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/version"
)

const (
	exitFailure = 1
	exitUsage   = 2
)

// Main runs plaitd with the given arguments until ctx ends, and returns its exit status.
func Main(ctx context.Context, args []string) int {
	var flags config.Flags
	level := zap.NewAtomicLevel()
	log := newLogger(level)
	status := exitUsage // until the command line has been understood
	root := &cobra.Command{
		Use:   "plaitd",
		Short: "The node agent of the Plait pod network",
		Example: "  plaitd --node-name worker-1 --kubeconfig /etc/plait/kubeconfig\n" +
			"  plaitd --node-name east --nodes-file /etc/plait/nodes.yaml --tunnel geneve",
		Version:           version.String(),
		Args:              noArguments(args),
		SilenceUsage:      true,
		SilenceErrors:     true,
		CompletionOptions: cobra.CompletionOptions{DisableDefaultCmd: true},
		RunE: func(*cobra.Command, []string) error {
			if err := flags.Complete(); err != nil {
				return err
			}
			if err := refuseHarmfulFlags(ctx, &flags, log); err != nil {
				return err
			}
			adoptSpelling(&flags)
			status = exitFailure
			return run(ctx, &flags, log, level)
		},
	}
	flags.Register(root.Flags())
	flags.RegisterShared(root.PersistentFlags())

	check := newCheckCommand(&flags, func() { status = exitFailure })
	check.Args = noArguments(args)
	check.Flags().AddFlagSet(root.Flags())
	root.AddCommand(check)

	var stay bool
	remove := &cobra.Command{
		Use:   "uninstall",
		Short: "Remove all that Plait put on this node, its pods' interfaces included",
		Args:  cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			if err := flags.Complete(); err != nil {
				return err
			}
			status = exitFailure
			return uninstall(ctx, &flags, log, stay)
		},
	}
	remove.Flags().BoolVar(&stay, "stay", false,
		"wait for the agent to stop, and stay running afterwards, as a DaemonSet's pod must")
	// It takes the agent's whole command line, so that a package can pass on a service's flags.
	remove.Flags().AddFlagSet(root.Flags())
	root.AddCommand(remove)

	root.SetArgs(args)
	if err := root.Execute(); err != nil {
		fmt.Fprintln(os.Stderr, "plaitd:", err)
		return status
	}
	return 0
}

func newLogger(level zap.AtomicLevel) *zap.Logger {
	format := zap.NewProductionEncoderConfig()
	format.EncodeTime = zapcore.ISO8601TimeEncoder
	format.EncodeDuration = zapcore.StringDurationEncoder
	log := zap.New(zapcore.NewCore(zapcore.NewConsoleEncoder(format), zapcore.Lock(os.Stderr), level))
	klog.SetLogger(zapr.NewLogger(log.Named("client-go")))
	return log
}
