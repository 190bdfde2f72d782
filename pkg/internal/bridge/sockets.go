package bridge

import (
	"context"

	"github.com/fsnotify/fsnotify"
)

// watchSockets has the sessions dial as soon as a daemon makes a socket, until ctx ends.
// Each moment until the flows are back after a restart of the switch is an outage.
func (b *Bridge) watchSockets(ctx context.Context) {
	// Without a watch, as when the folder is not there yet, the sessions still dial by themselves.
	watcher, err := fsnotify.NewWatcher()
	if err != nil {
		return
	}
	defer watcher.Close()
	if err := watcher.Add(b.runDir); err != nil {
		return
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-watcher.Errors:
		case event := <-watcher.Events:
			if event.Has(fsnotify.Create) {
				b.database.dialSoon()
				b.openflow.dialSoon()
			}
		}
	}
}
