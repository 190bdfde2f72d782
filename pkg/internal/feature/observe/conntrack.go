package observe

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/beat"
	"github.com/plait-net/plait/pkg/internal/conntrack"
)

const (
	reasonConntrackFull  = "conntrack_full"
	explainConntrackFull = "the %s conntrack table was full, so new connections failed; plaitctl doctor says who holds it"

	// fillEvery is how often the tables are read unasked, for the packets that they have refused.
	fillEvery = 10 * time.Second
	// fillTime is how long that may take. With the wait for the switch's counters, it must fit into a scrape.
	fillTime = 2 * time.Second
)

var (
	conntrackEntries = prometheus.NewDesc("plait_conntrack_entries",
		"Entries in a conntrack table, in all zones.", []string{"table"}, nil)
	conntrackLimit = prometheus.NewDesc("plait_conntrack_limit",
		"Entries that a conntrack table can hold.", []string{"table"}, nil)
	conntrackRefused = prometheus.NewDesc("plait_conntrack_full_packets_total",
		"Packets that found no room in a conntrack table.", []string{"table"}, nil)
)

// fillMonitor reads how full the conntrack tables are.
type fillMonitor struct {
	tables func() []conntrack.Table
	// onRefused is told of the packets that a table has refused since its last reading.
	onRefused func(explanation string, packets uint64)

	mu     sync.Mutex
	byName map[string]fillReading
}

type fillReading struct {
	conntrack.Fill
	// refusedTotal adds up the increases of Fill.Refused.
	refusedTotal uint64
}

func (o *observe) newFillMonitor() *fillMonitor {
	m := &fillMonitor{tables: o.deps.Bridge.ConntrackTables, byName: map[string]fillReading{}}
	m.onRefused = func(explanation string, packets uint64) {
		o.recordCounted(reasonConntrackFull, explanation, api.Call{}, packets)
	}
	o.deps.Metrics.MustRegister(m)
	return m
}

func (m *fillMonitor) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-beat.Next(fillEvery):
			m.read(ctx)
		}
	}
}

// read returns the tables that answer, by name.
func (m *fillMonitor) read(ctx context.Context) map[string]fillReading {
	ctx, cancel := context.WithTimeout(ctx, fillTime)
	defer cancel()
	m.mu.Lock()
	defer m.mu.Unlock()
	readings := map[string]fillReading{}
	for _, table := range m.tables() {
		fill, err := table.Fill(ctx)
		if err != nil {
			continue // the switch is down, which the agent reports
		}
		// What a table had refused before its first reading may be long ago.
		last, known := m.byName[table.Name()]
		reading := fillReading{Fill: fill, refusedTotal: last.refusedTotal}
		if known && fill.Refused > last.Refused {
			packets := uint64(fill.Refused - last.Refused)
			reading.refusedTotal += packets
			m.onRefused(fmt.Sprintf(explainConntrackFull, table.Name()), packets)
		}
		m.byName[table.Name()] = reading
		readings[table.Name()] = reading
	}
	return readings
}

func (*fillMonitor) Describe(chan<- *prometheus.Desc) {}

func (m *fillMonitor) Collect(out chan<- prometheus.Metric) {
	for name, reading := range m.read(context.Background()) {
		out <- prometheus.MustNewConstMetric(conntrackEntries, prometheus.GaugeValue, float64(reading.Entries), name)
		out <- prometheus.MustNewConstMetric(conntrackLimit, prometheus.GaugeValue, float64(reading.Limit), name)
		out <- prometheus.MustNewConstMetric(conntrackRefused, prometheus.CounterValue, float64(reading.refusedTotal), name)
	}
}
