package hook

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/plait-net/plait/flows"
)

const (
	// payloadSize takes many packets of the largest size, so that a wrong MTU shows.
	payloadSize = 256 << 10
	callTimeout = 5 * time.Second
	// maxMessageSize bounds what is read of an error's text.
	maxMessageSize = 1 << 10
)

var errOtherPlugin = errors.New("another CNI plugin than Plait has made this pod's interface")

// echo is the server in each of the test's pods, and the client of such servers. All listen on the same port.
type echo struct {
	port uint16
	// attached returns an error unless Plait has made this pod's interface.
	attached func() error
}

// ServeEcho answers the test and its other pods until the process ends.
func ServeEcho(port uint16) error {
	e := echo{port: port, attached: attachedByPlait}
	server := http.Server{Addr: fmt.Sprint(":", e.port), Handler: e.handler(), ReadTimeout: callTimeout}
	return server.ListenAndServe()
}

func (e echo) handler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc("POST /echo", func(w http.ResponseWriter, r *http.Request) {
		payload, err := io.ReadAll(io.LimitReader(r.Body, payloadSize))
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		_, _ = w.Write(payload)
	})
	mux.HandleFunc("POST /attached", func(w http.ResponseWriter, _ *http.Request) {
		if err := e.attached(); err != nil {
			http.Error(w, err.Error(), http.StatusConflict)
		}
	})
	mux.HandleFunc("POST /call/{peer}", func(w http.ResponseWriter, r *http.Request) {
		peer, err := netip.ParseAddr(r.PathValue("peer"))
		if err != nil || peer.Zone() != "" {
			http.Error(w, "the peer must be an IP address", http.StatusBadRequest)
			return
		}
		if err := e.call(r.Context(), peer); err != nil {
			http.Error(w, err.Error(), http.StatusBadGateway)
		}
	})
	return mux
}

// call sends a payload to a peer, and checks that it comes back.
func (e echo) call(ctx context.Context, peer netip.Addr) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	payload := make([]byte, payloadSize)
	answer, err := e.post(ctx, peer, "/echo", payload)
	if err != nil {
		return err
	}
	if !bytes.Equal(answer, payload) {
		return fmt.Errorf("the answer of %s is not what was sent", peer)
	}
	return nil
}

// ask has a pod do something, which may be a call of its own.
func (e echo) ask(ctx context.Context, pod netip.Addr, path string) error {
	ctx, cancel := context.WithTimeout(ctx, 2*callTimeout)
	defer cancel()
	_, err := e.post(ctx, pod, path, nil)
	return err
}

// direct uses no proxy, follows no redirect, and makes a new connection each time.
var direct = &http.Transport{DisableKeepAlives: true}

func (e echo) post(ctx context.Context, to netip.Addr, path string, body []byte) ([]byte, error) {
	url := "http://" + netip.AddrPortFrom(to, e.port).String() + path
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	response, err := direct.RoundTrip(request)
	if err != nil {
		return nil, fmt.Errorf("no answer from %s: %w", to, err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		message, _ := io.ReadAll(io.LimitReader(response.Body, maxMessageSize))
		return nil, fmt.Errorf("%s says: %s", to, strings.TrimSpace(string(message)))
	}
	answer, err := io.ReadAll(io.LimitReader(response.Body, payloadSize))
	if err != nil {
		return nil, fmt.Errorf("the answer of %s broke off: %w", to, err)
	}
	return answer, nil
}

// attachedByPlait recognises Plait's interface by its MAC, which Plait derives from the pod's address.
func attachedByPlait() error {
	links, err := net.Interfaces()
	if err != nil {
		return err
	}
	for _, link := range links {
		addrs, err := link.Addrs()
		if err != nil {
			return err
		}
		for _, addr := range addrs {
			prefix, err := netip.ParsePrefix(addr.String())
			if err != nil {
				return err
			}
			if mac := flows.PodMAC(prefix.Addr()); slices.Equal(mac[:], link.HardwareAddr) {
				return nil
			}
		}
	}
	return errOtherPlugin
}
