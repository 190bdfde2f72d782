package agent

import (
	"context"
	"maps"
	"net/netip"
	"strings"
	"testing"

	"go.uber.org/zap"

	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/events"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// smallSwitch has room for only so many meters. A real one has room for too many to fill in a test.
type smallSwitch struct {
	room   int
	meters map[openflow.MeterID]openflow.Meter
}

func (s *smallSwitch) Meters(context.Context) (map[openflow.MeterID]openflow.Meter, error) {
	return maps.Clone(s.meters), nil
}

func (s *smallSwitch) AddMeter(ctx context.Context, id openflow.MeterID, meter openflow.Meter) error {
	const meterModFailed, outOfMeters = 12, 10
	if len(s.meters) == s.room {
		return openflow.Error{Type: meterModFailed, Code: outOfMeters}
	}
	return s.ModifyMeter(ctx, id, meter)
}

func (s *smallSwitch) ModifyMeter(_ context.Context, id openflow.MeterID, meter openflow.Meter) error {
	s.meters[id] = meter
	return nil
}

func (s *smallSwitch) DeleteMeter(_ context.Context, id openflow.MeterID) error {
	delete(s.meters, id)
	return nil
}

func TestRefusedMeterCostsOnlyItsOwnPodItsLimit(t *testing.T) {
	l := &loop{agent: &agent{flags: &config.Flags{}, events: events.NewLog("", zap.NewNop(), nil)}}
	limit := api.Bandwidth{EgressKbps: 2000}
	l.ports.pods = []pods.Pod{
		{Link: "first", Addresses: []netip.Addr{netip.MustParseAddr("10.0.0.2")}, Bandwidth: limit},
		{Link: "second", Addresses: []netip.Addr{netip.MustParseAddr("10.0.0.3")}, Bandwidth: limit},
	}
	l.ports.numbers = map[string]ovs.PortState{"first": {Number: 3}, "second": {Number: 4}}
	l.wantPodFlows()
	allFlows := l.flows.table.Len()

	conn := &smallSwitch{meters: map[openflow.MeterID]openflow.Meter{}}
	for _, room := range []int{1, 2} {
		conn.room = room
		if _, err := l.flows.meters.read(t.Context(), conn); err != nil {
			t.Fatal(err)
		}
		if err := l.installMeters(t.Context(), conn); err != nil {
			t.Fatal(err)
		}
		metered := 0
		for flow := range l.flows.table.All() {
			metered += strings.Count(flow.String(), "meter:")
		}
		if metered != room || l.flows.table.Len() != allFlows {
			t.Errorf("with room for %d meters, %d of %d flows use one", room, metered, l.flows.table.Len())
		}
		first, second := l.flows.wanted["first"].meterErr, l.flows.wanted["second"].meterErr
		if first != nil || (second != nil) != (room == 1) {
			t.Errorf("with room for %d meters, the pods' errors are %v and %v", room, first, second)
		}
	}
}
