//go:build !linux

package inspect

import (
	"context"
	"errors"
	"io"
)

var errNoNode = errors.New("this machine is not a node, and no kubeconfig leads to a cluster; give --kubeconfig")

// OnNode reports whether this machine has signs of Plait.
func OnNode() bool { return false }

// Run answers a request about this machine.
func Run(context.Context, Request) Reply { return Reply{Error: errNoNode.Error()} }

// Stream answers a request about this machine whose output goes on until ctx ends.
func Stream(context.Context, Request, io.Writer) error { return errNoNode }
