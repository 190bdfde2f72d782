package server

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/events"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// Router is a feature with routes on the socket.
type Router interface {
	AddRoutes(*http.ServeMux)
}

// Deps is what the server tells of.
type Deps struct {
	Flags    *config.Flags
	Version  string
	Log      *zap.Logger
	Events   *events.Log
	Journal  *keep.Journal
	Metrics  *prometheus.Registry
	Engine   *engine.Engine
	Features []engine.Feature
	// ReadFlows returns the switch's flows of some kinds, with their counters.
	ReadFlows func(context.Context, ...flows.Kind) ([]openflow.Entry, error)
}

// Server answers for one agent.
type Server struct {
	deps         Deps
	socket, port net.Listener
}

// New returns a server that does not listen yet.
func New(deps Deps) *Server {
	s := &Server{deps: deps}
	deps.Metrics.MustRegister(statusCollector{s}, newDropCollector(deps))
	return s
}

func (s *Server) healthRoutes() *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("GET /healthz", probe(s.deps.Engine.Stuck))
	mux.Handle("GET /readyz", probe(s.unready))
	options := promhttp.HandlerOpts{MaxRequestsInFlight: 4, DisableCompression: true}
	mux.Handle("GET /metrics", promhttp.HandlerFor(s.deps.Metrics, options))
	return mux
}

func (s *Server) socketRoutes() *http.ServeMux {
	mux := s.healthRoutes()
	mux.Handle("GET /v1/status", JSON(func(*http.Request) (api.Status, error) { return s.status(), nil }))
	mux.Handle("GET /v1/flows", JSON(s.listFlows))
	mux.Handle("POST /v1/pause", JSON(s.pause))
	for _, feature := range s.deps.Features {
		if router, ok := feature.(Router); ok {
			router.AddRoutes(mux)
		}
	}
	return mux
}

func probe(check func() error) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		if err := check(); err != nil {
			http.Error(w, events.OneLine(err.Error()), http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok")
	}
}

func (s *Server) unready() error {
	if err := s.deps.Engine.Stalled(); err != nil {
		return err
	}
	return s.deps.Engine.State().Unready
}

// status completes the engine's with what can be read at any time.
func (s *Server) status() api.Status {
	status := s.deps.Engine.State().Status()
	if err := s.deps.Engine.Stalled(); err != nil {
		status.Ready = false
		status.Reason = err.Error()
	}
	flags := s.deps.Flags
	status.Node = flags.NodeName
	status.Version = s.deps.Version
	status.Paths = api.Paths{
		OVSRunDir: flags.OVSRunDir,
		CNIConf:   flags.CNIConf,
		CNIBinDir: flags.CNIBinDir,
		HostRoot:  flags.HostRoot,
	}

	journal := s.deps.Journal.Summary()
	status.PausedUntil = journal.PausedUntil
	status.Counters.Repairs = journal.Repairs
	for _, subject := range journal.Fights {
		status.Warnings = append(status.Warnings, "in a fight with another program over the "+subject)
	}
	return status
}

// The vocabularies that need a name.
const (
	newest       = 0
	firstRelease = 1
)

// vocabularyOf returns the vocabulary in which a client reads flows. plaitctl compares
// our text with its own text of the switch's flows, so both must name the same things.
func vocabularyOf(r *http.Request) (int, error) {
	text := r.URL.Query().Get("vocabulary")
	if text == "" && strings.HasPrefix(r.UserAgent(), "Go-http-client/") {
		return firstRelease, nil // its client asks for none
	}
	if text == "" {
		return newest, nil
	}
	vocabulary, err := strconv.Atoi(text)
	if err != nil || vocabulary < 0 {
		return 0, Errorf(api.CodeInvalid, "a vocabulary is a number from 0; %.40q is not that", text)
	}
	return vocabulary, nil
}

func (s *Server) listFlows(r *http.Request) ([]string, error) {
	vocabulary, err := vocabularyOf(r)
	if err != nil {
		return nil, err
	}
	wanted, err := s.deps.Engine.Flows(r.Context())
	if err != nil {
		return nil, Errorf(api.CodeUnavailable, "%v", err)
	}
	// That release would report the flows that the switch has learned as unwanted.
	if vocabulary == firstRelease {
		learned, _ := s.deps.ReadFlows(r.Context(), flows.KindLearned) // a switch that is down has none
		for _, entry := range learned {
			wanted = append(wanted, entry.Flow)
		}
	}
	texts := make([]string, len(wanted))
	for i, flow := range wanted {
		texts[i] = flow.Text(vocabulary)
	}
	slices.Sort(texts)
	return texts, nil
}

func (s *Server) pause(r *http.Request) (struct{}, error) {
	const longest = 24 * time.Hour
	text := r.URL.Query().Get("for")
	duration, err := time.ParseDuration(text)
	if err != nil || duration < 0 || duration > longest {
		return struct{}{}, Errorf(api.CodeInvalid, "a pause lasts from 0s to 24h, written like 10m; %.40q is not that", text)
	}
	s.deps.Journal.Pause(duration)
	if duration > 0 {
		s.deps.Events.Warn("RepairPaused", fmt.Sprintf("repair is paused for %s", duration))
	} else {
		s.deps.Log.Info("repair goes on")
	}
	s.deps.Engine.Wake()
	return struct{}{}, nil
}
