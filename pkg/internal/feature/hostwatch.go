package feature

import "github.com/plait-net/plait/pkg/internal/host"

// HostWatch passes the changes that one netlink socket hears on to every feature.
type HostWatch struct {
	// Routes has Plait's routes. The socket passes on others' only if they touch these.
	Routes host.Routes

	subscribers []func(change host.Change, podLink string)
}

// Subscribe has changed, which must not block, called for each change of the given kinds. It is for a Kind's New.
func (w *HostWatch) Subscribe(kinds host.Change, changed func()) {
	w.subscribers = append(w.subscribers, func(change host.Change, _ string) {
		if change&kinds != 0 {
			changed()
		}
	})
}

// SubscribePodLinks is Subscribe for the pods' links. changed gets the name of one, or "" if any may have changed.
func (w *HostWatch) SubscribePodLinks(changed func(link string)) {
	w.subscribers = append(w.subscribers, func(change host.Change, podLink string) {
		if change&host.ChangedPodLinks != 0 {
			changed(podLink)
		}
	})
}

// Notify takes a change from the socket.
func (w *HostWatch) Notify(change host.Change, podLink string) {
	for _, subscriber := range w.subscribers {
		subscriber(change, podLink)
	}
}
