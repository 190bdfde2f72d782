package cli

import (
	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

func (o *options) rotateKeyCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "rotate-key",
		Short: "Give a node a new WireGuard key",
		Long: `Give a node a new WireGuard key, and print the public one.

Packets to and from the node wait until its peers have learned the key. With a nodes
file, that is when you have put it into the node's publicKey on every node.`,
		Example: examples(
			"plaitctl rotate-key",
			"plaitctl rotate-key --node worker-1 -o json",
		),
		Args:              cobra.NoArgs,
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			reply, err := o.askTarget(cmd.Context(), inspect.Request{Operation: inspect.OpRotateKey})
			if err != nil {
				return err
			}
			return o.emit(reply.Key, func() {
				o.out.line(none, "%s has the new public key %s", reply.Key.Node, reply.Key.PublicKey)
			})
		},
	}
}
