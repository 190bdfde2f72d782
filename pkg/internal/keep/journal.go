// Package keep holds things as they are wanted. It tells a repair from a wanted
// change, and gives way to a program that keeps undoing its work.
package keep

import (
	"slices"
	"strings"
	"sync"
	"time"
)

// The same repair this often within the window is a fight.
const (
	fightRepairs = 5
	fightWindow  = 10 * time.Second
	shortestHold = time.Second
	longestHold  = 30 * time.Second
)

// Repair is a change that put back what something else had changed.
type Repair struct {
	Subject string
	Changes []string
	// Hold is set in a fight. It is how long the subject will be left alone.
	Hold time.Duration
}

// Journal records repairs, and says when the next may be made.
type Journal struct {
	report func(Repair)

	mu       sync.Mutex
	paused   time.Time
	count    int
	subjects map[string]*history
	// switchDown is true from the end of a connection to the switch until its flows are right again.
	// restarts counts those spells.
	switchDown bool
	restarts   int
	// triggers has one for each reconciler.
	triggers []func()
}

// history is the recent repairs of one subject.
type history struct {
	// repairs has the times at which each was made, by its text.
	repairs map[string][]time.Time
	// hold is how long the subject is left alone in a fight, and until is when that ends.
	hold  time.Duration
	until time.Time
}

// NewJournal returns a journal that passes each repair to report.
func NewJournal(report func(Repair)) *Journal {
	return &Journal{report: report, subjects: map[string]*history{}}
}

// Record notes a repair. The same changes again and again make a fight, so each must name what it undid.
func (j *Journal) Record(subject string, changes []string) {
	hold := j.record(subject, strings.Join(Abridge(changes), "\n"), time.Now())
	j.report(Repair{Subject: subject, Changes: changes, Hold: hold})
}

func (j *Journal) record(subject, repair string, now time.Time) time.Duration {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.count++
	h := j.subjects[subject]
	if h == nil {
		h = &history{repairs: map[string][]time.Time{}}
		j.subjects[subject] = h
	}
	h.forget(now.Add(-fightWindow - h.hold))
	if h.add(repair, now) {
		h.hold = min(max(2*h.hold, shortestHold), longestHold)
	} else {
		h.hold = 0
	}
	h.until = now.Add(h.hold)
	return h.hold
}

// forget drops the repairs from before a time.
func (h *history) forget(before time.Time) {
	for repair, times := range h.repairs {
		times = slices.DeleteFunc(times, before.After)
		if len(times) == 0 {
			delete(h.repairs, repair)
		} else {
			h.repairs[repair] = times
		}
	}
}

// add notes a repair, and reports whether it begins or continues a fight.
func (h *history) add(repair string, now time.Time) (fight bool) {
	enough := fightRepairs
	if h.hold > 0 {
		enough = 2 // in a fight, one repetition shows that it goes on
	}
	h.repairs[repair] = append(h.repairs[repair], now)
	return len(h.repairs[repair]) >= enough
}

// Wait returns how long a subject must still be left alone.
func (j *Journal) Wait(subject string) time.Duration {
	j.mu.Lock()
	defer j.mu.Unlock()
	wait := time.Until(j.paused)
	if h := j.subjects[subject]; h != nil {
		wait = max(wait, time.Until(h.until))
	}
	return max(wait, 0)
}

// Pause suspends all repair for a time. It takes the place of an earlier pause.
func (j *Journal) Pause(d time.Duration) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.paused = time.Now().Add(d)
	j.triggerAll()
}

// SetSwitchDown says whether the switch is restarting. What that undoes is no other program's doing.
func (j *Journal) SetSwitchDown(down bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if down == j.switchDown {
		return
	}
	j.switchDown = down
	if !down {
		j.restarts++
		j.triggerAll()
	}
}

func (j *Journal) switchState() (restarts int, down bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.restarts, j.switchDown
}

func (j *Journal) triggerAll() {
	for _, trigger := range j.triggers {
		trigger()
	}
}

func (j *Journal) subscribe(trigger func()) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.triggers = append(j.triggers, trigger)
}

// Summary is the state of a journal.
type Summary struct {
	Repairs int
	// PausedUntil is zero unless repair is paused.
	PausedUntil time.Time
	// Fights names the subjects that are being left alone for that reason.
	Fights []string
}

// Summary returns the journal's state.
func (j *Journal) Summary() Summary {
	j.mu.Lock()
	defer j.mu.Unlock()
	s := Summary{Repairs: j.count}
	if time.Now().Before(j.paused) {
		s.PausedUntil = j.paused
	}
	for subject, h := range j.subjects {
		if h.hold > 0 && time.Since(h.until) < fightWindow {
			s.Fights = append(s.Fights, subject)
		}
	}
	slices.Sort(s.Fights)
	return s
}
