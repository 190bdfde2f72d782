package server

import (
	"context"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/bridge"
)

// DropCounter is a feature that drops packets in the host.
type DropCounter interface {
	// Drops reads its counters. It is called on the goroutine that serves a scrape.
	Drops() []DropCount
}

// DropCount is the reading of one of the host's counters.
type DropCount struct {
	// No other counter in the host has both the same Reason and the same Audited.
	Reason string
	// Audited is true if the packets were only counted.
	Audited bool
	// Packets is 0 if the counter could not be read.
	Packets uint64
}

var (
	droppedPackets = prometheus.NewDesc("plait_dropped_packets_total",
		"Packets that were dropped.", []string{"reason"}, nil)
	auditedPackets = prometheus.NewDesc("plait_audited_packets_total",
		"Packets that enforcing policies would drop.", []string{"reason"}, nil)
)

// series is one line of the metrics.
type series struct {
	reason  string
	audited bool
}

// dropCollector adds up the counters of the switch and the host. Those vanish with their flow
// or table, and may be out of reach, so it adds only their increase to totals that never fall.
type dropCollector struct {
	deps Deps

	mu     sync.Mutex
	totals map[series]uint64
	// The readings at the last scrape.
	lastOfFlow map[openflow.Flow]uint64
	lastInHost map[series]uint64
}

func newDropCollector(deps Deps) *dropCollector {
	return &dropCollector{deps: deps, totals: map[series]uint64{}, lastInHost: map[series]uint64{}}
}

func (*dropCollector) Describe(chan<- *prometheus.Desc) {}

func (c *dropCollector) Collect(out chan<- prometheus.Metric) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.readSwitch()
	c.readHost()
	for s, packets := range c.totals {
		metric := droppedPackets
		if s.audited {
			metric = auditedPackets
		}
		out <- prometheus.MustNewConstMetric(metric, prometheus.CounterValue, float64(packets), s.reason)
	}
}

func (c *dropCollector) readSwitch() {
	ctx, cancel := context.WithTimeout(context.Background(), bridge.AnswerTime)
	defer cancel()
	entries, err := c.deps.ReadFlows(ctx, flows.KindDrop, flows.KindAudit)
	if err != nil {
		return // the next scrape catches up
	}
	readings := make(map[openflow.Flow]uint64, len(entries))
	for _, entry := range entries {
		reason, dropped := flows.DropOf(entry.Cookie)
		_, audited := flows.AuditOf(entry.Cookie)
		if dropped || audited {
			c.totals[series{reason.String(), audited}] += increase(c.lastOfFlow[entry.Flow], entry.Packets)
			readings[entry.Flow] = entry.Packets
		}
	}
	c.lastOfFlow = readings
}

func (c *dropCollector) readHost() {
	for _, feature := range c.deps.Features {
		counter, ok := feature.(DropCounter)
		if !ok {
			continue
		}
		for _, count := range counter.Drops() {
			s := series{count.Reason, count.Audited}
			c.totals[s] += increase(c.lastInHost[s], count.Packets)
			if count.Packets > 0 {
				c.lastInHost[s] = count.Packets
			}
		}
	}
}

// increase takes a counter that has fallen to have started again at zero.
func increase(before, now uint64) uint64 {
	if now < before {
		return now
	}
	return now - before
}
