package cli

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

func (o *options) pauseCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "pause DURATION",
		Short: "Suspend repair on a node, to change things by hand",
		Example: examples(
			"plaitctl pause 10m",
			"plaitctl pause 0    # go on at once",
		),
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			duration, err := time.ParseDuration(args[0])
			if err != nil {
				return fmt.Errorf("%q is not a duration such as 10m", args[0])
			}
			reply, err := o.askTarget(cmd.Context(), inspect.Request{Operation: inspect.OpPause, Pause: duration})
			if err != nil {
				return err
			}
			return o.emit(reply.Status, func() { o.printPause(reply.Status) })
		},
	}
}

func (o *options) printPause(s api.Status) {
	if s.PausedUntil.IsZero() {
		o.out.line(none, "repair goes on on %s", s.Node)
		return
	}
	o.out.line(none, "repair is paused on %s until %s", s.Node, s.PausedUntil.Format(time.RFC3339))
}
