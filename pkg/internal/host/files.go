package host

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"

	"github.com/plait-net/plait/pkg/internal/keep"
)

// keepFile gives a file its content and mode, and reports whether it had to. The
// new file is renamed into place from the same directory: runtimes notice nothing
// else, and a running program cannot be overwritten.
func keepFile(path string, content io.ReadSeeker, mode fs.FileMode, out *keep.Outcome) (written bool, err error) {
	if holds(path, content, mode) {
		return false, nil
	}
	if err := replaceFile(path, content, mode, nil); err != nil {
		return false, fmt.Errorf("write %s: %w", path, err)
	}
	out.Changed("wrote %s", path)
	return true, nil
}

func holds(path string, content io.Reader, mode fs.FileMode) bool {
	if info, err := os.Stat(path); err != nil || info.Mode() != mode {
		return false
	}
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	have, want := make([]byte, 32<<10), make([]byte, 32<<10)
	for {
		n, _ := io.ReadFull(f, have)
		m, err := io.ReadFull(content, want)
		if !bytes.Equal(have[:n], want[:m]) || err != nil {
			return bytes.Equal(have[:n], want[:m])
		}
	}
}

// replaceFile writes a file in one step. lastCheck, if given, runs just before that step, and prevents it by failing.
func replaceFile(path string, content io.ReadSeeker, mode fs.FileMode, lastCheck func() error) error {
	if _, err := content.Seek(0, io.SeekStart); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	f, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(mode))
	if err != nil {
		return err
	}
	defer func() { _ = f.Cleanup() }()
	if _, err := io.Copy(f, content); err != nil {
		return err
	}
	if lastCheck != nil {
		// The slow part comes first, so that little time is left between the check and the step.
		if err := f.Sync(); err != nil {
			return err
		}
		if err := lastCheck(); err != nil {
			return err
		}
	}
	return f.CloseAtomicallyReplace()
}

// removeFile deletes a file with the temporary ones that a crash may have left, and reports whether it was there.
func removeFile(path string) (bool, error) {
	leftovers, _ := filepath.Glob(filepath.Join(filepath.Dir(path), "."+filepath.Base(path)+"[0-9]*"))
	for _, leftover := range leftovers {
		_ = os.Remove(leftover)
	}
	err := os.Remove(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}
