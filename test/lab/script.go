package lab

import (
	"fmt"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
)

// Script is a T for programs that are not tests.
type Script struct {
	failed   atomic.Bool
	mu       sync.Mutex
	cleanups []func()
}

// Run calls f, cleans up, and returns an exit status.
func (s *Script) Run(f func()) int {
	var worker sync.WaitGroup
	worker.Go(f)
	worker.Wait()
	for _, cleanup := range slices.Backward(s.cleanups) {
		cleanup()
	}
	if s.cleanups = nil; s.Failed() {
		return 1
	}
	return 0
}

// Helper does nothing.
func (*Script) Helper() {}

// Logf prints a line.
func (*Script) Logf(format string, args ...any) { fmt.Fprintf(os.Stderr, format+"\n", args...) }

// Errorf prints a line, and makes the script fail.
func (s *Script) Errorf(format string, args ...any) {
	s.failed.Store(true)
	s.Logf(format, args...)
}

// Fatalf is Errorf, and ends the function that Run called.
func (s *Script) Fatalf(format string, args ...any) {
	s.Errorf(format, args...)
	runtime.Goexit()
}

// Failed reports whether the script has failed.
func (s *Script) Failed() bool { return s.failed.Load() }

// Cleanup adds a function to call at the end.
func (s *Script) Cleanup(f func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.cleanups = append(s.cleanups, f)
}
