package hostproxy

import (
	"errors"
	"fmt"
	"io"
	"log"
	"maps"
	"net"
	"net/http"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/service"
)

// proxyPort is where load balancers ask whether a node serves Services at all.
const proxyPort = 10256

// Health answers the health checks of load balancers, on all of the node's addresses.
// Keep and Close must not be called at the same time.
type Health struct {
	healthy func() bool
	// open is by port.
	open map[uint16]*healthPort

	mu sync.Mutex
	// services has those with a HealthPort, by name.
	services map[string]*service.Served
	// owners has the name of each port's Service, as of the last Keep.
	owners map[uint16]string
}

type healthPort struct {
	listener net.Listener
	server   *http.Server
}

// NewHealth returns a Health that has no port open. Each request calls healthy, to learn whether the node serves Services.
func NewHealth(healthy func() bool) *Health {
	return &Health{healthy: healthy, open: map[uint16]*healthPort{}, services: map[string]*service.Served{}}
}

// Set records what a Service is now, or with nil that it is gone. It does no I/O.
func (h *Health) Set(name string, served *service.Served) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if served == nil || served.HealthPort == 0 {
		delete(h.services, name)
	} else {
		h.services[name] = served
	}
}

// Keep opens the ports that are wanted, and closes the others. It warns of
// those that it cannot open, unless kube-proxy runs and so answers on them.
func (h *Health) Keep(out *keep.Outcome) {
	owners := h.assignPorts()
	for port := range h.open {
		if port != proxyPort && owners[port] == "" {
			h.closePort(port)
		}
	}
	var warnings []string
	kubeProxyRuns := sync.OnceValue(kubeProxyRuns)
	open := func(port uint16, subject string, handler http.Handler) {
		err := h.openPort(port, handler)
		if err == nil || errors.Is(err, syscall.EADDRINUSE) && kubeProxyRuns() {
			return
		}
		warnings = append(warnings, fmt.Sprintf("load balancers cannot check the health of %s: %v", subject, err))
	}
	open(proxyPort, "this node", http.HandlerFunc(h.answerForNode))
	for _, port := range slices.Sorted(maps.Keys(owners)) {
		answer := func(w http.ResponseWriter, _ *http.Request) { h.answerForService(w, port) }
		open(port, "Service "+owners[port], http.HandlerFunc(answer))
	}
	out.Warnings = append(out.Warnings, keep.Abridge(warnings)...)
}

// assignPorts returns the new owners. Of two Services that name one port, the first by name gets it.
func (h *Health) assignPorts() map[uint16]string {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.owners = map[uint16]string{}
	for name, served := range h.services {
		if rival := h.owners[served.HealthPort]; rival == "" || name < rival {
			h.owners[served.HealthPort] = name
		}
	}
	return h.owners
}

// openPort does nothing if the port is open.
func (h *Health) openPort(port uint16, handler http.Handler) error {
	if h.open[port] != nil {
		return nil
	}
	listener, err := net.Listen("tcp", fmt.Sprintf(":%d", port))
	if err != nil {
		return err
	}
	// Anybody can reach these ports, so a client gets little time and memory, and no line in the log.
	server := &http.Server{
		Handler:        handler,
		ReadTimeout:    10 * time.Second,
		WriteTimeout:   10 * time.Second,
		IdleTimeout:    time.Minute,
		MaxHeaderBytes: 8 << 10,
		ErrorLog:       log.New(io.Discard, "", 0),
	}
	go func() { _ = server.Serve(listener) }()
	h.open[port] = &healthPort{listener: listener, server: server}
	return nil
}

func (h *Health) closePort(port uint16) {
	_ = h.open[port].server.Close()
	_ = h.open[port].listener.Close() // the server may not have taken it yet
	delete(h.open, port)
}

// Close closes all ports, and forgets all that was Set. Keep may follow.
func (h *Health) Close() {
	for port := range h.open {
		h.closePort(port)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	clear(h.services)
	h.owners = nil
}

// kubeProxyRuns asks at the default address of kube-proxy's metrics.
func kubeProxyRuns() bool {
	client := http.Client{Timeout: time.Second, Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://127.0.0.1:10249/proxyMode")
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK
}
