package kube

import (
	"cmp"
	"sync"
	"time"
)

// longestGap is how long a watch may be closed before its objects are listed anew, if someone needs
// to know that they are current. A resumed watch replays what it has missed, but nothing tells when it has caught up.
const longestGap = time.Second

// health is how the watch of one collection stands.
type health struct {
	mu sync.Mutex
	// requestErr is from the last request. contentErr is about what came back, and lasts until the next good list.
	requestErr, contentErr error
	// listed is true once the sink has the list that the watch goes on from.
	listed   bool
	watching bool
	// since is when the sink last got a list, or its watch was closed.
	since time.Time
}

func (h *health) locked(do func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	do()
}

func (h *health) setRequestErr(err error) { h.locked(func() { h.requestErr = err }) }
func (h *health) setContentErr(err error) { h.locked(func() { h.contentErr = err }) }

func (h *health) listArrived() {
	h.locked(func() {
		h.listed = true
		h.since = time.Now()
	})
}

// watchOpened takes whether the watch begins with a list of its own.
func (h *health) watchOpened(withList bool) {
	h.locked(func() {
		h.watching = true
		h.listed = h.listed && !withList
	})
}

func (h *health) watchClosed() {
	h.locked(func() {
		h.watching = false
		h.since = time.Now()
	})
}

// closedTooLong reports whether the watch has been closed for more than longestGap.
func (h *health) closedTooLong() (tooLong bool) {
	h.locked(func() { tooLong = time.Since(h.since) > longestGap })
	return tooLong
}

// current reports whether the sink has all that the API server has sent.
func (h *health) current() (current bool) {
	h.locked(func() { current = h.listed && h.watching && h.contentErr == nil })
	return current
}

// trouble returns why the watch is failing, or nil.
func (h *health) trouble() (err error) {
	h.locked(func() { err = cmp.Or(h.requestErr, h.contentErr) })
	return err
}
