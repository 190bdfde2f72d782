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

	"github.com/plait-net/plait/pkg/internal/beat"
)

const (
	// debounce is how long a file must stay unchanged before it is read: one that is being
	// rewritten in place may be valid YAML when only half of it is there.
	debounce = 100 * time.Millisecond
	// pollInterval catches what no event announces, such as a change behind a symbolic link.
	pollInterval = 2 * time.Second
	// configMapLink is the symbolic link that the kubelet replaces to update a mounted ConfigMap.
	configMapLink = "..data"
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
	// Without a watch these stay nil, and polling still works.
	var events <-chan fsnotify.Event
	var watchErrors <-chan error
	// The directory is watched because editors and ConfigMaps replace the file.
	if watcher, err := watchDir(filepath.Dir(path)); err == nil {
		defer watcher.Close()
		events = watcher.Events
		watchErrors = watcher.Errors
	}

	var last string
	nextRead := time.NewTimer(0)
	defer nextRead.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case err := <-watchErrors:
			if errors.Is(err, fsnotify.ErrEventOverflow) {
				nextRead.Reset(debounce)
			}
		case event := <-events:
			name := filepath.Base(event.Name)
			if name == filepath.Base(path) || name == configMapLink {
				nextRead.Reset(debounce)
			}
		case <-nextRead.C:
			data, err := Read(path)
			current := fingerprint(data, err)
			if current != last {
				last = current
				changed(data, err)
			}
			nextRead.Reset(beat.Until(pollInterval))
		}
	}
}

func watchDir(dir string) (*fsnotify.Watcher, error) {
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return nil, err
	}
	if err := watcher.Add(dir); err != nil {
		_ = watcher.Close()
		return nil, err
	}
	return watcher, nil
}
