package lab

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"strconv"
	"strings"
	"time"
)

// T is the part of testing.TB that the lab needs.
type T interface {
	Helper()
	Logf(format string, args ...any)
	Errorf(format string, args ...any)
	Fatalf(format string, args ...any)
	Cleanup(func())
	Failed() bool
}

// Patience is how long a condition may take. It is less than the time between
// the agent's full checks, so what passes was repaired on an event.
func Patience() time.Duration {
	if Slow() {
		return 3 * time.Minute
	}
	return 40 * time.Second
}

// Slow reports whether the processor is emulated.
func Slow() bool { return os.Getenv(envSlow) != "" }

// Eventually waits until check returns nil.
func Eventually(t T, what string, check func() error) {
	t.Helper()
	deadline := time.Now().Add(Patience())
	for pause := time.Millisecond; ; pause = min(2*pause, Patience()/400) {
		err := check()
		if err == nil {
			return
		}
		if time.Now().After(deadline) {
			t.Fatalf("waited in vain until %s: %v", what, err)
		}
		time.Sleep(pause)
	}
}

// Receive waits for the next value from a channel, or for it to be closed.
func Receive[V any](t T, what string, from <-chan V) (value V) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(Patience()):
		t.Fatalf("waited in vain until %s", what)
	}
	return value
}

// Context returns a context for one request, which ends when Patience does.
func Context(t T) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), Patience())
	t.Cleanup(cancel)
	return ctx
}

// Accept waits for the next connection to a TCP or unix listener.
func Accept(listener net.Listener) (net.Conn, error) {
	if err := listener.(interface{ SetDeadline(time.Time) error }).SetDeadline(time.Now().Add(Patience())); err != nil {
		return nil, err
	}
	return listener.Accept()
}

// Expect returns an error with the given text unless ok.
func Expect(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}

// Holds returns an error unless text holds all of parts.
func Holds(text string, parts ...string) error {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return fmt.Errorf("%q is missing from %q", part, text[max(0, len(text)-2000):])
		}
	}
	return nil
}

// Must ends the test on an error.
func Must(t T, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// envSeed holds a seed, or "random".
const envSeed = "PLAIT_LAB_SEED"

// Random returns a seeded source, and logs the seed.
func Random(t T) *rand.Rand {
	t.Helper()
	seed := uint64(1)
	if text := os.Getenv(envSeed); text == "random" {
		seed = rand.Uint64()
	} else if text != "" {
		var err error
		seed, err = strconv.ParseUint(text, 10, 64)
		Must(t, err)
	}
	t.Logf("%s=%d", envSeed, seed)
	return rand.New(rand.NewPCG(seed, 0))
}
