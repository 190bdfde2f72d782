package inspect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/pods"
	"github.com/plait-net/plait/pkg/internal/vswitchd"
)

// answerTimeout is how long the agent or OVS may take before it counts as down.
const answerTimeout = 10 * time.Second

// The labels that the agent puts on its bridge. They can be read while the agent is down.
const (
	labelAddress = "plait-address"
	labelSubnets = "plait-subnets"
)

// defaultPaths are assumed if the agent cannot be asked for its own.
var defaultPaths = api.Paths{
	OVSRunDir: "/run/openvswitch",
	CNIConf:   "/etc/cni/net.d/10-plait.conflist",
	CNIBinDir: "/opt/cni/bin",
	HostRoot:  "/",
}

// node gives access to the agent and the switch of this machine, for the time of one request.
type node struct {
	request Request
	ctx     context.Context
	agent   *api.Client

	// Each of these does its work on the first call, and then repeats the result.
	status   func() (api.Status, error)
	members  func() ([]api.Node, error)
	services func() ([]api.Service, error)
	database func() (*ovs.Database, error)
	bridge   func() (*openflow.Conn, error)

	closers []func()
}

func newNode(ctx context.Context, request Request) *node {
	runDir := cmp.Or(request.RunDir, filepath.Dir(api.DefaultSocket))
	n := &node{request: request, ctx: ctx, agent: api.NewClient(filepath.Join(runDir, api.SocketName))}
	n.status = sync.OnceValues(n.fetchStatus)
	n.members = sync.OnceValues(n.fetchMembers)
	n.services = sync.OnceValues(func() ([]api.Service, error) { return n.fetchServices("") })
	n.database = sync.OnceValues(n.openDatabase)
	n.bridge = sync.OnceValues(n.dialBridge)
	return n
}

func (n *node) close() {
	for _, closer := range n.closers {
		closer()
	}
}

// withTimeout calls f with a context that ends after answerTimeout.
func withTimeout[T any](ctx context.Context, f func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	return f(ctx)
}

func (n *node) fetchStatus() (api.Status, error) { return withTimeout(n.ctx, n.agent.Status) }

func (n *node) fetchMembers() ([]api.Node, error) { return withTimeout(n.ctx, n.agent.Nodes) }

func (n *node) openDatabase() (*ovs.Database, error) {
	return connect(n, "ovsdb-server", func(ctx context.Context) (*ovs.Database, error) {
		ignoreChanges := func() {}
		return ovs.OpenDatabase(ctx, n.paths().OVSRunDir, ignoreChanges)
	})
}

func (n *node) dialBridge() (*openflow.Conn, error) {
	return connect(n, "bridge "+api.Bridge, func(ctx context.Context) (*openflow.Conn, error) {
		return ovs.DialBridge(ctx, n.paths().OVSRunDir, api.Bridge)
	})
}

// connect opens a connection to a part of OVS, which the node closes at the end of the request.
func connect[C interface{ Close() }](n *node, what string, dial func(context.Context) (C, error)) (C, error) {
	conn, err := withTimeout(n.ctx, dial)
	if errors.Is(err, fs.ErrPermission) {
		return conn, fmt.Errorf("reading the switch needs root: %w", err)
	}
	if err != nil {
		return conn, fmt.Errorf("%s does not answer: %w", what, err)
	}
	n.closers = append(n.closers, conn.Close)
	return conn, nil
}

// appctl runs a command of ovs-vswitchd, as ovs-appctl would.
func (n *node) appctl(command string, args ...string) (string, error) {
	return withTimeout(n.ctx, func(ctx context.Context) (string, error) {
		control := vswitchd.Control{RunDir: n.paths().OVSRunDir}
		return control.Run(ctx, command, args...)
	})
}

// dumpFlows returns all flows of Plait's bridge.
func (n *node) dumpFlows() ([]openflow.Entry, error) {
	const anyCookie, noMask = 0, 0
	return n.dumpByCookie(anyCookie, noMask)
}

// dumpKind returns its flows of one kind.
func (n *node) dumpKind(kind flows.Kind) ([]openflow.Entry, error) {
	return n.dumpByCookie(kind.Cookie(), flows.KindMask)
}

func (n *node) dumpByCookie(cookie, mask openflow.Cookie) ([]openflow.Entry, error) {
	conn, err := n.bridge()
	if err != nil {
		return nil, err
	}
	return withTimeout(n.ctx, func(ctx context.Context) ([]openflow.Entry, error) {
		return conn.Dump(ctx, cookie, mask)
	})
}

