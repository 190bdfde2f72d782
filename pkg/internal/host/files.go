package host

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/plait-net/plait/pkg/internal/atomicfile"
	"github.com/plait-net/plait/pkg/internal/keep"
)

const dirMode fs.FileMode = 0o755

// keepFile gives a file its content and mode, and reports whether it had to. The
// new file is renamed into place from the same directory: runtimes notice nothing
// else, and a running program cannot be overwritten.
func keepFile(path string, content io.ReadSeeker, mode fs.FileMode, out *keep.Outcome) (written bool, err error) {
	if fileMatches(path, content, mode) {
		return false, nil
	}
	if err := replaceFile(path, content, mode, nil); err != nil {
		return false, fmt.Errorf("write %s: %w", path, err)
	}
	out.Changed("wrote %s", path)
	return true, nil
}

// fileMatches reports whether a file has the given content and mode.
func fileMatches(path string, content io.Reader, mode fs.FileMode) bool {
	info, err := os.Stat(path)
	if err != nil || info.Mode() != mode {
		return false
	}
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	// A plugin takes many megabytes, and a drop-in a few bytes.
	const largestChunk = 32 << 10
	return sameContent(file, content, min(info.Size()+1, largestChunk))
}

func sameContent(have, want io.Reader, chunkSize int64) bool {
	haveChunk := make([]byte, chunkSize)
	wantChunk := make([]byte, chunkSize)
	for {
		haveLength, _ := io.ReadFull(have, haveChunk)
		wantLength, err := io.ReadFull(want, wantChunk)
		if !bytes.Equal(haveChunk[:haveLength], wantChunk[:wantLength]) {
			return false
		}
		if err != nil {
			return true // that was the last chunk
		}
	}
}

// replaceFile writes a file in one step, and makes its directory if need be. For lastCheck, see atomicfile.Replace.
func replaceFile(path string, content io.ReadSeeker, mode fs.FileMode, lastCheck func() error) error {
	if _, err := content.Seek(0, io.SeekStart); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), dirMode); err != nil {
		return err
	}
	return atomicfile.Replace(path, content, mode, lastCheck)
}

// removeFile deletes a file with the temporary ones that a crash may have left, and reports whether it was there.
func removeFile(path string) (bool, error) {
	atomicfile.RemoveLeftovers(path)
	err := os.Remove(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil, err
}
