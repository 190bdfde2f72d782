package cli

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/plait-net/plait/pkg/api"
)

func TestEventsOfBothNodesBecomeOneInEitherOrder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		event := func(node string, verdict api.Verdict, port uint16, service string) api.Event {
			return api.Event{Node: node, Verdict: verdict, Call: api.Call{Source: api.Party{Port: port}, Service: service}}
		}
		m := newEventMerger(2)
		m.add(event("east", api.VerdictForwarded, 1, "db"))
		m.add(event("west", api.VerdictDropped, 2, ""))
		m.add(event("east", api.VerdictAudited, 3, "db"))
		m.add(event("east", api.VerdictForwarded, 4, "db"))
		m.add(event("west", api.VerdictAllowed, 1, ""))
		m.add(event("east", api.VerdictForwarded, 2, "db"))
		m.add(event("west", api.VerdictDropped, 3, ""))
		if early := m.take(false); len(early) > 0 {
			t.Errorf("%v did not wait", early)
		}
		time.Sleep(mergeTime)
		var got []string
		for _, e := range m.take(false) {
			got = append(got, fmt.Sprintf("%d %s %s", e.Source.Port, e.Verdict, e.Service))
		}
		const want = "1 allowed db,2 dropped db,3 audited db,4 forwarded db,3 dropped "
		if strings.Join(got, ",") != want || len(m.unpaired) > 0 {
			t.Errorf("they become %q, and %d are kept", got, len(m.unpaired))
		}
	})
}

func TestWatchPrintsNamesAsText(t *testing.T) {
	const hostile = "shop/\x1b[2J\u009b\nweb"
	party := api.Party{Kind: api.PartyPod, Name: hostile}
	for _, f := range []format{"", formatWide, formatJSON, formatYAML} {
		var text bytes.Buffer
		w := watchOptions{options: &options{format: f, out: &printer{Writer: bufio.NewWriter(&text)}}}
		event := api.Event{Node: hostile, Reason: hostile, Policies: []string{hostile}, Call: api.Call{Source: party}}
		event.Decisions = []api.Decision{{Policy: hostile, RuleName: hostile}}
		w.printEvent(event)
		w.printGap(api.Gap{LeftOut: 1, Sender: party, Cause: hostile})
		err := w.out.Flush()
		twoLines := f == formatYAML || strings.Count(text.String(), "\n") == 2
		plain := strings.Contains(text.String(), "shop/") && !strings.ContainsAny(text.String(), "\x1b\u009b")
		if err != nil || !twoLines || !plain {
			t.Errorf("the format %q gives %q: %v", f, text.String(), err)
		}
	}
}

func TestWatchOfAnAgentThatHangsEndsWithAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		output, input := io.Pipe()
		go func() {
			for _, line := range []string{"{}", "{}", `{"gap": {}}`} {
				time.Sleep(silenceLimit - time.Second)
				_, _ = io.WriteString(input, line)
			}
		}()
		seen := 0
		err := readSightings(output, func(cause error) { _ = input.CloseWithError(cause) }, func(api.Sighting) { seen++ })
		if seen != 1 || !strings.Contains(fmt.Sprint(err), "silent") {
			t.Errorf("it has seen %d lines, and ends with %v", seen, err)
		}
	})
}

func TestStreamEndsWithItsInputOrWithSilence(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		done := make(chan struct{})
		time.AfterFunc(time.Hour, func() { close(done) })
		if err := awaitSilence(heartbeat{done}, silenceLimit); err != nil {
			t.Errorf("a client with a heartbeat gets %v", err)
		}
		silent, client := io.Pipe()
		defer client.Close()
		if err := awaitSilence(silent, silenceLimit); err == nil {
			t.Error("a silent client gets no error")
		}
	})
}