// bridgeState returns what the database has on Plait's bridge. It is empty if the database does not answer.
func (n *node) bridgeState() ovs.BridgeState {
	db, err := n.database()
	if err != nil {
		return ovs.BridgeState{}
	}
	state, _ := db.Bridge(api.Bridge)
	return state
}

// paths returns the agent's paths, or else the default ones.
func (n *node) paths() api.Paths {
	paths := defaultPaths
	if status, err := n.status(); err == nil {
		paths = status.Paths
	}
	paths.OVSRunDir = cmp.Or(n.request.OVSRunDir, paths.OVSRunDir)
	return paths
}

// name returns the node's name as the agent has it, or else the host name.
func (n *node) name() string {
	status, _ := n.status()
	hostname, _ := os.Hostname()
	return cmp.Or(status.Node, hostname)
}

// address returns the node's end of its tunnels, or the zero Addr if the bridge has no record of it.
func (n *node) address() netip.Addr {
	addr, _ := netip.ParseAddr(n.bridgeState().Labels[labelAddress])
	return addr
}

// subnets returns the node's pod subnets as the agent has them, or else as the bridge has.
func (n *node) subnets() []netip.Prefix {
	if status, err := n.status(); err == nil {
		return status.Subnets
	}
	var subnets []netip.Prefix
	for text := range strings.SplitSeq(n.bridgeState().Labels[labelSubnets], ",") {
		if subnet, err := netip.ParsePrefix(text); err == nil {
			subnets = append(subnets, subnet)
		}
	}
	return subnets
}

// pods returns the node's pods as the agent has them, or else as their links describe them.
func (n *node) pods() ([]api.Pod, error) {
	reply, err := n.listPods()
	return reply.Pods, err
}

func (n *node) podsFromLinks() ([]api.Pod, error) {
	found, err := pods.FromLinks()
	var list []api.Pod
	for _, pod := range found {
		port := n.bridgeState().Ports[pod.Link]
		list = append(list, api.Pod{
			Link:      pod.Link,
			Name:      pod.Name,
			Addresses: pod.Addresses,
			MTU:       pod.MTU,
			Port:      int(port.Number),
		})
	}
	slices.SortFunc(list, func(a, b api.Pod) int { return a.Addresses[0].Compare(b.Addresses[0]) })
	return list, err
}

// peers returns the other nodes of the overlay as the agent has them, or else as the switch has.
func (n *node) peers() ([]api.Node, error) {
	if members, err := n.members(); err == nil && len(members) > 0 {
		return n.peersAmong(members), nil
	}
	entries, err := n.dumpFlows()
	return n.peersFromFlows(entries), err
}

// peersAmong returns the members that are in the overlay, except for this node.
func (n *node) peersAmong(members []api.Node) []api.Node {
	self := n.name()
	var peers []api.Node
	for _, member := range members {
		if member.Problem == "" && member.Name != self {
			peers = append(peers, member)
		}
	}
	return peers
}

// peersFromFlows returns the nodes that the switch has routes to. Flows hold no names, so each is named by its address.
func (n *node) peersFromFlows(entries []openflow.Entry) []api.Node {
	mtus := map[netip.Prefix]int{}
	for _, limit := range sizeLimitsOf(entries) {
		mtus[limit.Destination] = limit.MTU
	}
	vias := map[flows.Wire]string{}
	var peers []api.Node
	indexOf := map[netip.Addr]int{}
	for _, path := range pathsOf(entries) {
		i, known := indexOf[path.Address]
		if !known {
			i = len(peers)
			indexOf[path.Address] = i
			peers = append(peers, api.Node{Name: path.Address.String(), Address: path.Address})
		}
		if _, known := vias[path.Wire]; !known {
			vias[path.Wire] = n.pathOfWire(path.Wire)
		}
		peers[i].Subnets = append(peers[i].Subnets, path.Subnet)
		peers[i].Paths = append(peers[i].Paths, api.Path{Via: vias[path.Wire], MTU: mtus[path.Subnet]})
	}
	return peers
}

func pathsOf(entries []openflow.Entry) []flows.Path {
	found := make([]openflow.Flow, len(entries))
	for i, entry := range entries {
		found[i] = entry.Flow
	}
	return flows.PathsOf(found)
}

func sizeLimitsOf(entries []openflow.Entry) []flows.SizeLimit {
	var limits []flows.SizeLimit
	for _, entry := range entries {
		if limit, ok := flows.SizeLimitOf(entry.Flow); ok {
			limits = append(limits, limit)
		}
	}
	return limits
}
