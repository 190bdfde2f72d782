package keep

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"time"

	"go.uber.org/zap"
)

// Outcome is what it took to make something as it is wanted.
type Outcome struct {
	// Changes describes what was changed.
	Changes []string
	// Warnings describes what is amiss, but is not ours to change.
	Warnings []string
	// Expected says that the changes are no repair, though the wish is an old one.
	Expected bool
}

// Changed adds to Changes.
func (o *Outcome) Changed(format string, args ...any) {
	o.Changes = append(o.Changes, fmt.Sprintf(format, args...))
}

// Warn adds to Warnings.
func (o *Outcome) Warn(format string, args ...any) {
	o.Warnings = append(o.Warnings, fmt.Sprintf(format, args...))
}

// ErrStale is returned by an apply that knows a new wish to be on its way.
var ErrStale = errors.New("the wish is out of date")

// ErrPending is the state of a duty that has made no attempt yet.
var ErrPending = errors.New("setting up")

// Crew is what duties share.
type Crew struct {
	Journal *Journal
	Log     *zap.Logger
	// Changed is called when a duty's State differs, or it has met a new wish. It must not block.
	Changed func()
}

// Duty keeps one subject equal to a wanted value of type W.
type Duty[W any] struct {
	crew    Crew
	subject string
	every   time.Duration
	apply   func(context.Context, W, *Outcome) error
	wake    chan struct{}
	// pausable is false for work that is no repair.
	pausable bool

	mu sync.Mutex
	// met is the latest wish that has once been fulfilled.
	want, met *W
	err       error
	warnings  []string
}

// NewDuty returns a duty that calls apply for each new wish, at each Check, and
// otherwise at the given interval. apply must change only what differs.
func NewDuty[W any](crew Crew, subject string, every time.Duration, apply func(context.Context, W, *Outcome) error) *Duty[W] {
	return &Duty[W]{
		crew: crew, subject: subject, every: every, apply: apply, wake: make(chan struct{}, 1), pausable: true,
		err: fmt.Errorf("%w the %s", ErrPending, subject),
	}
}

// Unpausable makes a new duty go on while repair is paused.
func (d *Duty[W]) Unpausable() *Duty[W] {
	d.pausable = false
	return d
}

// Want sets the wish.
func (d *Duty[W]) Want(want W) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.want == nil || !reflect.DeepEqual(*d.want, want) {
		d.want = &want
		d.Check()
	}
}

// Check says that the subject may have been changed.
func (d *Duty[W]) Check() {
	select {
	case d.wake <- struct{}{}:
	default:
	}
}

// State returns the warnings and the error of the last attempt.
func (d *Duty[W]) State() (warnings []string, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.warnings, d.err
}

// Met reports whether the present wish has been fulfilled.
func (d *Duty[W]) Met() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.want == d.met
}

// Run works until ctx ends.
func (d *Duty[W]) Run(ctx context.Context) {
	const firstRetry, timeout = 50 * time.Millisecond, time.Minute
	retry := firstRetry
	timer := time.NewTimer(d.every)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-d.wake:
		case <-timer.C:
		}
		d.mu.Lock()
		want, met := d.want, d.met
		d.mu.Unlock()
		if want == nil {
			continue
		}
		if wait := d.crew.Journal.Wait(d.subject); d.pausable && want == met && wait > 0 {
			timer.Reset(wait)
			continue
		}
		var outcome Outcome
		limited, cancel := context.WithTimeout(ctx, timeout)
		err := d.apply(limited, *want, &outcome)
		if cancel(); ctx.Err() != nil {
			return
		}
		switch {
		case errors.Is(err, ErrStale):
			continue
		case len(outcome.Changes) == 0:
		case want == met && !outcome.Expected:
			d.crew.Journal.Record(d.subject, outcome.Changes)
		default:
			d.crew.Log.Info("updated the "+d.subject, zap.Strings("changes", Abridge(outcome.Changes)))
		}
		if err == nil {
			met, retry = want, firstRetry
			timer.Reset(d.every)
		} else {
			timer.Reset(retry)
			retry = min(2*retry, d.every, 5*time.Second)
		}
		d.publish(met, outcome.Warnings, err)
	}
}

func (d *Duty[W]) publish(met *W, warnings []string, err error) {
	d.mu.Lock()
	same := met == d.met && fmt.Sprint(warnings, err) == fmt.Sprint(d.warnings, d.err)
	d.met, d.warnings, d.err = met, warnings, err
	d.mu.Unlock()
	if !same {
		d.crew.Changed()
	}
}

// Abridge shortens a list to what a log line can hold.
func Abridge(items []string) []string {
	const most = 8
	if len(items) <= most {
		return items
	}
	return append(items[:most:most], fmt.Sprintf("and %d more", len(items)-most))
}
