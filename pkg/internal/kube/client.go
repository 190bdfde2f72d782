// Package kube is the agent's way to the Kubernetes API. It reads only the fields
// it needs, straight from the wire, so that memory does not grow with their size.
package kube

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
)

// ErrNoCluster means that nothing names an API server.
var ErrNoCluster = errors.New("no way to learn the nodes: run in a pod, or give --kubeconfig or --nodes-file")

// Client talks to one API server.
type Client struct {
	rest       *rest.RESTClient
	advertised atomic.Pointer[[]netip.Addr]
	self       atomic.Pointer[Self]
	nodes      health

	mu      sync.Mutex
	servers []netip.Addr
	// dialed has the latest addresses that connections were made to.
	dialed []netip.AddrPort
	// conns has each open connection's local address.
	conns map[net.Conn]netip.Addr
}

// connection is one that its client knows to be open.
type connection struct {
	net.Conn
	client *Client
}

func (c connection) Close() error {
	c.client.mu.Lock()
	defer c.client.mu.Unlock()
	delete(c.client.conns, c.Conn)
	return c.Conn.Close()
}

// Connect prepares a client from a kubeconfig file, or else from the pod's service
// account. A server URL, if given, replaces the one found there. It sends nothing.
func Connect(kubeconfig, server string) (*Client, error) {
	config, err := loadConfig(kubeconfig, server)
	if err != nil {
		return nil, err
	}
	c := &Client{conns: map[net.Conn]netip.Addr{}}
	scheme := runtime.NewScheme()
	config.GroupVersion = &schema.GroupVersion{Version: "v1"}
	metav1.AddToGroupVersion(scheme, *config.GroupVersion)
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	config.AcceptContentTypes = runtime.ContentTypeProtobuf + "," + runtime.ContentTypeJSON
	config.UserAgent = "plaitd"
	config.DisableCompression = true // it costs the server more than it saves on a cluster's own network
	config.QPS = 20
	config.Burst = 50
	config.Dial = c.dial
	c.rest, err = rest.RESTClientFor(config)
	if err != nil {
		return nil, fmt.Errorf("prepare the API client: %w", err)
	}
	return c, nil
}

func loadConfig(kubeconfig, server string) (*rest.Config, error) {
	if kubeconfig == "" && os.Getenv("KUBERNETES_SERVICE_HOST") != "" {
		config, err := rest.InClusterConfig()
		if err != nil {
			return nil, fmt.Errorf("read the service account: %w", err)
		}
		if server != "" {
			config.Host = server
		}
		return config, nil
	}
	rules := &clientcmd.ClientConfigLoadingRules{ExplicitPath: kubeconfig}
	if kubeconfig == "" {
		if os.Getenv(clientcmd.RecommendedConfigPathEnvVar) == "" {
			return nil, ErrNoCluster
		}
		rules = clientcmd.NewDefaultClientConfigLoadingRules()
	}
	var overrides clientcmd.ConfigOverrides
	overrides.ClusterInfo.Server = server
	config, err := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &overrides).ClientConfig()
	if err != nil {
		return nil, fmt.Errorf("read the kubeconfig: %w", err)
	}
	return config, nil
}

func (c *Client) dial(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: 10 * time.Second, KeepAlive: 30 * time.Second}
	// An address counts before it has answered, since a route of Plait's own may be what keeps it from that.
	dialer.Control = func(_, resolved string, _ syscall.RawConn) error {
		if server, err := netip.ParseAddrPort(resolved); err == nil {
			c.addServer(server.Addr().Unmap())
			c.addDialed(netip.AddrPortFrom(server.Addr().Unmap(), server.Port()))
		}
		return nil
	}
	conn, err := dialer.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	if local, ok := conn.LocalAddr().(*net.TCPAddr); ok {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.conns[conn] = local.AddrPort().Addr().Unmap().WithZone("")
	}
	return connection{conn, c}, nil
}

func (c *Client) addServer(addr netip.Addr) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.servers = withLatest(c.servers, addr)
}

func (c *Client) addDialed(server netip.AddrPort) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.dialed = withLatest(c.dialed, server)
}

// withLatest adds to a short list. It leaves the old slice alone, since that has been handed out.
func withLatest[T comparable](list []T, item T) []T {
	const kept = 16
	if slices.Contains(list, item) {
		return list
	}
	return append(slices.Clone(list[max(0, len(list)-kept):]), item)
}

// Prune closes the connections from addresses that the node no longer has. They
// would take most of a minute to time out, just when its Node is about to change.
func (c *Client) Prune(has func(netip.Addr) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for conn, addr := range c.conns {
		if !addr.IsLoopback() && !has(addr) {
			_ = conn.Close()
			delete(c.conns, conn)
		}
	}
}

// Servers returns the addresses at which the API server has been reached or tried, or that it advertises.
func (c *Client) Servers() []netip.Addr {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.servers
}
