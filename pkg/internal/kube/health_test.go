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

func TestSinkIsNotCurrentWhileALateWatchCatchesUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var h health
		h.listArrived()
		h.awaitReplay()
		h.watchOpened(false)
		atOnce := h.current()
		time.Sleep(replayTime)
		if atOnce || !h.current() {
			t.Errorf("it is current at once: %t, and after the replay: %t", atOnce, h.current())
		}
	})
}
