package engine

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/bridge"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// Subject is the name under which repairs of flows are counted.
const Subject = "flows"

const (
	// checkEvery is the time between full checks, and pollEvery the same on a switch without a flow monitor.
	checkEvery = time.Minute
	pollEvery  = 5 * time.Second
)

var errReading = keep.Pending("reading the flows of the switch")

// syncState is what the engine knows of the flows in the switch.
type syncState struct {
	// known is true while the switch holds what was last committed, but for what others have changed.
	known bool
	// session is the one in which the flows were last made right, for the first time at sessionSince. It is 0 at first.
	session      int
	sessionSince time.Time

	// dump is the one that is under way, or has finished and is not used yet.
	dump *dump
	// dumpedAt is when the last one began, and foreignChanges is the bridge's count at that time.
	dumpedAt       time.Time
	foreignChanges int
	adopted        bool
	// repaired is true if the present step has put back flows.
	repaired bool

	// err is why the last attempt failed, which was at failedAt in failedSession.
	err           error
	failedAt      time.Time
	failedSession int

	bundles, flowChanges int
}

// takeDump returns the dump that has arrived, or nil. With the first, it lets the features adopt flows.
func (e *Engine) takeDump() *dump {
	s, b := &e.sync, e.inputs.Bridge
	if s.session != b.Session {
		s.known = false
	}
	d := s.dump
	switch {
	case d == nil:
		return nil
	case d.session != b.Session:
		s.dump = nil
		return nil
	case !d.finished() || b.ConnErr != nil:
		return nil
	}
	s.dump = nil
	if d.err != nil {
		e.fail(d.err)
		return nil
	}
	if !s.adopted {
		s.adopted = true
		for i, feature := range e.features {
			if adopter, ok := feature.(Adopter); ok {
				adopter.Adopt(&e.inputs, d.flows, e.wants[i])
			}
		}
	}
	if drift := e.meters.learn(d.meters); len(drift) > 0 {
		e.deps.Journal.Record(Subject, drift)
	}
	e.table.releaseAll()
	e.ports.stale = true // refused meters get another chance too
	return d
}

// nextDump returns how soon the switch should be read, which is at once if that is not above 0.
// It returns false if there is no reason or no way to.
func (e *Engine) nextDump() (wait time.Duration, wanted bool) {
	s, b := &e.sync, e.inputs.Bridge
	interval := checkEvery
	if b.Unmonitored {
		interval = pollEvery
	}
	switch {
	case s.dump != nil || b.ConnErr != nil || !e.inputs.Plan.Valid():
		return 0, false
	case s.known:
		suspect := s.foreignChanges != b.ForeignChanges || time.Since(s.dumpedAt) >= interval
		return e.deps.Journal.Wait(Subject), suspect
	case s.failedSession == b.Session:
		return stepEvery - time.Since(s.failedAt), true
	}
	return 0, true
}

func (e *Engine) startDump(ctx context.Context) {
	s, b := &e.sync, e.inputs.Bridge
	d := &dump{session: b.Session, done: make(chan struct{})}
	s.dump = d
	s.dumpedAt = time.Now()
	s.foreignChanges = b.ForeignChanges
	e.meters.touched = map[openflow.MeterID]bool{}
	var expected [][]openflow.Flow
	for _, flows := range e.table.active.ByOwner() {
		expected = append(expected, flows)
	}
	e.dumps.Go(func() {
		d.read(ctx, b.Conn, expected)
		e.Wake()
	})
}

// canCommit returns why the switch must be left alone for now. It takes the dump that has just arrived, or nil.
func (e *Engine) canCommit(arrived *dump) error {
	s := &e.sync
	switch {
	case e.inputs.Bridge.ConnErr != nil:
		return e.inputs.Bridge.ConnErr
	case s.known || arrived != nil:
		return nil
	case s.err != nil:
		return s.err
	}
	return errReading
}

// commit sends what differs, in one bundle. With a dump that has just arrived it
// needs no memory of what reached the switch. On an error it returns what it tried to send.
func (e *Engine) commit(ctx context.Context, arrived *dump) (openflow.Changes, error) {
	ctx, cancel := context.WithTimeout(ctx, bridge.WorkTime)
	defer cancel()
	e.heartbeat.beginCommit()
	defer e.heartbeat.beat()

	conn := e.inputs.Bridge.Conn
	refused, err := e.meters.install(ctx, conn)
	if err != nil {
		return openflow.Changes{}, err
	}
	if refused {
		e.ports.update(e.inputs.Bridge.Ports)
	}
	b := &bundle{engine: e, conn: conn}
	if arrived == nil {
		_, err = e.table.active.Commit(ctx, b)
	} else {
		err = e.resync(ctx, b, arrived.current())
	}
	if err != nil {
		return b.changes, err
	}
	return b.changes, e.meters.prune(ctx, conn)
}

// resync makes a switch that holds the found flows right, and reports what others had changed.
func (e *Engine) resync(ctx context.Context, b *bundle, found []openflow.Flow) error {
	_, drift, err := e.table.active.Sync(ctx, b, found)
	if err != nil {
		return err
	}
	s := &e.sync
	s.repaired = len(drift.Add) > 0
	newSession := s.session != e.inputs.Bridge.Session
	switch {
	case s.session == 0 || drift.Len() == 0:
	case newSession && len(found) == 0:
		e.deps.Log.Info("the switch has restarted; " + describeDrift(drift, 0)[0])
	default:
		e.deps.Journal.Record(Subject, describeDrift(drift, len(found)))
	}
	if newSession {
		s.session = e.inputs.Bridge.Session
		s.sessionSince = time.Now()
	}
	s.known = true
	s.err = nil
	return nil
}

// fail has the switch read anew, since nothing says what became of the last request.
func (e *Engine) fail(cause error) {
	s := &e.sync
	s.known = false
	s.dump = nil
	s.err = fmt.Errorf("program the switch: %w", cause)
	s.failedAt = time.Now()
	s.failedSession = e.inputs.Bridge.Session
}

// holdBack acts on a failed commit, and reports whether another attempt can succeed.
func (e *Engine) holdBack(err error, sent openflow.Changes) bool {
	var rejected *openflow.RejectedError
	if !errors.As(err, &rejected) {
		return false
	}
	e.rejections = e.table.holdBack(rejected, sent.Add)
	return len(e.rejections) > 0
}

// bundle sends one bundle, and accounts for it.
type bundle struct {
	engine  *Engine
	conn    bridge.Conn
	changes openflow.Changes
}

func (b *bundle) Commit(ctx context.Context, changes openflow.Changes) error {
	e := b.engine
	e.table.specialFirst(changes.Add)
	b.changes = changes
	start := time.Now()
	if err := b.conn.Commit(ctx, changes); err != nil {
		return err
	}
	e.metrics.commitTime.Observe(time.Since(start).Seconds())
	e.metrics.bundleSize.Observe(float64(changes.Len()))
	e.sync.bundles++
	e.sync.flowChanges += changes.Len()
	if e.sync.dump != nil {
		e.sync.dump.later = append(e.sync.dump.later, changes)
	}
	return nil
}
