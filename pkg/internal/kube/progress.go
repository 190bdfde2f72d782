package kube

import (
	"sync"
	"time"
)

// longestGap is how long a watch may be closed before its objects are listed anew. A resumed
// watch replays what it has missed, but nothing tells when it has caught up.
const longestGap = time.Second

// progress says whether a sink has all that the API server has sent. The nil progress tracks nothing.
type progress struct {
	mu sync.Mutex
	// listed is true once the sink has the list that the watch goes on from.
	listed   bool
	watching bool
	// since is when the sink last got a list, or its watch was closed.
	since time.Time
}

func (p *progress) update(change func()) {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	change()
}

func (p *progress) listArrived() {
	p.update(func() {
		p.listed = true
		p.since = time.Now()
	})
}

// watchOpened takes whether the watch begins with a list of its own.
func (p *progress) watchOpened(withList bool) {
	p.update(func() {
		p.watching = true
		p.listed = p.listed && !withList
	})
}

func (p *progress) watchClosed() {
	p.update(func() {
		p.watching = false
		p.since = time.Now()
	})
}

// needsList reports whether the watch has been closed for too long to resume it.
func (p *progress) needsList() (needed bool) {
	p.update(func() { needed = time.Since(p.since) > longestGap })
	return needed
}

func (p *progress) current() (current bool) {
	p.update(func() { current = p.listed && p.watching })
	return current
}
