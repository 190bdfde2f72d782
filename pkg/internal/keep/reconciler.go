package keep

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/plait-net/plait/pkg/internal/beat"
)

const (
	firstRetry   = 50 * time.Millisecond
	slowestRetry = 5 * time.Second
	applyTimeout = time.Minute
)

// ErrStale is returned by an Apply that knows a new wanted value to be on its way.
var ErrStale = errors.New("the wanted value is out of date")

// ErrPending marks what is a normal step of a start, such as a reconciler that has made no attempt yet.
var ErrPending = errors.New("setting up")

// Pending returns an error with the given text that counts as ErrPending.
func Pending(text string) error { return pendingError(text) }

type pendingError string

func (e pendingError) Error() string        { return string(e) }
func (e pendingError) Is(target error) bool { return target == ErrPending }

// Deps is what reconcilers share.
type Deps struct {
	Journal *Journal
	Log     *zap.Logger
	// Changed is called when a reconciler's State differs, or it has converged on a new value. It must not block.
	Changed func()
}

// Apply makes a subject equal to a wanted value. It must change only what differs.
type Apply[W any] func(ctx context.Context, want W, out *Outcome) error

// Worker is a Reconciler of any type.
type Worker interface {
	Run(context.Context)
	Converged() bool
	State() (warnings []string, err error)
}

// RunAll runs each worker on a goroutine of its own, until ctx ends.
func RunAll(ctx context.Context, workers ...Worker) {
	var running sync.WaitGroup
	for _, worker := range workers {
		running.Go(func() { worker.Run(ctx) })
	}
	running.Wait()
}

// Reconciler keeps one subject equal to a wanted value of type W, on a goroutine of its own.
type Reconciler[W any] struct {
	deps     Deps
	subject  string
	interval time.Duration
	apply    Apply[W]
	trigger  chan struct{}
	// later is the timer of TriggerAfter.
	later *time.Timer
	// pausable is false for work that is no repair.
	pausable bool
	// onSwitch is true if a restart of the switch may undo its work. restarts is the journal's count at the last success.
	onSwitch bool
	restarts int
	// level is that at which wanted changes are logged.
	level zapcore.Level

	mu   sync.Mutex
	want *W
	// applied is the latest wanted value that was once applied without an error.
	applied  *W
	err      error
	warnings []string
}

// NewReconciler returns a reconciler that calls apply for each new wanted value,
// at each Trigger, and otherwise at the given interval.
func NewReconciler[W any](deps Deps, subject string, interval time.Duration, apply Apply[W]) *Reconciler[W] {
	r := &Reconciler[W]{
		deps:     deps,
		subject:  subject,
		interval: interval,
		apply:    apply,
		trigger:  make(chan struct{}, 1),
		pausable: true,
		err:      fmt.Errorf("%w the %s", ErrPending, subject),
	}
	deps.Journal.subscribe(r.Trigger)
	return r
}

// UndoneByRestarts marks a new reconciler whose work a restart of the switch may undo. Doing it again is then no repair.
func (r *Reconciler[W]) UndoneByRestarts() *Reconciler[W] {
	r.onSwitch = true
	return r
}

// Quiet makes a new reconciler log its wanted changes at the debug level.
func (r *Reconciler[W]) Quiet() *Reconciler[W] {
	r.level = zapcore.DebugLevel
	return r
}

// Unpausable makes a new reconciler go on while repair is paused.
func (r *Reconciler[W]) Unpausable() *Reconciler[W] {
	r.pausable = false
	return r
}

// Want sets the wanted value.
func (r *Reconciler[W]) Want(want W) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.want == nil || !reflect.DeepEqual(*r.want, want) {
		r.want = &want
		r.Trigger()
	}
}

// Trigger says that the subject may have been changed.
func (r *Reconciler[W]) Trigger() {
	select {
	case r.trigger <- struct{}{}:
	default:
	}
}

// TriggerAfter is for an Apply that cannot go on for a known time. It takes the place of an earlier call.
func (r *Reconciler[W]) TriggerAfter(wait time.Duration) {
	if r.later != nil {
		r.later.Stop()
	}
	r.later = time.AfterFunc(wait, r.Trigger)
}

// State returns the warnings and the error of the last attempt.
func (r *Reconciler[W]) State() (warnings []string, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.warnings, r.err
}

// Converged reports whether the present wanted value has been applied.
func (r *Reconciler[W]) Converged() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.want == r.applied
}

// Run works until ctx ends.
func (r *Reconciler[W]) Run(ctx context.Context) {
	retry := firstRetry
	timer := time.NewTimer(r.interval)
	defer timer.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-r.trigger:
		case <-timer.C:
		}
		r.mu.Lock()
		want := r.want
		isRepair := want == r.applied
		r.mu.Unlock()
		if want == nil {
			continue
		}
		if wait := r.deps.Journal.Wait(r.subject); r.pausable && isRepair && wait > 0 {
			timer.Reset(wait)
			continue
		}
		switch err := r.attempt(ctx, want, isRepair); {
		case errors.Is(err, ErrStale):
		case err != nil:
			timer.Reset(retry)
			retry = min(2*retry, r.interval, slowestRetry)
		default:
			timer.Reset(beat.Until(r.interval))
			retry = firstRetry
		}
	}
}

// attempt applies a wanted value once, and tells of the outcome.
func (r *Reconciler[W]) attempt(ctx context.Context, want *W, isRepair bool) error {
	limited, cancel := context.WithTimeout(ctx, applyTimeout)
	defer cancel()
	restartsBefore, _ := r.deps.Journal.switchState()
	var outcome Outcome
	err := r.apply(limited, *want, &outcome)
	if ctx.Err() != nil || errors.Is(err, ErrStale) {
		return ErrStale
	}
	if restarts, down := r.deps.Journal.switchState(); r.onSwitch && (down || restarts != r.restarts) {
		outcome.Expected = true
	}
	if err == nil {
		r.restarts = restartsBefore
	}
	switch {
	case len(outcome.Changes) == 0:
	case isRepair && !outcome.Expected:
		r.deps.Journal.Record(r.subject, outcome.Changes)
	default:
		r.deps.Log.Log(r.level, "updated the "+r.subject, zap.Strings("changes", Abridge(outcome.Changes)))
	}
	r.publish(want, outcome.Warnings, err)
	return err
}

func (r *Reconciler[W]) publish(attempted *W, warnings []string, err error) {
	r.mu.Lock()
	changed := fmt.Sprint(warnings, err) != fmt.Sprint(r.warnings, r.err)
	if err == nil && attempted != r.applied {
		r.applied = attempted
		changed = true
	}
	r.warnings = warnings
	r.err = err
	r.mu.Unlock()
	if changed {
		r.deps.Changed()
	}
}
