package netpol

import (
	"context"
	"sync"
)

// tasks has the goroutines that Step starts and stops, without ever waiting for one.
type tasks struct {
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup
}

func newTasks() *tasks {
	t := &tasks{}
	t.ctx, t.cancel = context.WithCancel(context.Background())
	return t
}

func (t *tasks) start(run func(context.Context)) task {
	ctx, cancel := context.WithCancel(t.ctx)
	t.running.Go(func() { run(ctx) })
	return task{cancel}
}

// stop ends them all, and waits.
func (t *tasks) stop() {
	t.cancel()
	t.running.Wait()
}

// task is one of them. The zero task is not running.
type task struct {
	cancel context.CancelFunc
}

func (t *task) running() bool { return t.cancel != nil }

func (t *task) stop() {
	if t.running() {
		t.cancel()
		t.cancel = nil
	}
}
