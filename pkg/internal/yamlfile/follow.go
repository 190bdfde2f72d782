package yamlfile

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/fsnotify/fsnotify"
)

const (
	// quiet is how long a file must rest before it is read: one that is being
	// rewritten in place may be valid YAML when only half of it is there.
	quiet = 100 * time.Millisecond
	// poll catches what no event announces, such as a change behind a symbolic link.
	poll = 2 * time.Second
)

// Read returns the content of a regular file of at most MaxSize bytes.
func Read(path string) ([]byte, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, errors.Unwrap(err) // callers name the file
	}
	if !info.Mode().IsRegular() {
		return nil, errors.New("it is not a regular file")
	}
	if info.Size() > MaxSize {
		return nil, tooLarge(MaxSize)
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()

	// The buffer has room for the whole file, unless that has grown meanwhile.
	content := bytes.NewBuffer(make([]byte, 0, info.Size()+bytes.MinRead))
	_, err = content.ReadFrom(io.LimitReader(file, MaxSize+1))
	if content.Len() > MaxSize {
		return nil, tooLarge(MaxSize)
	}
	return content.Bytes(), err
}

// fingerprint identifies a result of Read, without keeping the content.
func fingerprint(data []byte, err error) string {
	return fmt.Sprintf("%x %v", sha256.Sum256(data), err)
}

// Follow passes what Read returns to changed: at once, and then each time it
// differs, until ctx ends.
func Follow(ctx context.Context, path string, changed func([]byte, error)) {
	var events <-chan fsnotify.Event
	var lost <-chan error
	// The directory is watched because editors and ConfigMaps replace the file.
	// Without a watch, polling still works.
	if watcher, err := fsnotify.NewWatcher(); err == nil {
		defer watcher.Close()
		if watcher.Add(filepath.Dir(path)) == nil {
			events, lost = watcher.Events, watcher.Errors
		}
	}
	var last string
	timer := time.NewTimer(0)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case err := <-lost:
			if errors.Is(err, fsnotify.ErrEventOverflow) {
				timer.Reset(quiet)
			}
		case event := <-events:
			if name := filepath.Base(event.Name); name == filepath.Base(path) || name == "..data" {
				timer.Reset(quiet)
			}
		case <-timer.C:
			data, err := Read(path)
			if sum := fingerprint(data, err); sum != last {
				last = sum
				changed(data, err)
			}
			timer.Reset(poll)
		}
	}
}
