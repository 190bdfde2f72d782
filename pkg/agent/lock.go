package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
)

const lockName = "plaitd.lock"

var errLocked = errors.New("another plaitd is running on this node")

// lock makes this process the node's only agent, until unlock or its death.
func lock(runDir string) (unlock func(), err error) {
	path := filepath.Join(runDir, lockName)
	f, err := openLock(path)
	if errors.Is(err, fs.ErrPermission) {
		return nil, fmt.Errorf("plaitd must run as root: %w", err)
	}
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		_ = f.Close()
		if !errors.Is(err, unix.EWOULDBLOCK) {
			return nil, fmt.Errorf("lock %s: %w", path, err)
		}
		holder, _ := os.ReadFile(path)
		return nil, fmt.Errorf("%w: process %.10s holds %s", errLocked, holder, path)
	}
	if f.Truncate(0) == nil {
		_, _ = f.WriteString(strconv.Itoa(os.Getpid())) // only for the message above
	}
	return func() { _ = f.Close() }, nil
}

func openLock(path string) (*os.File, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	return os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o600)
}
