package observe

import (
	"maps"
	"sync"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
)

const (
	// calmTime is how long a sender keeps a meter of its own after it was last noisy.
	calmTime = time.Minute
	// transitTime is how long a copy may be on its way before it counts as lost.
	transitTime = 3 * time.Second
)

// meters gives noisy senders meters of their own, and finds out what the meters and OVS have left out.
type meters struct {
	changed func()

	mu sync.Mutex
	// recent counts the copies since the last tick. The meters bound its size.
	recent  map[source]int
	owned   map[source]*ownMeter
	tallies map[openflow.MeterID]*tally
	usedAt  time.Time
}

type source struct {
	topic  flows.Topic
	sender flows.Sender
}

type ownMeter struct {
	id      openflow.MeterID
	noisyAt time.Time
	last    *api.Event
}

// tally compares what a meter has counted with what has come through it.
type tally struct {
	// base is what it had counted before the tally began, and latest is its last reading.
	base, latest openflow.MeterCount
	// due is how many packets had come to it at dueAt. Their copies should all be here after transitTime.
	due   uint64
	dueAt time.Time
	// received and reported count since the tally began.
	received, reported uint64
}

// loss is packets that have come to a meter, and not to the agent.
type loss struct {
	meter   openflow.MeterID
	packets uint64
	// last is the latest event of the sender that has the meter to itself, or nil.
	last *api.Event
}

// newMeters takes what it calls when noisy has another result.
func newMeters(changed func()) *meters {
	return &meters{
		changed: changed,
		recent:  map[source]int{},
		owned:   map[source]*ownMeter{},
		tallies: map[openflow.MeterID]*tally{},
	}
}

// begin takes the counters at the start of a connection.
func (m *meters) begin(counts map[openflow.MeterID]openflow.MeterCount) {
	m.mu.Lock()
	defer m.mu.Unlock()
	clear(m.tallies)
	for id, count := range counts {
		m.tallies[id] = &tally{base: count, latest: count}
	}
}

func (m *meters) tallyOf(id openflow.MeterID) *tally {
	if m.tallies[id] == nil {
		m.tallies[id] = &tally{}
	}
	return m.tallies[id]
}

// received counts a copy. A sender is noisy from half of what a meter of its own would pass.
func (m *meters) received(c flows.Copy, sender flows.Sender, event *api.Event) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.usedAt = time.Now()
	m.tallyOf(c.Meter).received++
	from := source{topic: c.Topic, sender: sender}
	m.recent[from]++
	isNoisy := m.recent[from] >= c.Topic.OwnRate()/2
	if isNoisy && m.owned[from] == nil {
		m.assign(from)
	}
	if own := m.owned[from]; own != nil {
		own.last = event
		if isNoisy {
			own.noisyAt = m.usedAt
		}
	}
}

// assign leaves the sender with the shared meter if no other is free.
func (m *meters) assign(from source) {
	for _, id := range from.topic.OwnMeters() {
		if m.ownerOf(id) == nil {
			m.owned[from] = &ownMeter{id: id}
			m.changed()
			return
		}
	}
}

func (m *meters) ownerOf(id openflow.MeterID) *ownMeter {
	for _, own := range m.owned {
		if own.id == id {
			return own
		}
	}
	return nil
}

func (m *meters) tick() {
	m.mu.Lock()
	defer m.mu.Unlock()
	clear(m.recent)
	for from, own := range m.owned {
		if time.Since(own.noisyAt) > calmTime {
			delete(m.owned, from)
			m.changed()
		}
	}
}

func (m *meters) noisy() (list []flows.NoisySender) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for from, own := range m.owned {
		list = append(list, flows.NoisySender{Sender: from.sender, Topic: from.topic, Meter: own.id})
	}
	return list
}

func (m *meters) usedSince(t time.Time) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.usedAt.After(t)
}

// losses takes the counters of all meters, and returns what has been lost since the last call.
func (m *meters) losses(counts map[openflow.MeterID]openflow.MeterCount) (list []loss) {
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.tallies, func(id openflow.MeterID, t *tally) bool {
		count, exists := counts[id]
		return !exists || count.Packets < t.latest.Packets || count.Dropped < t.latest.Dropped // it was made anew
	})
	for id, count := range counts {
		_, ofCopies := flows.TopicOf(id)
		l := loss{meter: id, packets: m.tallyOf(id).newlyLost(count, ofCopies)}
		if l.packets == 0 {
			continue
		}
		if own := m.ownerOf(id); own != nil {
			l.last = own.last
		}
		list = append(list, l)
	}
	return list
}

// newlyLost counts what the meter has dropped. With ofCopies it also counts what OVS has lost behind the meter.
func (t *tally) newlyLost(count openflow.MeterCount, ofCopies bool) uint64 {
	t.latest = count
	lost := count.Dropped - t.base.Dropped
	if ofCopies && time.Since(t.dueAt) >= transitTime {
		lost = max(lost, t.due-min(t.due, t.received))
		t.due = count.Packets - t.base.Packets
		t.dueAt = time.Now()
	}
	fresh := lost - min(lost, t.reported)
	t.reported += fresh
	return fresh
}
