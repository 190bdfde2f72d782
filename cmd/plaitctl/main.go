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
	status := cli.Main(ctx, os.Args)
	stop()
	os.Exit(status)
}
