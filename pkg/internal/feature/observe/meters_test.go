package observe

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
)

func receive(m *meters, port openflow.Port, copies int) {
	for range copies {
		m.received(flows.Copy{Meter: flows.FirstMeter}, flows.Sender{Port: port}, &api.Event{})
	}
}

func TestNoisySendersGetMetersOfTheirOwnWhileThereAreAnyAndUntilTheyAreCalm(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMeters(func() {})
		noisy := flows.TopicDrop.OwnRate() / 2
		for range 3 {
			receive(m, 1, noisy-1)
			m.tick()
		}
		if len(m.noisy()) != 0 {
			t.Errorf("a quiet sender has a meter: %v", m.noisy())
		}
		for port := range openflow.Port(100) {
			receive(m, port, noisy)
		}
		distinct := map[openflow.MeterID]bool{}
		for _, sender := range m.noisy() {
			distinct[sender.Meter] = true
		}
		if pool := len(flows.TopicDrop.OwnMeters()); len(distinct) != pool || len(m.noisy()) != pool {
			t.Errorf("the senders have %v", m.noisy())
		}
		time.Sleep(calmTime + time.Second)
		receive(m, 1, noisy)
		m.tick()
		if left := m.noisy(); len(left) != 1 || left[0].Port != 1 {
			t.Errorf("a minute later they have %v", left)
		}
	})
}

func TestEachLostCopyIsReportedOnceWhereverItWasLost(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := newMeters(func() {})
		read := func(what string, packets, dropped, want uint64) {
			t.Helper()
			var got uint64
			counts := map[openflow.MeterID]openflow.MeterCount{flows.FirstMeter: {Packets: packets, Dropped: dropped}}
			for _, l := range m.losses(counts) {
				got += l.packets
			}
			if got != want {
				t.Errorf("%s: %d are lost, in place of %d", what, got, want)
			}
		}
		m.begin(map[openflow.MeterID]openflow.MeterCount{flows.FirstMeter: {Packets: 1000, Dropped: 500}})
		receive(m, 1, 2)
		read("the meter drops some, and others are on their way", 1010, 503, 3)
		receive(m, 1, 1)
		time.Sleep(transitTime)
		read("four never come", 1010, 503, 4)
		time.Sleep(transitTime)
		read("nothing happens", 1010, 503, 0)
		read("the meter is made anew", 2, 1, 1)
	})
}
