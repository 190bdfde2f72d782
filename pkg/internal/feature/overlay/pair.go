package overlay

import (
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/hello"
)

// Two nodes move onto a wire, and off it, one stage at a time. Neither goes a stage beyond the other, so each always
// takes what the other sends. A message counts only if it echoes our epoch, which shows that its sender knows what we want.
//
// A wire that does not work carries no messages. Nodes can leave it all the same, by what they announce.

// The times between messages that get no answer.
const (
	firstRepeat   = time.Second
	slowestRepeat = 30 * time.Second
)

// answerTime is how long a peer that has announced its departure may be silent. Until then, that may be old news.
const answerTime = 5 * time.Second

// stance is this node's side of all pairs on one wire.
type stance struct {
	wants bool
	epoch uint32
	// top is the wire's last stage.
	top hello.Stage
}

// pair is this node's agreement with one subnet of a peer.
type pair struct {
	// node is nil for a pair that was read from the switch, until the cluster is known.
	node   *cluster.Node
	subnet netip.Prefix
	stage  hello.Stage

	// peer is its last message. It counts if heard is true.
	peer  hello.Message
	heard bool
	// sendingSince is when the peer first said that it sends by the wire.
	sendingSince time.Time
	// departure is what the peer has announced. lastNews is when that changed, or the peer was last heard.
	departure cluster.Departure
	lastNews  time.Time
	// greet is true if the peer must be heard even though there is nothing to agree on.
	greet bool

	// sent is our last message, without Asks. owesAnswer is true if the peer has asked since.
	sent       hello.Message
	owesAnswer bool
	repeatAt   time.Time
	interval   time.Duration
}

func (p *pair) hear(now time.Time, s stance, m hello.Message) {
	wasSending := p.heard && p.peer.Stage >= hello.Sending
	p.peer = m
	p.heard = m.Echo == s.epoch
	p.greet = p.greet && !p.heard
	p.owesAnswer = p.owesAnswer || m.Asks
	p.interval = 0
	if p.heard {
		p.lastNews = now
	}
	if !wasSending {
		p.sendingSince = now
	}
}

func (p *pair) peerLeaves() bool { return p.departure != cluster.Staying || p.heard && !p.peer.Wants }

// goal is the stage that both nodes are heading for. It needs heard.
func (p *pair) goal(s stance) hello.Stage {
	if s.wants && p.peer.Wants {
		return s.top
	}
	return hello.Admitting
}

// advance takes the steps that are safe, and reports whether there were any.
func (p *pair) advance(now time.Time, s stance) bool {
	before := p.stage
	// The first step down needs no consent: the peer takes whatever that sends.
	if !s.wants && p.stage == s.top {
		p.stage--
	}
	if p.departure != cluster.Staying && now.Sub(p.lastNews) >= answerTime {
		p.stage = hello.Admitting
		p.heard = false
		p.greet = false
	}
	for p.heard && p.stage < p.goal(s) && p.peer.Stage >= p.stage {
		if p.stage == hello.Sending && now.Sub(p.sendingSince) < drainTime {
			break
		}
		p.stage++
	}
	for p.heard && p.stage > p.goal(s) && p.peer.Stage <= p.stage {
		p.stage--
	}
	return p.stage != before
}

// settled reports whether there is nothing left to agree on.
func (p *pair) settled(s stance) bool {
	switch {
	case p.greet, p.departure != cluster.Staying && p.stage != hello.Admitting:
		return false
	case p.departure == cluster.Left:
		return true
	case !p.heard:
		return s.wants && p.stage == s.top // a peer that wants otherwise says so
	}
	return p.stage == p.goal(s) && p.peer.Stage == p.stage
}

// speak returns the message that is due, if one is. The switch must hold the pair's stage.
func (p *pair) speak(now time.Time, s stance) (hello.Message, bool) {
	m := hello.Message{Wants: s.wants, Stage: p.stage, Epoch: s.epoch, Echo: p.peer.Epoch}
	isNews := m != p.sent
	asks := !p.settled(s) && (isNews || !now.Before(p.repeatAt))
	tells := isNews && p.heard
	if !asks && !tells && !p.owesAnswer {
		return hello.Message{}, false
	}
	p.sent = m
	p.owesAnswer = false
	if asks {
		p.interval = min(max(2*p.interval, firstRepeat), slowestRepeat)
		// A large cluster's pairs must not all repeat at the same moment.
		p.repeatAt = now.Add(p.interval - rand.N(p.interval/2))
	}
	m.Asks = asks
	return m, true
}
