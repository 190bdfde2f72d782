package bridge

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
)

// busyDaemon answers no ping until it is idle.
type busyDaemon struct {
	idle chan struct{}
}

func (busyDaemon) Done() <-chan struct{} { return nil }
func (busyDaemon) Err() error            { return nil }
func (busyDaemon) Close()                {}

func (d busyDaemon) Ping(ctx context.Context) error {
	select {
	case <-d.idle:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func TestBusyDaemonCountsAsDownButKeepsItsConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		daemon := busyDaemon{idle: make(chan struct{})}
		dial := func(context.Context) (busyDaemon, error) { return daemon, nil }
		s := newSession("ovs-vswitchd", zap.NewNop(), dial, func() {})
		go s.run(t.Context())
		after := func(d time.Duration, connections int, down bool) {
			t.Helper()
			time.Sleep(d)
			synctest.Wait()
			if _, count, err := s.numbered(); count != connections || (err != nil) != down {
				t.Errorf("after %s more, connection %d has the error %v", d, count, err)
			}
		}
		after(AnswerTime, 1, false)
		after(time.Minute, 1, true)
		after(WorkTime, 2, true) // one that is silent for this long has hung
		close(daemon.idle)
		after(time.Second, 2, false)
	})
}
