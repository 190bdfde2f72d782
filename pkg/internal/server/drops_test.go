package server

import (
	"context"
	"errors"
	"net/netip"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/engine/enginetest"
)

// hostCounter is a feature with one counter, for the same reason as the switch's.
type hostCounter struct {
	enginetest.Script
	packets uint64
}

func (c *hostCounter) Drops() []DropCount {
	return []DropCount{{Reason: "egress_policy", Packets: c.packets}}
}

func TestDropsAddUpThoughTheirCountersComeAndGo(t *testing.T) {
	var ofPods []uint64
	read := func(context.Context, ...flows.Kind) (entries []openflow.Entry, err error) {
		if ofPods == nil {
			return nil, errors.New("the switch is down")
		}
		for i, packets := range ofPods {
			flow := flows.Policies{}.IsolationFlow(flows.Egress, netip.AddrFrom4([4]byte{10, 0, 0, byte(i)}))
			entries = append(entries, openflow.Entry{Flow: flow, Packets: packets})
		}
		return entries, nil
	}
	host := &hostCounter{}
	registry := prometheus.NewRegistry()
	registry.MustRegister(newDropCollector(Deps{ReadFlows: read, Features: []engine.Feature{host}}))
	for _, step := range []struct {
		what   string
		ofPods []uint64
		inHost uint64
		want   float64
	}{
		{"at first", []uint64{10, 20}, 5, 35},
		{"a pod leaves", []uint64{11}, 5, 36},
		{"nothing can be read", nil, 0, 36},
		{"all can again", []uint64{12}, 6, 38},
		{"both start again", []uint64{2}, 1, 41},
	} {
		ofPods, host.packets = step.ofPods, step.inHost
		families, err := registry.Gather()
		if err != nil {
			t.Fatal(err)
		}
		if got := families[0].Metric[0].Counter.GetValue(); got != step.want {
			t.Errorf("%s, the total is %v, want %v", step.what, got, step.want)
		}
	}
}
