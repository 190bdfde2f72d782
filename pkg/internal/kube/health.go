package kube

import (
	"cmp"
	"sync"
	"time"
)

// longestGap is how long a watch may be closed and still go on without a check.
// A resumed watch replays what it has missed, but nothing tells when it has caught up.
const longestGap = time.Second

// longestReplay is the most time that a watch gets to catch up, if it has opened late after its list.
const longestReplay = 10 * time.Second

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
	// failed is true if a request has failed since the last list or watch that did not, or a replay was cut short.
	failed bool
	// onlyListed is true if no watch has been open since the sink got its list.
	onlyListed bool
	// replayingUntil is when a watch that opened late has had its time to catch up.
	replayingUntil time.Time
}

func (h *health) locked(do func()) {
	h.mu.Lock()
	defer h.mu.Unlock()
	do()
}

func (h *health) setRequestErr(err error) {
	h.locked(func() {
		h.requestErr = err
		h.failed = h.failed || err != nil
	})
}

func (h *health) setContentErr(err error) { h.locked(func() { h.contentErr = err }) }

func (h *health) listArrived() {
	h.locked(func() {
		h.listed = true
		h.onlyListed = !h.watching // with WatchList, the list arrives within an open watch
		h.replayingUntil = time.Time{}
		h.failed = false
		h.since = time.Now()
	})
}

// watchOpened takes whether the watch begins with a list of its own.
func (h *health) watchOpened(withList bool) {
	h.locked(func() {
		h.watching = true
		h.onlyListed = false
		h.failed = false
		h.listed = h.listed && !withList
	})
}

func (h *health) watchClosed() {
	h.locked(func() {
		h.watching = false
		h.failed = h.failed || h.replaying()
		h.since = time.Now()
	})
}

// hadGap reports whether the watch has been closed for more than longestGap, or the server was out of reach meanwhile.
func (h *health) hadGap() (gap bool) {
	h.locked(func() { gap = h.failed || time.Since(h.since) > longestGap })
	return gap
}

// followsList reports whether a watch that opens now comes straight after a list, with no failure between the two.
func (h *health) followsList() (follows bool) {
	h.locked(func() { follows = h.onlyListed && !h.failed })
	return follows
}

// beginReplay gives a watch as long to catch up as it has come late. Meanwhile the sink is not current.
func (h *health) beginReplay() {
	h.locked(func() {
		late := time.Since(h.since)
		h.replayingUntil = time.Now().Add(min(late, longestReplay))
	})
}

// replaying needs the lock to be held.
func (h *health) replaying() bool { return time.Now().Before(h.replayingUntil) }

// current reports whether the sink has all that the API server has sent, as far as can be told.
func (h *health) current() (current bool) {
	h.locked(func() { current = h.listed && h.watching && !h.replaying() && h.contentErr == nil })
	return current
}

// trouble returns why the watch is failing, or nil.
func (h *health) trouble() (err error) {
	h.locked(func() { err = cmp.Or(h.requestErr, h.contentErr) })
	return err
}
