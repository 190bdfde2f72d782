package engine

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// SecondsBuckets are those of every histogram of time, from a quarter of a millisecond to 16 seconds.
var SecondsBuckets = prometheus.ExponentialBuckets(0.00025, 2, 17)

type metrics struct {
	bundleSize, commitTime prometheus.Histogram
}

func newMetrics(registry prometheus.Registerer) metrics {
	with := promauto.With(registry)
	return metrics{
		bundleSize: with.NewHistogram(prometheus.HistogramOpts{
			Name:    "plait_bundle_flow_changes",
			Help:    "Flow changes in each bundle.",
			Buckets: prometheus.ExponentialBuckets(2, 4, 9),
		}),
		commitTime: with.NewHistogram(prometheus.HistogramOpts{
			Name:    "plait_commit_seconds",
			Help:    "Time that the switch takes to commit a bundle.",
			Buckets: SecondsBuckets,
		}),
	}
}
