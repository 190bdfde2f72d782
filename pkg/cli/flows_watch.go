package cli

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

// watchRetryDelay is the pause after a request of a watch has failed.
const watchRetryDelay = 500 * time.Millisecond

// watchChanges prints the flows that are added and removed after the reply last, until ctx ends.
// It retries after an error, so that it outlasts a restart of the switch.
func (f *flowsOptions) watchChanges(ctx context.Context, node string, request inspect.Request, last inspect.Reply) error {
	lastError := ""
	for ctx.Err() == nil {
		if err := f.out.Flush(); err != nil {
			return err
		}
		request.After = last.Version
		next, err := f.fetch(ctx, node, request)
		if err != nil {
			interrupted := errors.Is(ctx.Err(), context.Canceled)
			if err.Error() != lastError && !interrupted {
				f.printWatchError(err)
			}
			lastError = err.Error()
			time.Sleep(watchRetryDelay)
			continue
		}
		if err := f.printChanges(last, next); err != nil {
			return err
		}
		last = next
		lastError = ""
	}
	return nil
}

func (f *flowsOptions) printWatchError(err error) {
	if f.format.structured() {
		// A comment would spoil the JSON.
		printError(err)
		return
	}
	f.out.line(yellow, "# %s: %v", time.Now().Format(time.TimeOnly), err)
}

func (f *flowsOptions) printChanges(before, after inspect.Reply) error {
	removed := subtract(before.Flows, after.Flows, inspect.Removed)
	added := subtract(after.Flows, before.Flows, inspect.Added)
	changes := f.filter(slices.Concat(removed, added))
	if len(changes) == 0 {
		return nil
	}
	return f.emit(changes, func() {
		f.out.line(bold, "# %s", time.Now().Format(time.TimeOnly))
		if f.raw {
			f.printRaw(changes)
		} else {
			f.printTables(changes)
		}
	})
}

// flowKey is a flow without its counters and its owner.
type flowKey struct {
	table    string
	priority int
	cookie   string
	match    string
	actions  string
}

func keyOf(f inspect.Flow) flowKey {
	return flowKey{table: f.Table, priority: f.Priority, cookie: f.Cookie, match: f.Match, actions: f.Actions}
}

// subtract returns the flows that are in a and not in b, marked with the given change.
func subtract(a, b []inspect.Flow, change string) []inspect.Flow {
	inB := map[flowKey]bool{}
	for _, flow := range b {
		inB[keyOf(flow)] = true
	}
	var rest []inspect.Flow
	for _, flow := range a {
		if !inB[keyOf(flow)] {
			flow.Change = change
			rest = append(rest, flow)
		}
	}
	return rest
}
