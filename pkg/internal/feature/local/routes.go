package local

import (
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/server"
)

func (l *local) AddRoutes(mux *http.ServeMux) {
	mux.Handle("GET /v1/pods", server.JSON(l.listPods))
	mux.HandleFunc("POST /v1/pods", l.serveAdd)
	mux.Handle("GET /v1/pods/{link}", timed(l.cniTime, "check", l.checkPod))
	mux.Handle("DELETE /v1/pods/{link}", timed(l.cniTime, "del", l.deletePod))
	mux.Handle("POST /v1/gc", timed(l.cniTime, "gc", l.collectGarbage))
}

func newCNIHistogram(registry prometheus.Registerer) *prometheus.HistogramVec {
	histogram := promauto.With(registry).NewHistogramVec(prometheus.HistogramOpts{
		Name:    "plait_cni_seconds",
		Help:    "Time that the agent takes to serve the CNI plugin.",
		Buckets: engine.SecondsBuckets,
	}, []string{"verb", "result"})
	// A series that starts at zero lets a rate see its first increase.
	histogram.WithLabelValues("add", "ok")
	histogram.WithLabelValues("add", "error")
	return histogram
}

// timed makes the route for one of CNI's verbs.
func timed[T any](histogram *prometheus.HistogramVec, verb string, handle func(*http.Request) (T, error)) http.Handler {
	return server.JSON(func(r *http.Request) (T, error) {
		start := time.Now()
		value, err := handle(r)
		result := "ok"
		if err != nil {
			result = "error"
		}
		histogram.WithLabelValues(verb, result).Observe(time.Since(start).Seconds())
		return value, err
	})
}

func (l *local) listPods(*http.Request) ([]api.Pod, error) {
	state := l.deps.Engine.State()
	list := []api.Pod{}
	for _, pod := range l.registry.List() {
		at, _ := state.Attachment(pod.Link)
		problem := outdatedReason(pod, &state.Plan)
		if at.MeterErr != nil {
			problem = "runs without its bandwidth limits: " + at.MeterErr.Error()
		}
		if err := state.Detached(pod); err != nil {
			problem = "is not attached: " + err.Error()
		}
		list = append(list, api.Pod{
			Link:      pod.Link,
			Name:      pod.Name,
			Addresses: pod.Addresses,
			MTU:       pod.MTU,
			Bandwidth: pod.Bandwidth,
			Port:      int(at.Number),
			Problem:   problem,
		})
	}
	return list, nil
}
