package feature

import "github.com/plait-net/plait/pkg/internal/host"

// HostWatch passes the changes that one netlink socket hears on to every feature.
type HostWatch struct {
	// Routes has Plait's routes. The socket passes on others' only if they touch these.
	Routes host.Routes

	subscribers []func(host.Change)
}

// Subscribe has changed, which must not block, called for each change of the given kinds. It is for a Kind's New.
func (w *HostWatch) Subscribe(kinds host.Change, changed func()) {
	w.subscribers = append(w.subscribers, func(change host.Change) {
		if change&kinds != 0 {
			changed()
		}
	})
}

// Notify takes a change from the socket.
func (w *HostWatch) Notify(change host.Change) {
	for _, subscriber := range w.subscribers {
		subscriber(change)
	}
}
