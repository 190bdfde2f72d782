package hostproxy

import (
	"encoding/json"
	"net/http"
	"strconv"
	"strings"
	"time"
)

// nodeAnswer has the fields of kube-proxy's answer on port 10256 that are not about its inner workings.
type nodeAnswer struct {
	LastUpdated time.Time `json:"lastUpdated,omitzero"`
	CurrentTime time.Time `json:"currentTime"`
	Healthy     bool      `json:"healthy"`
}

// serviceAnswer is kube-proxy's answer on a healthCheckNodePort.
type serviceAnswer struct {
	Service struct {
		Namespace string `json:"namespace"`
		Name      string `json:"name"`
	} `json:"service"`
	LocalEndpoints      int  `json:"localEndpoints"`
	ServiceProxyHealthy bool `json:"serviceProxyHealthy"`
}

func (h *Health) answerForNode(w http.ResponseWriter, request *http.Request) {
	if path := request.URL.Path; path != "/healthz" && path != "/livez" {
		http.NotFound(w, request)
		return
	}
	answer := nodeAnswer{CurrentTime: time.Now(), Healthy: h.healthy()}
	if answer.Healthy {
		answer.LastUpdated = answer.CurrentTime
	}
	writeAnswer(w, answer.Healthy, answer)
}

// answerForService gives the same answer for every path.
func (h *Health) answerForService(w http.ResponseWriter, port uint16) {
	name, ready := h.localReady(port)
	answer := serviceAnswer{LocalEndpoints: ready, ServiceProxyHealthy: h.healthy()}
	answer.Service.Namespace, answer.Service.Name, _ = strings.Cut(name, "/")
	w.Header().Set("X-Load-Balancing-Endpoint-Weight", strconv.Itoa(ready))
	writeAnswer(w, ready > 0 && answer.ServiceProxyHealthy, answer)
}

// localReady returns the Service of a port, and how many ready endpoints it has on this node.
func (h *Health) localReady(port uint16) (name string, ready int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	name = h.owners[port]
	if served := h.services[name]; served != nil {
		ready = served.LocalReady
	}
	return name, ready
}

func writeAnswer(w http.ResponseWriter, healthy bool, answer any) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	if !healthy {
		w.WriteHeader(http.StatusServiceUnavailable)
	}
	_ = json.NewEncoder(w).Encode(answer) // it fails only if the client has gone
}
