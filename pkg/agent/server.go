package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/events"
)

type server struct {
	listener net.Listener
	handler  http.Handler
}

func (s server) run(ctx context.Context) error {
	h := &http.Server{
		Handler: s.handler, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: time.Minute,
		BaseContext: func(net.Listener) context.Context { return ctx },
	}
	defer context.AfterFunc(ctx, func() { _ = h.Close() })()
	if err := h.Serve(s.listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

// listen opens the socket, and the TCP port that serves health and metrics alone.
func (a *agent) listen() ([]server, error) {
	path := socketPath(a.flags)
	_ = os.Remove(path) // the lock shows that its agent is gone
	socket, err := net.Listen("unix", path)
	if err == nil {
		err = os.Chmod(path, 0o600)
	}
	if err != nil {
		return nil, fmt.Errorf("open the agent's socket: %w", err)
	}
	servers := []server{{socket, a.socketRoutes()}}
	if a.flags.HealthAddress != "" {
		port, err := net.Listen("tcp", a.flags.HealthAddress)
		if err != nil {
			return nil, errors.Join(fmt.Errorf("serve health and metrics (see --health-address): %w", err), socket.Close())
		}
		servers = append(servers, server{port, a.healthRoutes()})
	}
	return servers, nil
}

func (a *agent) healthRoutes() *http.ServeMux {
	mux := http.NewServeMux()
	// A restart cures neither the API server nor OVS, so liveness asks about neither.
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := a.state.Load().unready; err != nil {
			http.Error(w, events.OneLine(err.Error()), http.StatusServiceUnavailable)
			return
		}
		_, _ = fmt.Fprintln(w, "ok")
	})
	mux.Handle("GET /metrics", a.metrics.handler())
	return mux
}

func (a *agent) socketRoutes() *http.ServeMux {
	mux := a.healthRoutes()
	mux.Handle("GET /v1/status", route(func(*http.Request) (api.Status, error) { return a.status(), nil }))
	mux.Handle("GET /v1/nodes", route(a.listNodes))
	mux.Handle("GET /v1/flows", route(a.listFlows))
	mux.Handle("GET /v1/policies", route(a.listPolicies))
	mux.Handle("POST /v1/egress-rule", route(a.egressRule))
	mux.Handle("POST /v1/pause", route(a.pause))
	mux.Handle("GET /v1/pods", route(a.listPods))
	mux.HandleFunc("POST /v1/pods", a.serveAdd)
	mux.Handle("GET /v1/pods/{link}", route(timed(a, "check", a.checkPod)))
	mux.Handle("DELETE /v1/pods/{link}", route(timed(a, "del", a.deletePod)))
	mux.Handle("POST /v1/gc", route(timed(a, "gc", a.collect)))
	return mux
}

var statusCodes = map[api.Code]int{
	api.CodeUnavailable: http.StatusServiceUnavailable, api.CodeInvalid: http.StatusBadRequest, api.CodeUnknown: http.StatusNotFound,
	api.CodeFull: http.StatusConflict, api.CodeStorage: http.StatusInsufficientStorage, api.CodeInternal: http.StatusInternalServerError,
}

func route[T any](handle func(*http.Request) (T, error)) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		const maxRequest = 4 << 20
		r.Body = http.MaxBytesReader(w, r.Body, maxRequest)
		result, err := handle(r)
		w.Header().Set("Content-Type", "application/json")
		if err == nil {
			_ = json.NewEncoder(w).Encode(result)
			return
		}
		failure := &api.Error{Code: api.CodeInternal, Message: err.Error()}
		errors.As(err, &failure)
		w.WriteHeader(statusCodes[failure.Code])
		_ = json.NewEncoder(w).Encode(failure)
	}
}

func fail(code api.Code, format string, args ...any) error {
	return &api.Error{Code: code, Message: fmt.Sprintf(format, args...)}
}

func decode[T any](r *http.Request) (body T, err error) {
	if err := json.NewDecoder(r.Body).Decode(&body); err != nil {
		return body, fail(api.CodeInvalid, "cannot read the request: %v", err)
	}
	return body, nil
}

func (a *agent) listNodes(*http.Request) ([]api.Node, error) {
	members := a.view.Members()
	nodes := make([]api.Node, len(members))
	for i, m := range members {
		if nodes[i] = (api.Node{Name: m.Name, Address: m.Underlay, Subnets: m.Subnets, Tunnel: m.Tunnel, MTU: m.MTU}); m.Problem != nil {
			nodes[i].Problem = m.Problem.Error()
		}
	}
	return nodes, nil
}

// vocabularyOf returns the vocabulary in which a client reads flows. plaitctl compares
// our text with its own text of the switch's flows, so both must name the same things.
func vocabularyOf(r *http.Request) (int, error) {
	const newest, firstRelease = 0, 1
	text := r.URL.Query().Get("vocabulary")
	if text == "" && strings.HasPrefix(r.UserAgent(), "Go-http-client/") {
		return firstRelease, nil // its client asks for none
	}
	if text == "" {
		return newest, nil
	}
	vocabulary, err := strconv.Atoi(text)
	if err != nil || vocabulary < 0 {
		return 0, fail(api.CodeInvalid, "a vocabulary is a number from 0; %.40q is not that", text)
	}
	return vocabulary, nil
}

func (a *agent) listFlows(r *http.Request) ([]string, error) {
	vocabulary, err := vocabularyOf(r)
	if err != nil {
		return nil, err
	}
	result := make(chan []openflow.Flow, 1)
	select {
	case a.queries <- func(l *loop) { result <- slices.Collect(l.flows.table.All()) }:
	case <-r.Context().Done():
		return nil, fail(api.CodeUnavailable, "the agent is waiting for the switch")
	}
	texts := []string{}
	for _, f := range <-result {
		texts = append(texts, f.Text(vocabulary))
	}
	slices.Sort(texts)
	return texts, nil
}

func (a *agent) pause(r *http.Request) (struct{}, error) {
	const longest = 24 * time.Hour
	d, err := time.ParseDuration(r.URL.Query().Get("for"))
	if err != nil || d < 0 || d > longest {
		return struct{}{}, fail(api.CodeInvalid, "a pause lasts from 0s to 24h, written like 10m; %.40q is not that", r.URL.Query().Get("for"))
	}
	if a.journal.Pause(d); d > 0 {
		a.events.Warn("RepairPaused", fmt.Sprintf("repair is paused for %s", d))
	} else {
		a.log.Info("repair goes on")
	}
	for _, duty := range a.duties.all() {
		duty.Trigger()
	}
	a.wake(dirtyDatabase)
	return struct{}{}, nil
}
