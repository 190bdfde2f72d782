package lab

import (
	"bytes"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"sync"
	"time"
)

// Gate is one node's way to the API server, which a test can cut, slow down or throttle.
type Gate struct {
	mu    sync.Mutex
	cut   bool
	conns []net.Conn
	// delay is how late the API server's answers arrive.
	delay time.Duration
	// throttled, if set, takes the place of the API server.
	throttled *http.Server
	api       *API
}

// Gate makes the node's next agent go through a gate.
func (n *Node) Gate() *Gate {
	n.t.Helper()
	return n.GateTo(n.lab.API)
}

// GateTo is Gate for an API server that may be another lab's.
func (n *Node) GateTo(a *API) *Gate {
	n.t.Helper()
	port, underlay, g := apiPort+n.index, n.lab.Underlay, &Gate{api: a}
	n.Kubeconfig = a.writeKubeconfig(fmt.Sprint(port), port, a.agentToken)
	var listener net.Listener
	Must(n.t, underlay.Do(func() (err error) {
		listener, err = net.Listen("tcp", fmt.Sprint(":", port))
		return err
	}))
	underlay.own(listener)
	n.t.Cleanup(g.Cut)
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			if server, err := a.lab.Underlay.Dial("tcp", 0, netip.AddrPortFrom(Router, apiPort)); err == nil {
				g.join(client, server)
			} else {
				_ = client.Close()
			}
		}
	}()
	return g
}

func (g *Gate) join(client, server net.Conn) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if throttled := g.throttled; throttled != nil {
		_ = server.Close()
		g.conns = append(g.conns, client)
		go func() {
			certificate := filepath.Join(g.api.dir, "server.crt")
			key := filepath.Join(g.api.dir, "server.key")
			_ = throttled.ServeTLS(&oneConn{client}, certificate, key)
		}()
		return
	}
	if g.cut {
		_, _ = client.Close(), server.Close()
		return
	}
	g.conns = append(g.conns, client, server)
	go relay(server, client, 0)
	go relay(client, server, g.delay)
}

// relay passes on what it reads, each piece after the delay, until either connection ends.
func relay(to, from net.Conn, delay time.Duration) {
	type piece struct {
		data []byte
		due  time.Time
	}
	pieces := make(chan piece, 1000)
	go func() {
		defer close(pieces)
		buffer := make([]byte, 32<<10)
		for size, err := from.Read(buffer); err == nil; size, err = from.Read(buffer) {
			pieces <- piece{bytes.Clone(buffer[:size]), time.Now().Add(delay)}
		}
	}()
	for p := range pieces {
		time.Sleep(time.Until(p.due))
		if _, err := to.Write(p.data); err != nil {
			_ = from.Close()
		}
	}
	_ = to.Close()
}

// Delay makes the API server's answers arrive late, on the connections that are made from now on.
func (g *Gate) Delay(delay time.Duration) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.delay = delay
}

// Cut ends all connections, and admits no new one.
func (g *Gate) Cut() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, conn := range g.conns {
		_ = conn.Close()
	}
	g.cut, g.conns = true, nil
}

// Mend lets connections through to the API server again.
func (g *Gate) Mend() {
	g.Cut()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.cut, g.throttled = false, nil
}

// Throttle answers every request with 429, as a server does under more load than
// the lab can make. It returns the time of each request for Nodes.
func (g *Gate) Throttle() <-chan time.Time {
	requests := make(chan time.Time, 1000)
	g.Cut()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.throttled = &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/api/v1/nodes" && len(requests) < cap(requests) {
			requests <- time.Now()
		}
		http.Error(w, "Too many requests, please try again later.", http.StatusTooManyRequests)
	})}
	return requests
}

// oneConn is a listener that has a single connection to give.
type oneConn struct {
	conn net.Conn
}

func (l *oneConn) Accept() (conn net.Conn, _ error) {
	if conn, l.conn = l.conn, nil; conn == nil {
		return nil, net.ErrClosed
	}
	return conn, nil
}

func (l *oneConn) Close() error   { return nil }
func (l *oneConn) Addr() net.Addr { return &net.TCPAddr{} }
