//go:build !linux

package inspect

import "context"

// OnNode reports whether this machine has signs of Plait.
func OnNode() bool { return false }

// Run answers a request about this machine.
func Run(context.Context, Request) Reply {
	return Reply{Error: "this machine is not a node, and no kubeconfig leads to a cluster; give --kubeconfig"}
}
