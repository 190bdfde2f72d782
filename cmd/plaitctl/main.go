// Command plaitctl looks at the Plait pod network. Installed as kubectl-plait, it is a kubectl plugin.
package main

import (
	"context"
	"os"
	"os/signal"

	"github.com/plait-net/plait/pkg/cli"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	// A second Ctrl-C ends the process, even if it is stuck in a write.
	context.AfterFunc(ctx, stop)
	status := cli.Main(ctx, os.Args)
	stop()
	os.Exit(status)
}
