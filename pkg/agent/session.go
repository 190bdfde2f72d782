package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
)

const (
	redial    = 100 * time.Millisecond
	pingEvery = time.Second
	// answerTime is how long OVS may be silent before it counts as hung.
	answerTime = 5 * time.Second
	// workTime bounds a request that keeps OVS busy, and so answering.
	workTime = time.Minute
)

type connection interface {
	Ping(context.Context) error
	Done() <-chan struct{}
	Err() error
	Close()
}

// session keeps one connection open.
type session[C connection] struct {
	changed func()
	hurry   chan struct{}

	mu   sync.Mutex
	conn C
	err  error
}

func (s *session[C]) init(changed func()) {
	s.changed, s.hurry, s.err = changed, make(chan struct{}, 1), errors.New("connecting to Open vSwitch")
}

// get returns the connection, or why there is none.
func (s *session[C]) get() (C, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.conn, s.err
}

func (s *session[C]) set(conn C, err error) {
	s.mu.Lock()
	same := err != nil && s.err != nil && err.Error() == s.err.Error()
	s.conn, s.err = conn, err
	s.mu.Unlock()
	if !same {
		s.changed()
	}
}

// retry says that a dial which has failed may succeed now.
func (s *session[C]) retry() {
	select {
	case s.hurry <- struct{}{}:
	default:
	}
}

func (s *session[C]) run(ctx context.Context, daemon string, dial func(context.Context) (C, error)) {
	for {
		limited, cancel := context.WithTimeout(ctx, answerTime)
		conn, err := dial(limited)
		cancel()
		if err == nil {
			s.set(conn, nil)
			err = hold(ctx, conn)
			conn.Close()
		}
		var none C
		s.set(none, fmt.Errorf("waiting for Open vSwitch: %s is not running or does not answer: %w", daemon, err))
		select {
		case <-ctx.Done():
			return
		case <-s.hurry:
		case <-time.After(redial):
		}
	}
}

// hold returns when the connection has ended or hangs.
func hold(ctx context.Context, conn connection) error {
	ticker := time.NewTicker(pingEvery)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-conn.Done():
			return conn.Err()
		case <-ticker.C:
			limited, cancel := context.WithTimeout(ctx, answerTime)
			err := conn.Ping(limited)
			if cancel(); err != nil {
				return err
			}
		}
	}
}

func (a *agent) keepDatabase(ctx context.Context) {
	a.database.run(ctx, "ovsdb-server", func(ctx context.Context) (*ovs.Database, error) {
		return ovs.OpenDatabase(ctx, a.flags.OVSRunDir, func() {
			a.bridge.retry()
			a.wake(dirtyDatabase)
		})
	})
}

func (a *agent) keepBridge(ctx context.Context) {
	a.bridge.run(ctx, "ovs-vswitchd", func(ctx context.Context) (*openflow.Conn, error) {
		conn, err := ovs.DialBridge(ctx, a.flags.OVSRunDir, api.Bridge)
		if err != nil {
			return nil, err
		}
		if err := conn.MatchFirstFragments(ctx); err != nil { // for the ports in policies
			conn.Close()
			return nil, err
		}
		err = conn.Monitor(ctx, a.waker(dirtyFlows))
		refused := errors.As(err, new(openflow.Error))
		if a.unmonitored.Store(refused); err != nil && !refused {
			conn.Close()
			return nil, err
		}
		return conn, nil
	})
}

// forget drops the connections of addresses, so that none reaches their next holder.
func (a *agent) forget(ctx context.Context, addrs []netip.Addr) error {
	if err := host.Forget(addrs); err != nil {
		return err
	}
	if a.state.Load().plan.Datapath == ovs.Kernel {
		return nil // the switch shares the kernel's table
	}
	conn, err := a.bridge.get()
	if err != nil {
		return err
	}
	// A caller that gives up must not take the shared connection with it.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), workTime)
	defer cancel()
	for _, addr := range addrs {
		if err := a.control().Forget(ctx, conn, flows.Zone, addr); err != nil {
			return err
		}
	}
	return nil
}
