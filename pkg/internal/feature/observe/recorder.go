package observe

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/server"
)

const (
	mostWatchers = 32
	// watcherQueue is how many lines may wait for one watcher.
	watcherQueue = 2048
	// repeatTime is how long after an event a like one counts as its repeat.
	repeatTime = 10 * time.Second
	// mostRepeats bounds the events whose repeats are recognised.
	mostRepeats = 8192
)

// recorder passes events to the history and to the watchers. None of its methods waits for a watcher.
type recorder struct {
	node    string
	changed func()

	mu sync.Mutex
	// history is nil while none is kept.
	history  *history
	watchers map[*watcher]bool
	// repeats has the events that the watchers were told of lately.
	repeats map[likeness]*repeat
	// outages says why some packets cannot be seen at present.
	outages map[string]error
}

// repeat is the drops since a like one was last told of. Without any, the count of its event is 0.
type repeat struct {
	event  api.Event
	seenAt time.Time
}

type watcher struct {
	onlyDrops bool
	lines     chan api.Sighting
	// missed counts the lines for which the queue had no room.
	missed atomic.Uint64
}

// newRecorder takes what it calls when wanted may have another result.
func newRecorder(node string, changed func()) *recorder {
	return &recorder{
		node:     node,
		changed:  changed,
		watchers: map[*watcher]bool{},
		repeats:  map[likeness]*repeat{},
		outages:  map[string]error{},
	}
}

func (r *recorder) keepHistory(keep bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case !keep:
		r.history = nil
	case r.history == nil:
		r.history = newHistory()
	}
}

// setOutage takes what cannot be seen, and why, or nil once it can. Watchers hear of it when it begins, or when they open.
func (r *recorder) setOutage(what string, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err == nil {
		delete(r.outages, what)
		return
	}
	begins := r.outages[what] == nil
	r.outages[what] = err
	if begins {
		r.tell(r.outageLine(what))
	}
}

func (r *recorder) outageLine(what string) api.Sighting {
	cause := fmt.Sprintf("the agent cannot see %s: %v", what, r.outages[what])
	return api.Sighting{Gap: &api.Gap{Time: time.Now(), Node: r.node, Cause: cause}}
}

// wanted returns what the history and the watchers need.
func (r *recorder) wanted() detail {
	r.mu.Lock()
	defer r.mu.Unlock()
	wanted := noCopies
	if r.history != nil {
		wanted = pastDrops
	}
	for w := range r.watchers {
		wanted = max(wanted, w.needs())
	}
	return wanted
}

func (w *watcher) needs() detail {
	if w.onlyDrops {
		return liveDrops
	}
	return liveConnections
}

func (r *recorder) watcherCount() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.watchers)
}

// open returns the past that a request asks for. If that follows, it also returns a watcher, which must be closed.
func (r *recorder) open(request api.WatchRequest) (past []api.Sighting, w *watcher, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if request.Follow {
		if len(r.watchers) >= mostWatchers {
			return nil, nil, server.Errorf(api.CodeUnavailable, "the agent serves at most %d watches at a time", mostWatchers)
		}
		// The new watcher has not been told of anything, and must not get what the past has counted.
		r.flushRepeats()
		clear(r.repeats)
		w = &watcher{onlyDrops: request.Dropped, lines: make(chan api.Sighting, watcherQueue)}
		r.watchers[w] = true
		r.changed()
	}
	if request.Since > 0 {
		past = r.past(time.Now().Add(-request.Since))
	}
	for what := range r.outages {
		past = append(past, r.outageLine(what))
	}
	return past, w, nil
}

func (r *recorder) past(start time.Time) (lines []api.Sighting) {
	var events []api.Event
	gaps := []api.Gap{{Time: time.Now(), Cause: "the setting dropHistory is false, so no drops were kept"}}
	if r.history != nil {
		events, gaps = r.history.since(start)
	}
	for _, gap := range gaps {
		gap.Node = r.node
		lines = append(lines, api.Sighting{Gap: &gap})
	}
	for i := range events {
		lines = append(lines, api.Sighting{Event: &events[i]})
	}
	return lines
}

func (r *recorder) close(w *watcher) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.watchers, w)
	r.changed()
}

// add tells the watchers of an event at once, unless it is a repeat. Those of a drop are summed up until the next tick.
func (r *recorder) add(event api.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.history != nil && isDrop(event) {
		r.history.add(event)
	}
	if len(r.watchers) == 0 {
		return
	}
	key := likenessOf(event)
	earlier := r.repeats[key]
	switch {
	case earlier == nil:
		r.tell(api.Sighting{Event: &event})
		if len(r.repeats) < mostRepeats {
			r.repeats[key] = &repeat{seenAt: event.Time}
		}
		return
	case !isDrop(event):
	case earlier.event.Count == 0:
		earlier.event = event
	default:
		earlier.event = sum(earlier.event, event)
	}
	earlier.seenAt = event.Time
}

func (r *recorder) addGap(gap api.Gap) {
	gap.Time = time.Now()
	gap.Node = r.node
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.history != nil {
		r.history.addGap(gap)
	}
	r.tell(api.Sighting{Gap: &gap})
}

func (r *recorder) tick() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.flushRepeats()
}

func (r *recorder) flushRepeats() {
	for key, earlier := range r.repeats {
		if event := earlier.event; event.Count > 0 {
			r.tell(api.Sighting{Event: &event})
			earlier.event = api.Event{}
		}
		if time.Since(earlier.seenAt) > repeatTime {
			delete(r.repeats, key)
		}
	}
}

func (r *recorder) tell(line api.Sighting) {
	for w := range r.watchers {
		if w.onlyDrops && line.Event != nil && !isDrop(*line.Event) {
			continue
		}
		select {
		case w.lines <- line:
		default:
			w.missed.Add(1)
		}
	}
}
