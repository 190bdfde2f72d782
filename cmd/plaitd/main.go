// Command plaitd is the node agent of the Plait pod network.
package main

import (
	"context"
	"os"
	"os/signal"
	"syscall"

	"github.com/plait-net/plait/pkg/agent"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	status := agent.Main(ctx, os.Args[1:])
	stop()
	os.Exit(status)
}
