package ipam

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// probeName is the file that CheckStorage writes to try the disk.
const probeName = ".probe"

// CheckStorage returns an error if no lease can be written. The text stays the same while the cause does.
//
// It only asks the kernel for permission, which finds a read-only directory. A full or broken
// disk shows in a write alone, so after a lease has failed it writes a file, until that succeeds.
func (s *Store) CheckStorage() error {
	err := checkWritable(s.dir)
	if err == nil && s.writeFailed.Load() {
		err = s.probe()
		s.writeFailed.Store(err != nil)
	}
	if err == nil {
		return nil
	}
	var pathErr *fs.PathError
	if errors.As(err, &pathErr) {
		err = pathErr.Err
	}
	return fmt.Errorf("cannot write leases in %s: %w", s.dir, err)
}

// checkWritable checks that files can be made in dir or, if it does not exist yet, that it can be made.
func checkWritable(dir string) error {
	// The trailing slash makes the call fail on anything but a directory.
	err := unix.Access(dir+"/", unix.W_OK|unix.X_OK)
	parent := filepath.Dir(dir)
	if errors.Is(err, fs.ErrNotExist) && parent != dir {
		return checkWritable(parent)
	}
	return err
}

// probe writes a file through to the disk, and removes it.
func (s *Store) probe() error {
	if err := os.MkdirAll(s.dir, dirMode); err != nil {
		return err
	}
	path := filepath.Join(s.dir, probeName)
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC|os.O_SYNC, fileMode)
	if err != nil {
		return err
	}
	defer os.Remove(path)
	defer file.Close()
	_, err = file.WriteString("probe")
	return err
}
