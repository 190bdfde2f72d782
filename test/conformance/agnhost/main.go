// Agnhost stands in for Kubernetes' test program of that name, where its image cannot be pulled.
// It has only the commands and flags that the conformance suite uses.
package main

import (
	"errors"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) == 0 {
		return errors.New("usage: agnhost connect|netexec|pause|porter|serve-hostname [FLAGS]")
	}
	switch args[0] {
	case "connect":
		return connect(args[1:])
	case "netexec":
		return netexec(args[1:])
	case "pause":
		return pause()
	case "porter":
		return porter()
	case "serve-hostname":
		return serveHostname(args[1:])
	default:
		return fmt.Errorf("the stand-in has no command %q", args[0])
	}
}

func pause() error {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGINT, syscall.SIGTERM)
	<-stop
	return nil
}
