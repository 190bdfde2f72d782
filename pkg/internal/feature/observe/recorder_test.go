package observe

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/testutil"

	"github.com/plait-net/plait/pkg/api"
)

func drop(pod string, sourcePort, port uint16) api.Event {
	return api.Event{Time: time.Now(), Count: 1, Verdict: api.VerdictDropped, Reason: "no_route", Call: api.Call{
		Source:      api.Party{Kind: api.PartyPod, Name: pod, Node: "east", Port: sourcePort},
		Destination: api.Party{Port: port},
	}}
}

func newKeepingRecorder() *recorder {
	r := newRecorder("east", func() {})
	r.keepHistory(true)
	time.Sleep(time.Hour)
	return r
}

// remembered returns the events of the last ten minutes, and the causes of its gaps.
func remembered(r *recorder) (events []api.Event, causes string) {
	past, _, _ := r.open(api.WatchRequest{Since: 10 * time.Minute})
	for _, line := range past {
		if line.Event != nil {
			events = append(events, *line.Event)
		} else {
			causes += line.Gap.Cause
		}
	}
	return events, causes
}

func TestHistorySumsUpAttemptsUntilThereIsAPause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newKeepingRecorder()
		r.add(drop("shop/old", 1, 80))
		time.Sleep(time.Hour)
		first := time.Now()
		for attempt := range uint16(3) {
			r.add(drop("shop/web", attempt, 80))
			time.Sleep(time.Second)
		}
		time.Sleep(spellBreak)
		r.add(drop("shop/web", 9, 80))
		events, causes := remembered(r)
		if len(events) != 2 || events[0].Count != 3 || !events[0].First.Equal(first) || events[1].Count != 1 || causes != "" {
			t.Errorf("it has %+v, and the gaps %q", events, causes)
		}
	})
}

func TestHistoryIsBoundedAndAScanTakesNoOtherPodsRoom(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newKeepingRecorder()
		r.add(drop("shop/web", 1, 80))
		for port := range uint16(2 * mostEntries) {
			r.add(drop("ops/scanner", 1, port))
		}
		events, causes := remembered(r)
		if len(events) != 1+mostPerSender || events[0].Source.Name != "shop/web" || !strings.Contains(causes, "make room") {
			t.Errorf("it has %d events, the first from %s, and the gaps %q", len(events), events[0].Source.Name, causes)
		}
		for i := range 2 * mostEntries {
			r.add(drop(fmt.Sprint("jobs/", i), 1, 80))
			r.addGap(api.Gap{Cause: fmt.Sprint(i)})
		}
		h := r.history
		sizes := []int{h.all.Len(), len(h.latest), len(h.bySender), len(h.gaps)}
		if !slices.Equal(sizes, []int{mostEntries, mostEntries, mostEntries, mostGaps}) {
			t.Errorf("its events, keys, senders and gaps number %v", sizes)
		}
	})
}

func TestWatcherGetsADropAtOnceAndItsRepeatsSummedUp(t *testing.T) {
	r := newRecorder("east", func() {})
	_, w, _ := r.open(api.WatchRequest{Follow: true})
	connection := drop("shop/web", 2, 80)
	connection.Verdict = api.VerdictAllowed
	for range 5 {
		r.add(drop("shop/web", 1, 80))
		r.add(connection)
	}
	r.tick()
	r.tick()
	var got []string
	for len(w.lines) > 0 {
		event := (<-w.lines).Event
		got = append(got, fmt.Sprint(event.Verdict, " ", event.Count))
	}
	if want := "[dropped 1 allowed 1 dropped 4]"; fmt.Sprint(got) != want {
		t.Errorf("it gets %v in place of %s", got, want)
	}
}

func TestDropsByDifferentRulesAreNotSummedUp(t *testing.T) {
	r := newRecorder("east", func() {})
	r.keepHistory(true)
	_, w, _ := r.open(api.WatchRequest{Follow: true})
	for _, policy := range []string{"old", "old", "new"} {
		event := drop("shop/web", 1, 80)
		event.Decisions = []api.Decision{{Policy: policy}}
		r.add(event)
	}
	events, _ := remembered(r)
	if len(events) != 2 || events[0].Count != 2 || events[1].Decisions[0].Policy != "new" || len(w.lines) != 2 {
		t.Errorf("the history has %+v, and a watcher gets %d lines at once", events, len(w.lines))
	}
}

func TestWatchersAreFewAndOneThatDoesNotReadHoldsNothingUp(t *testing.T) {
	r := newRecorder("east", func() {})
	var w *watcher
	for range mostWatchers {
		_, w, _ = r.open(api.WatchRequest{Follow: true, Dropped: true})
	}
	if _, _, err := r.open(api.WatchRequest{Follow: true}); err == nil || r.wanted() != liveDrops {
		t.Errorf("one more watcher gets %v, and the detail is %d", err, r.wanted())
	}
	const events = mostRepeats + 10
	for port := range uint16(events) {
		r.add(drop("shop/web", 1, port))
	}
	if w.missed.Load() != events-watcherQueue || len(r.repeats) != mostRepeats {
		t.Errorf("it has missed %d, and %d repeats are kept", w.missed.Load(), len(r.repeats))
	}
}

func TestNamespaceLabelsAreBoundedAndExpire(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMetrics(prometheus.NewRegistry())
		for i := range 3 * mostNamespaces {
			m.count(drop(fmt.Sprint("team-", i, "/web"), 1, 80), "east")
		}
		m.count(drop("shop/far", 1, 80), "west")
		others := testutil.ToFloat64(m.dropped.WithLabelValues(otherNamespaces, "no_route"))
		if series := testutil.CollectAndCount(m.dropped); series != mostNamespaces+1 || others != 2*mostNamespaces {
			t.Errorf("there are %d series, and %v packets of other namespaces", series, others)
		}
		time.Sleep(namespaceLife + time.Second)
		m.tick()
		if series := testutil.CollectAndCount(m.dropped); series != 0 {
			t.Errorf("%d series are left", series)
		}
	})
}

func TestWatchersHearThatTheSwitchRefusesToCopy(t *testing.T) {
	r := newRecorder("east", func() {})
	_, early, _ := r.open(api.WatchRequest{Follow: true})
	r.setOutage("the switch", errors.New("no meters"))
	r.setOutage("the switch", errors.New("no meters"))
	late, _, _ := r.open(api.WatchRequest{Follow: true})
	if len(early.lines) != 1 || len(late) != 1 || !strings.Contains(late[0].Gap.Cause, "no meters") {
		t.Errorf("one that watches gets %d lines, and a later one %+v", len(early.lines), late)
	}
}
