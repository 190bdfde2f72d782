//go:build vm

// Package vm tests the image and the manifests under a real kubelet and containerd, on the kernel
// datapath of two Debian 13 guests in QEMU. run.sh prepares for it.
package vm

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/plait-net/plait/test/lab"
)

// patience is how long any one step may take. Emulation is slow, and more so on a busy machine.
const patience = 15 * time.Minute

func TestMain(m *testing.M) { os.Exit(lab.Main(lab.NoPrograms, m.Run)) }

// prepared returns the path of a file that run.sh has made.
func prepared(t *testing.T, name string) string {
	t.Helper()
	dir := os.Getenv("PLAIT_VM_DIR")
	if dir == "" {
		t.Fatal(`PLAIT_VM_DIR is not set; run these tests with "make test-vm"`)
	}
	return filepath.Join(dir, name)
}

// currentTest is the subtest that is running, which is the one that a failed script must end.
type currentTest struct{ *testing.T }

// A shell runs scripts somewhere: in a guest, in a pod's network, or beside the control plane.
type shell struct {
	t *currentTest
	// try returns a script's output, and an error if any of its commands fails.
	try func(script string) (string, error)
}

// run returns the output of a script that must succeed.
func (s shell) run(script string) string {
	s.t.Helper()
	out, err := s.try(script)
	lab.Must(s.t, err)
	return out
}

// wait runs a script until it succeeds with output that holds all of parts.
func (s shell) wait(script string, parts ...string) string {
	s.t.Helper()
	deadline := time.Now().Add(patience)
	for {
		out, err := s.try(script)
		if err == nil {
			err = lab.Holds(out, parts...)
		}
		if err == nil {
			return out
		}
		if time.Now().After(deadline) {
			s.t.Fatalf("waited in vain for %s: %v", script, err)
		}
		time.Sleep(2 * time.Second)
	}
}
