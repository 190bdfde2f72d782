package lab

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
)

// Gate is one node's way to the API server, which a test can cut.
type Gate struct {
	mu    sync.Mutex
	cut   bool
	conns []net.Conn
}

// Gate makes the node's next agent go through a gate.
func (n *Node) Gate() *Gate {
	n.t.Helper()
	port, underlay, g := apiPort+n.index, n.lab.Underlay, &Gate{}
	n.Kubeconfig = n.lab.API.writeKubeconfig(port)
	var listener net.Listener
	Must(n.t, underlay.Do(func() (err error) {
		listener, err = net.Listen("tcp", fmt.Sprint(":", port))
		return err
	}))
	underlay.own(listener)
	n.t.Cleanup(g.Cut)
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			if server, err := underlay.Dial("tcp", 0, netip.AddrPortFrom(Router, apiPort)); err == nil {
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
	if g.cut {
		_, _ = client.Close(), server.Close()
		return
	}
	g.conns = append(g.conns, client, server)
	for _, ends := range [][2]net.Conn{{client, server}, {server, client}} {
		go func() {
			_, _ = io.Copy(ends[0], ends[1])
			_ = ends[0].Close()
		}()
	}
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

// Mend admits connections again.
func (g *Gate) Mend() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.cut = false
}
