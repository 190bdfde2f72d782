package bridge

import (
	"context"
	"fmt"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/plait-net/plait/pkg/internal/beat"
	"github.com/plait-net/plait/pkg/internal/keep"
)

const (
	redialEvery = 100 * time.Millisecond
	pingEvery   = time.Second
)

type connection interface {
	Ping(context.Context) error
	Done() <-chan struct{}
	Err() error
	Close()
}

// session keeps one connection open.
type session[C connection] struct {
	daemon  string
	log     *zap.Logger
	dial    func(context.Context) (C, error)
	changed func()
	hurry   chan struct{}

	mu   sync.Mutex
	conn C
	err  error
	// count is how many connections there have been.
	count int
}

// newSession returns a session that calls changed, which must not block, when get has another result.
func newSession[C connection](
	daemon string, log *zap.Logger, dial func(context.Context) (C, error), changed func(),
) *session[C] {
	return &session[C]{
		daemon:  daemon,
		log:     log,
		dial:    dial,
		changed: changed,
		hurry:   make(chan struct{}, 1),
		err:     keep.Pending("connecting to Open vSwitch"),
	}
}

// get returns the connection, or why it cannot be used.
func (s *session[C]) get() (C, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.conn, s.err
}

// numbered is get, with a number that is new for each connection.
func (s *session[C]) numbered() (C, int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.conn, s.count, s.err
}

func (s *session[C]) set(conn C, err error) {
	s.mu.Lock()
	sameFault := err != nil && s.err != nil && err.Error() == s.err.Error()
	s.conn = conn
	s.err = err
	s.mu.Unlock()
	if !sameFault {
		s.changed()
	}
}

func (s *session[C]) setDown(cause error) {
	var none C
	s.set(none, fmt.Errorf("waiting for Open vSwitch: %s is not running or does not answer: %w", s.daemon, cause))
}

// dialSoon says that a dial which has failed may succeed now.
func (s *session[C]) dialSoon() {
	select {
	case s.hurry <- struct{}{}:
	default:
	}
}

func (s *session[C]) run(ctx context.Context) {
	for {
		limited, cancel := context.WithTimeout(ctx, AnswerTime)
		conn, err := s.dial(limited)
		cancel()
		if err == nil {
			s.mu.Lock()
			s.count++
			s.mu.Unlock()
			s.set(conn, nil)
			err = s.hold(ctx, conn)
			conn.Close()
		}
		s.setDown(err)
		select {
		case <-ctx.Done():
			return
		case <-s.hurry:
		case <-time.After(redialEvery):
		}
	}
}

// hold returns when the connection has ended.
func (s *session[C]) hold(ctx context.Context, conn C) error {
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-conn.Done():
			return conn.Err()
		case <-beat.Next(pingEvery):
			if err := s.ping(ctx, conn); err != nil {
				return err
			}
		}
	}
}

// ping reports a silent daemon as down, but keeps the connection. The daemon has one
// thread, and may be busy with a request of ours that hanging up would only undo.
func (s *session[C]) ping(ctx context.Context, conn C) error {
	ctx, cancel := context.WithTimeout(ctx, WorkTime)
	defer cancel()
	answer := make(chan error, 1)
	go func() { answer <- conn.Ping(ctx) }()
	select {
	case err := <-answer:
		return err
	case <-time.After(AnswerTime):
	}
	s.log.Info(fmt.Sprintf("%s has been silent for %s; waiting for it", s.daemon, AnswerTime))
	s.setDown(fmt.Errorf("it has been silent for %s", AnswerTime))
	if err := <-answer; err != nil {
		return err
	}
	s.set(conn, nil)
	return nil
}
