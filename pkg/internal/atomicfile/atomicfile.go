// Package atomicfile replaces a file in one step, by renaming a temporary file in the same directory.
//
// Its errors name the directory and never the temporary file, whose name is random.
// So a lasting fault gives the same text each time, which the agent needs in order to log it.
package atomicfile

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"
)

// Write is like os.WriteFile: mode applies to a new file, and an existing one keeps its own.
func Write(path string, data []byte, mode fs.FileMode) error {
	err := renameio.WriteFile(path, data, mode, renameio.WithTempDir(filepath.Dir(path)))
	return withoutTemporaryName(path, err)
}

// Replace gives a file its content and exactly the given mode.
// If lastCheck is not nil, it runs just before the rename, and prevents that by failing.
func Replace(path string, content io.Reader, mode fs.FileMode, lastCheck func() error) error {
	err := replace(path, content, mode, lastCheck)
	return withoutTemporaryName(path, err)
}

func replace(path string, content io.Reader, mode fs.FileMode, lastCheck func() error) error {
	file, err := renameio.NewPendingFile(path, renameio.WithTempDir(filepath.Dir(path)), renameio.WithStaticPermissions(mode))
	if err != nil {
		return err
	}
	defer func() { _ = file.Cleanup() }()
	if _, err := io.Copy(file, content); err != nil {
		return err
	}
	if lastCheck != nil {
		// The slow part comes first, so that little time is left between the check and the rename.
		if err := file.Sync(); err != nil {
			return err
		}
		if err := lastCheck(); err != nil {
			return err
		}
	}
	return file.CloseAtomicallyReplace()
}

// RemoveLeftovers deletes the temporary files that a crash may have left beside path.
func RemoveLeftovers(path string) {
	leftovers, _ := filepath.Glob(temporaryPrefix(path) + "[0-9]*")
	for _, leftover := range leftovers {
		_ = os.Remove(leftover)
	}
}

// temporaryPrefix returns the path of a temporary file, without the random number at its end.
func temporaryPrefix(path string) string {
	return filepath.Join(filepath.Dir(path), "."+filepath.Base(path))
}

// withoutTemporaryName rewrites an error about the temporary file for path. Other errors pass unchanged.
func withoutTemporaryName(path string, err error) error {
	var linkErr *os.LinkError
	if errors.As(err, &linkErr) {
		return &fs.PathError{Op: "rename a temporary file to", Path: path, Err: linkErr.Err}
	}
	var pathErr *fs.PathError
	if errors.As(err, &pathErr) && strings.HasPrefix(pathErr.Path, temporaryPrefix(path)) {
		return &fs.PathError{Op: pathErr.Op + " a temporary file in", Path: filepath.Dir(path), Err: pathErr.Err}
	}
	return err
}
