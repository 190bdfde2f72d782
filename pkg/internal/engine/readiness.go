package engine

import (
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/plait-net/plait/pkg/internal/events"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// How long a reason for being unready must last to be worth a warning.
const (
	faultPatience = 500 * time.Millisecond
	startPatience = 10 * time.Second
	// restartPatience covers a planned restart of OVS, as when its pod is replaced.
	restartPatience = 30 * time.Second
)

// readinessLog tells when the agent becomes ready, and why it is not.
type readinessLog struct {
	log    *zap.Logger
	events *events.Log

	// saidReady is true if readiness was the last thing that it told of.
	saidReady bool
	// reason is the present one, and since is when that began.
	reason string
	since  time.Time
	// warned is the reason that it last warned of.
	warned string
	// switchDueAt is when a switch that is down should be there, or zero. mentioned is the last reason logged before that.
	switchDueAt time.Time
	mentioned   string
}

// note returns how soon it wants to see the state again, or 0.
func (l *readinessLog) note(s *State) time.Duration {
	if s.Unready == nil {
		l.noteReady(s)
		return 0
	}
	if s.SwitchDown && l.switchDueAt.IsZero() {
		l.switchDueAt = time.Now().Add(l.switchPatience())
	}
	if l.reason != s.Unready.Error() {
		l.reason = s.Unready.Error()
		l.since = time.Now()
	}
	patience := faultPatience
	if errors.Is(s.Unready, keep.ErrPending) {
		patience = startPatience
	}
	if wait := patience - time.Since(l.since); wait > 0 {
		return wait
	}
	if !l.saidReady && !s.SwitchDown {
		l.switchDueAt = time.Now() // the switch is there, so the fault is another
	}
	if wait := time.Until(l.switchDueAt); wait > 0 {
		l.mention()
		return wait
	}
	if l.warned != l.reason {
		l.warned = l.reason
		l.saidReady = false
		l.events.Warn("PlaitNotReady", "not ready: "+l.reason)
	}
	return 0
}

// switchPatience returns how long the switch may take. At a start, it may have yet to make the bridge.
func (l *readinessLog) switchPatience() time.Duration {
	if l.saidReady {
		return restartPatience
	}
	return startPatience
}

// mention logs the reason without a warning.
func (l *readinessLog) mention() {
	if l.mentioned != l.reason {
		l.mentioned = l.reason
		l.log.Info(events.OneLine("not ready: " + l.reason))
	}
}

func (l *readinessLog) noteReady(s *State) {
	if !l.saidReady || l.mentioned != "" {
		status := s.Status()
		l.log.Info("ready", zap.Int("peers", status.Peers), zap.Int("pods", status.Pods), zap.Int("flows", status.Flows))
	}
	if !l.saidReady {
		l.events.Announce("PlaitReady", "Plait serves pods on this node")
	}
	*l = readinessLog{log: l.log, events: l.events, saidReady: true}
}
