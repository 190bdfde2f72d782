package hostproxy

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/service"
	"github.com/plait-net/plait/test/lab"
)

// newHealth returns one in the tests' own namespace, and the switch for its health.
func newHealth(t *testing.T) (*Health, *atomic.Bool) {
	loopback, err := netlink.LinkByName("lo")
	lab.Must(t, err)
	lab.Must(t, netlink.LinkSetUp(loopback))
	var healthy atomic.Bool
	healthy.Store(true)
	h := NewHealth(healthy.Load)
	t.Cleanup(h.Close)
	return h, &healthy
}

// mustAnswer checks that the status, weight and body hold all of parts.
func mustAnswer(t *testing.T, url string, parts ...string) {
	t.Helper()
	client := http.Client{Timeout: lab.Patience(), Transport: &http.Transport{DisableKeepAlives: true}}
	response, err := client.Get("http://" + url)
	lab.Must(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	lab.Must(t, err)
	weight := response.Header.Get("X-Load-Balancing-Endpoint-Weight")
	lab.Must(t, lab.Holds(fmt.Sprintf("%s weight=%s %s", response.Status, weight, body), parts...))
}

func mustBeClosed(t *testing.T, address string) {
	t.Helper()
	if _, err := net.Dial("tcp", address); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a call to %s gives: %v", address, err)
	}
}

func warningsOf(h *Health) string {
	var out keep.Outcome
	h.Keep(&out)
	return strings.Join(out.Warnings, "\n")
}

func checked(name string, ready int) *service.Served {
	return &service.Served{Name: name, HealthPort: 30001, LocalReady: ready}
}

func TestHealthPortsFollowTheServicesAndTheAgent(t *testing.T) {
	h, healthy := newHealth(t)
	h.Set("shop/web", checked("shop/web", 2))
	warningsOf(h)
	mustAnswer(t, "127.0.0.1:10256/healthz", "200 OK", `"healthy":true`, `"lastUpdated"`, `"currentTime"`)
	mustAnswer(t, "[::1]:10256/livez", "200 OK")
	mustAnswer(t, "127.0.0.1:10256/", "404")
	mustAnswer(t, "[::1]:30001/any", "200 OK weight=2",
		`{"service":{"namespace":"shop","name":"web"},"localEndpoints":2,"serviceProxyHealthy":true}`)

	healthy.Store(false)
	mustAnswer(t, "127.0.0.1:10256/healthz", "503", `"healthy":false`)
	mustAnswer(t, "127.0.0.1:30001", "503", "weight=2", `"serviceProxyHealthy":false`)
	healthy.Store(true)
	h.Set("shop/web", checked("shop/web", 0))
	mustAnswer(t, "127.0.0.1:30001", "503", "weight=0")

	h.Set("shop/web", nil)
	h.Set("shop/next", checked("shop/next", 1))
	warningsOf(h)
	mustAnswer(t, "127.0.0.1:30001", "200 OK", `"next"`)
	h.Set("shop/next", nil)
	warningsOf(h)
	mustBeClosed(t, "127.0.0.1:30001")

	h.Set("shop/web", checked("shop/web", 1))
	h.Close()
	mustBeClosed(t, "127.0.0.1:10256")
	warningsOf(h)
	mustAnswer(t, "127.0.0.1:10256/healthz", "200 OK")
	mustBeClosed(t, "127.0.0.1:30001")
}

func TestTakenPortIsTriedAgainAndWarnedOfUnlessKubeProxyRuns(t *testing.T) {
	h, _ := newHealth(t)
	h.Set("shop/web", checked("shop/web", 1))
	holder, err := net.Listen("tcp", "127.0.0.1:30001")
	lab.Must(t, err)
	lab.Must(t, lab.Holds(warningsOf(h), "Service shop/web", ":30001", "address already in use"))
	mustAnswer(t, "127.0.0.1:10256/healthz", "200 OK")

	metrics, err := net.Listen("tcp", "127.0.0.1:10249")
	lab.Must(t, err)
	tellMode := func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "nftables") }
	kubeProxy := &http.Server{Handler: http.HandlerFunc(tellMode)}
	go func() { _ = kubeProxy.Serve(metrics) }()
	defer kubeProxy.Close()
	if warnings := warningsOf(h); warnings != "" {
		t.Errorf("beside kube-proxy: %s", warnings)
	}

	lab.Must(t, holder.Close())
	warningsOf(h)
	mustAnswer(t, "127.0.0.1:30001", "200 OK")
}
