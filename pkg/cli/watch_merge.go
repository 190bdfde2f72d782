package cli

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/plait-net/plait/pkg/api"
)

// mergeTime is how long an event waits for that of the connection's other node.
const mergeTime = 500 * time.Millisecond

// eventMerger makes one event of the two that a connection between nodes has. The source's
// node knows the Service that was called and the egress rules, and the destination's node has the verdict.
type eventMerger struct {
	hold time.Duration
	// queue has the events in the order of their arrival, and unpaired has those that may yet be merged.
	queue    []*heldEvent
	unpaired map[connectionKey]*heldEvent
}

type heldEvent struct {
	api.Event
	until time.Time
}

type connectionKey struct {
	protocol            string
	source, destination netip.AddrPort
}

func connectionOf(e api.Event) connectionKey {
	return connectionKey{
		protocol:    e.Protocol,
		source:      netip.AddrPortFrom(e.Source.Address, e.Source.Port),
		destination: netip.AddrPortFrom(e.Destination.Address, e.Destination.Port),
	}
}

// newEventMerger takes how many nodes are watched. The events of a single one are not held.
func newEventMerger(nodes int) *eventMerger {
	m := &eventMerger{unpaired: map[connectionKey]*heldEvent{}}
	if nodes > 1 {
		m.hold = mergeTime
	}
	return m
}

func (m *eventMerger) add(event api.Event) {
	key := connectionOf(event)
	if twin := m.unpaired[key]; twin != nil && twin.Node != event.Node {
		if merged, ok := merge(twin.Event, event); ok {
			twin.Event = merged
			delete(m.unpaired, key)
			return
		}
	}
	held := &heldEvent{Event: event, until: time.Now().Add(m.hold)}
	m.queue = append(m.queue, held)
	m.unpaired[key] = held
}

// merge returns false unless exactly one of the events was forwarded.
func merge(a, b api.Event) (api.Event, bool) {
	sent, judged := a, b
	if b.Verdict == api.VerdictForwarded {
		sent, judged = b, a
	}
	judged.Service = sent.Service
	judged.Frontend = sent.Frontend
	judged.Decisions = slices.Concat(sent.Decisions, judged.Decisions)
	judged.Source.Name = cmp.Or(sent.Source.Name, judged.Source.Name)
	return judged, sent.Verdict == api.VerdictForwarded && judged.Verdict != api.VerdictForwarded
}

// take returns the events that have waited long enough, or else all.
func (m *eventMerger) take(all bool) (events []api.Event) {
	for len(m.queue) > 0 && (all || !time.Now().Before(m.queue[0].until)) {
		held := m.queue[0]
		m.queue = m.queue[1:]
		if key := connectionOf(held.Event); m.unpaired[key] == held {
			delete(m.unpaired, key)
		}
		events = append(events, held.Event)
	}
	return events
}
