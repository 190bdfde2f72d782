package observe

import (
	"container/list"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/plait-net/plait/pkg/api"
)

// The limits of the history.
const (
	mostEntries   = 4096
	mostPerSender = 256
	mostGaps      = 64
	// spellBreak is the pause after which the same drop, or gap, is a new entry.
	spellBreak = time.Minute
)

// likeness is all that makes events the same to a reader.
type likeness struct {
	verdict api.Verdict
	reason  string
	call    api.Call
	// decisions is the event's as text, since a key cannot hold a list.
	decisions string
}

func likenessOf(e api.Event) likeness {
	like := likeness{verdict: e.Verdict, reason: e.Reason, call: e.Call}
	if len(e.Decisions) > 0 {
		like.decisions = fmt.Sprint(e.Decisions)
	}
	return like
}

// historyKey leaves the source port out, since a client that tries again takes another.
func historyKey(e api.Event) likeness {
	e.Source.Port = 0
	return likenessOf(e)
}

func isDrop(e api.Event) bool {
	return e.Verdict == api.VerdictDropped || e.Verdict == api.VerdictAudited
}

// sum returns a later event with the packets of an earlier one added.
func sum(earlier, later api.Event) api.Event {
	later.Count += earlier.Count
	later.First = earlier.First
	if later.First.IsZero() {
		later.First = earlier.Time
	}
	return later
}

// historySender tells apart the senders that have room of their own. All that are no pods share the zero value.
type historySender struct {
	name    string
	address netip.Addr
}

func senderOf(e api.Event) historySender {
	switch {
	case e.Source.Kind != api.PartyPod:
		return historySender{}
	case e.Source.Name != "":
		return historySender{name: e.Source.Name}
	}
	return historySender{address: e.Source.Address}
}

// history has the recent drops, with like ones summed up.
type history struct {
	begunAt time.Time
	// all has each *entry, the least recent first, and so has each sender's list.
	all      list.List
	bySender map[historySender]*list.List
	latest   map[likeness]*entry
	gaps     []api.Gap
	// forgottenUntil is the time of the latest event or gap that had to make room.
	forgottenUntil time.Time
}

type entry struct {
	event           api.Event
	inAll, inSender *list.Element
}

func newHistory() *history {
	return &history{begunAt: time.Now(), bySender: map[historySender]*list.List{}, latest: map[likeness]*entry{}}
}

func (h *history) add(event api.Event) {
	key, sender := historyKey(event), senderOf(event)
	if same := h.latest[key]; same != nil && event.Time.Sub(same.event.Time) < spellBreak {
		same.event = sum(same.event, event)
		h.all.MoveToBack(same.inAll)
		h.bySender[sender].MoveToBack(same.inSender)
		return
	}
	if h.bySender[sender] == nil {
		h.bySender[sender] = list.New()
	}
	own := h.bySender[sender]
	e := &entry{event: event}
	e.inAll = h.all.PushBack(e)
	e.inSender = own.PushBack(e)
	h.latest[key] = e
	switch {
	case own.Len() > mostPerSender:
		h.forget(own.Front().Value.(*entry))
	case h.all.Len() > mostEntries:
		h.forget(h.all.Front().Value.(*entry))
	}
}

func (h *history) forget(e *entry) {
	key, sender := historyKey(e.event), senderOf(e.event)
	h.all.Remove(e.inAll)
	h.bySender[sender].Remove(e.inSender)
	if h.bySender[sender].Len() == 0 {
		delete(h.bySender, sender)
	}
	if h.latest[key] == e {
		delete(h.latest, key)
	}
	h.noteForgotten(e.event.Time)
}

func (h *history) noteForgotten(t time.Time) {
	if t.After(h.forgottenUntil) {
		h.forgottenUntil = t
	}
}

func (h *history) addGap(gap api.Gap) {
	i := slices.IndexFunc(h.gaps, func(g api.Gap) bool {
		return g.Cause == gap.Cause && g.Sender == gap.Sender && gap.Time.Sub(g.Time) < spellBreak
	})
	if i >= 0 {
		gap.LeftOut += h.gaps[i].LeftOut
		h.gaps = slices.Delete(h.gaps, i, i+1)
	}
	h.gaps = append(h.gaps, gap)
	if len(h.gaps) > mostGaps {
		h.noteForgotten(h.gaps[0].Time)
		h.gaps = slices.Delete(h.gaps, 0, 1)
	}
}

// since returns the events whose last packet came after a time, the oldest first, and then what they lack.
func (h *history) since(start time.Time) (events []api.Event, gaps []api.Gap) {
	for element := h.all.Front(); element != nil; element = element.Next() {
		if event := element.Value.(*entry).event; event.Time.After(start) {
			events = append(events, event)
		}
	}
	if h.begunAt.After(start) {
		gaps = append(gaps, api.Gap{Time: h.begunAt, Cause: "the agent has kept drops only since this time"})
	}
	if h.forgottenUntil.After(start) {
		gaps = append(gaps, api.Gap{Time: h.forgottenUntil, Cause: "some drops up to this time had to make room for newer ones"})
	}
	for _, gap := range h.gaps {
		if gap.Time.After(start) {
			gaps = append(gaps, gap)
		}
	}
	return events, gaps
}
