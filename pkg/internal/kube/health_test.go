package kube

import (
	"errors"
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlyTheFirstWatchAfterAListFollowsIt(t *testing.T) {
	listed := (*health).listArrived
	opened := func(h *health) { h.watchOpened(false) }
	openedWithList := func(h *health) { h.watchOpened(true) }
	closed := (*health).watchClosed
	failed := func(h *health) { h.setRequestErr(errors.New("throttled")) }
	answered := func(h *health) { h.setRequestErr(nil) }
	for name, c := range map[string]struct {
		steps []func(*health)
		want  bool
	}{
		"no list":                 {nil, false},
		"a list":                  {[]func(*health){listed, answered}, true},
		"a list and a failure":    {[]func(*health){listed, failed, answered}, false},
		"a list and a watch":      {[]func(*health){listed, opened, closed}, false},
		"a watch with its list":   {[]func(*health){openedWithList, listed, closed}, false},
		"a new list after faults": {[]func(*health){listed, opened, closed, failed, listed}, true},
	} {
		var h health
		for _, step := range c.steps {
			step(&h)
		}
		if got := h.followsList(); got != c.want {
			t.Errorf("after %s, the next watch follows a list: %t", name, got)
		}
	}
}

// lateWatch returns the health of a watch that has just opened, so long after its list.
func lateWatch(late time.Duration) *health {
	h := &health{}
	h.listArrived()
	time.Sleep(late)
	h.beginReplay()
	h.watchOpened(false)
	return h
}

func TestLateWatchGetsAsLongToCatchUpAsItWasLate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for late, wait := range map[time.Duration]time.Duration{3 * time.Second: 3 * time.Second, time.Hour: longestReplay} {
			h := lateWatch(late)
			time.Sleep(wait - time.Millisecond)
			before := h.current()
			time.Sleep(time.Millisecond)
			if before || !h.current() {
				t.Errorf("a watch that is %s late is current before %s: %t, and then: %t", late, wait, before, h.current())
			}
		}
	})
}

func TestWatchThatEndsBeforeItHasCaughtUpLeadsToANewList(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		h := lateWatch(3 * time.Second)
		h.watchClosed()
		if !h.hadGap() || h.followsList() {
			t.Error("the next watch would go on without a list")
		}
		markCurrent(h)
		if !h.current() {
			t.Error("the new list waits for the old watch")
		}
	})
}
