// Command plait-cni is the CNI plugin of the Plait pod network.
package main

import (
	"runtime"

	"github.com/plait-net/plait/pkg/cni"
)

// The main thread stands for the process in /proc, so it must never enter a pod's namespace.
func init() { runtime.LockOSThread() }

func main() { cni.Main() }
