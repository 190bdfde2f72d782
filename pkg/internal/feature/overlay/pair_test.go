package overlay

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/plait-net/plait/pkg/internal/hello"
)

// pairSide is one of two agents on a wire that stays open.
type pairSide struct {
	*negotiation
	asked bool
	// inbox has what is on its way here, the oldest first.
	inbox []hello.Message
}

// pairSubnet stands for the peer's, on both sides.
var pairSubnet = node(2).Subnets[0]

func (s *pairSide) stage() hello.Stage { return s.pair(pairSubnet).stage }

// start is an agent's, on a switch that holds a stage.
func (s *pairSide) start(top, stage hello.Stage) {
	s.negotiation = newNegotiation(top, func() {})
	s.inherited = true
	s.begin(nil, pairSubnet, stage)
}

type pairWire struct {
	random  *rand.Rand
	now     time.Time
	sides   [2]pairSide
	lossy   bool
	sent    int
	history []string
}

func (w *pairWire) note(i int, format string, args ...any) {
	w.history = append(w.history, fmt.Sprint(w.now.Sub(time.Unix(0, 0)), ": side ", i, " ", fmt.Sprintf(format, args...)))
}

// step does what a negotiation does in one turn of the engine, with the inboxes in place of its sockets.
func (w *pairWire) step(i int) {
	s, far := &w.sides[i], &w.sides[1-i]
	s.decide(w.now, conditions{asked: s.asked, possible: true})
	p, addr := s.pair(pairSubnet), hello.Address(pairSubnet)
	if len(s.inbox) > 0 && (!w.lossy || w.random.IntN(3) == 0) {
		w.note(i, "hears %+v", s.inbox[0])
		p.hear(w.now, s.stance, s.inbox[0])
		s.busy[addr] = p
		s.inbox = s.inbox[1:]
	}
	if len(s.advance(w.now, nil)) > 0 {
		w.note(i, "is at stage %d", p.stage)
	}
	if s.busy[addr] == nil {
		return
	}
	if m, due := p.speak(w.now, s.stance); due && (!w.lossy || w.random.IntN(4) > 0) {
		w.note(i, "says %+v", m)
		far.inbox = append(far.inbox, m)
		w.sent++
	}
	if p.settled(s.stance) {
		delete(s.busy, addr)
	}
}

// disturb favours wanting the wire, so that both sides often get to its last stage.
func (w *pairWire) disturb(pace int) {
	i := w.random.IntN(2)
	switch s, event := &w.sides[i], w.random.IntN(pace); {
	case event == 0:
		w.note(i, "restarts")
		s.start(s.top, s.stage())
	case event == 1, event < 5 && !s.asked:
		s.asked = !s.asked
		w.note(i, "wants the wire: %t", s.asked)
	}
}

func (w *pairWire) pass(d time.Duration, pace int) error {
	for end := w.now.Add(d); w.now.Before(end); w.now = w.now.Add(tick) {
		if w.lossy {
			w.disturb(pace)
		}
		for range 2 {
			w.step(w.random.IntN(2))
			a, b := w.sides[0].stage(), w.sides[1].stage()
			if min(a, b) == hello.Admitting && max(a, b) == hello.Exclusive {
				return fmt.Errorf("one side sends plaintext, which the other refuses: the stages are %d and %d", a, b)
			}
		}
	}
	return nil
}

func (w *pairWire) run() error {
	w.lossy = true
	if err := w.pass(time.Minute, 10+w.random.IntN(60)); err != nil {
		return err
	}
	w.lossy = false
	if err := w.pass(3*slowestRepeat, 0); err != nil {
		return err
	}
	sent := w.sent
	if err := w.pass(2*slowestRepeat, 0); err != nil {
		return err
	}
	goal := hello.Admitting
	if w.sides[0].asked && w.sides[1].asked {
		goal = w.sides[0].top
	}
	for i, s := range w.sides {
		if s.stage() != goal || len(s.busy) > 0 {
			return fmt.Errorf("side %d ends at stage %d with %d pairs busy, and the goal is %d", i, s.stage(), len(s.busy), goal)
		}
	}
	if w.sent > sent {
		return fmt.Errorf("%d messages were sent after all had been agreed", w.sent-sent)
	}
	return nil
}

func TestPairNeverRefusesWhatItsPeerSendsAndEndsSilentAtTheGoal(t *testing.T) {
	for _, top := range []hello.Stage{hello.Sending, hello.Exclusive} {
		for seed := range uint64(300) {
			w := &pairWire{random: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(0, 0)}
			w.sides[0].start(top, hello.Admitting)
			w.sides[1].start(top, hello.Admitting)
			if err := w.run(); err != nil {
				t.Fatalf("last stage %d, seed %d: %v, after:\n%s", top, seed, err, lastLines(w.history))
			}
		}
	}
}

func TestPlaintextIsTakenForAWhileAfterThePeerHasStoppedSendingIt(t *testing.T) {
	s := stance{wants: true, epoch: 1, top: hello.Exclusive}
	var p pair
	began := time.Now()
	p.hear(began, s, hello.Message{Wants: true, Stage: hello.Sending, Epoch: 3, Echo: s.epoch})
	p.advance(began.Add(drainTime-tick), s)
	early := p.stage
	p.advance(began.Add(drainTime), s)
	if early != hello.Sending || p.stage != hello.Exclusive {
		t.Errorf("the stage is %d just before the time is up, and then %d", early, p.stage)
	}
}
