package engine

import (
	"fmt"
	"sync"
	"time"

	"github.com/plait-net/plait/pkg/internal/bridge"
)

// stuckTime is how long the loop may go without a step, apart from a commit. It takes one every second.
const stuckTime = 30 * time.Second

// heartbeat shows that the loop goes on.
type heartbeat struct {
	mu         sync.Mutex
	last       time.Time
	committing bool
}

func (h *heartbeat) beat()        { h.set(false) }
func (h *heartbeat) beginCommit() { h.set(true) }

func (h *heartbeat) set(committing bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.last = time.Now()
	h.committing = committing
}

func (h *heartbeat) read() (age time.Duration, committing bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return time.Since(h.last), h.committing
}

// Stuck returns an error if the loop has stopped in a way that only a restart of the agent cures.
// A restart cures neither the API server nor OVS, so it asks about neither.
func (e *Engine) Stuck() error {
	age, committing := e.heartbeat.read()
	limit := stuckTime
	if committing {
		limit += bridge.WorkTime
	}
	if age > limit {
		return fmt.Errorf("the agent's loop has been stuck for over %s", limit)
	}
	return nil
}

// Stalled returns an error if the loop is stuck or waits for the switch, so that its State is out of date.
func (e *Engine) Stalled() error {
	if err := e.Stuck(); err != nil {
		return err
	}
	if age, committing := e.heartbeat.read(); committing && age > bridge.AnswerTime {
		return fmt.Errorf("waiting for Open vSwitch: ovs-vswitchd has not finished a commit in %s", bridge.AnswerTime)
	}
	return nil
}
