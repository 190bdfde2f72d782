package cli

import (
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/internal/hook"
)

// hookCommand is what the pods of the chart's hooks run.
func (o *options) hookCommand() *cobra.Command {
	var (
		server   string
		port     uint16
		patience time.Duration
		release  hook.Release
	)
	root := &cobra.Command{Use: "hook", Hidden: true}
	flags := root.PersistentFlags()
	flags.StringVar(&server, "api-server", "", "`URL` of the API server, in place of the usual one")
	flags.Uint16Var(&port, "port", 0, "TCP port of the test's pods")
	flags.DurationVar(&patience, "patience", time.Minute, "how long to wait while no node makes progress")
	flags.StringVar(&release.Name, "release", "plait", "`name` of the Helm release")
	flags.IntVar(&release.Revision, "revision", 1, "revision of the Helm release")
	flags.BoolVar(&release.HelmOnly, "helm-only", false, "refuse to uninstall agents that Helm did not install")

	root.AddCommand(&cobra.Command{
		Use:   "test",
		Short: "Check that the agents are ready, and that the test's pods reach each other",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			client, err := hook.Connect(o.namespace, server)
			if err != nil {
				return err
			}
			return hook.Verify(cmd.Context(), client, port, patience, os.Stdout)
		},
	}, &cobra.Command{
		Use:   "echo",
		Short: "Be one of the test's pods",
		Args:  cobra.NoArgs,
		RunE:  func(*cobra.Command, []string) error { return hook.ServeEcho(port) },
	}, &cobra.Command{
		Use:   "uninstall",
		Short: "Stop the agents, and wait until their nodes are clean",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			client, err := hook.Connect(o.namespace, server)
			if err != nil {
				return err
			}
			return hook.Uninstall(cmd.Context(), client, release, patience, os.Stdout)
		},
	})
	return root
}
