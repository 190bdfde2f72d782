package inspect

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// answerTime is how long the agent or OVS may take before it counts as down.
const answerTime = 10 * time.Second

// OnNode reports whether this machine has signs of Plait.
func OnNode() bool {
	_, noAgent := os.Stat(filepath.Dir(api.DefaultSocket))
	_, noGateway := net.InterfaceByName(api.Gateway)
	return noAgent == nil || noGateway == nil
}

// node is this machine. It reads each source once, and only if asked.
type node struct {
	Request
	ctx   context.Context
	agent *api.Client

	status   func() (api.Status, error)
	members  func() ([]api.Node, error)
	database func() (*ovs.Database, error)
	bridge   func() (*openflow.Conn, error)
	closers  []func()
}

// Run answers a request about this machine.
func Run(ctx context.Context, request Request) (reply Reply) {
	n := &node{Request: request, ctx: ctx}
	n.agent = api.NewClient(filepath.Join(cmp.Or(n.RunDir, filepath.Dir(api.DefaultSocket)), api.SocketName))
	n.status = sync.OnceValues(func() (api.Status, error) { return within(ctx, n.agent.Status) })
	n.members = sync.OnceValues(func() ([]api.Node, error) { return within(ctx, n.agent.Nodes) })
	n.database = sync.OnceValues(func() (*ovs.Database, error) {
		return connect(n, "ovsdb-server", func(ctx context.Context) (*ovs.Database, error) {
			return ovs.OpenDatabase(ctx, n.paths().OVSRunDir, func() {})
		})
	})
	n.bridge = sync.OnceValues(func() (*openflow.Conn, error) {
		return connect(n, "bridge "+api.Bridge, func(ctx context.Context) (*openflow.Conn, error) {
			return ovs.DialBridge(ctx, n.paths().OVSRunDir, api.Bridge)
		})
	})
	defer func() {
		for _, closer := range n.closers {
			closer()
		}
	}()
	var err error
	switch n.Operation {
	case OpStatus:
		reply.Status, err = n.status()
	case OpNodes:
		reply.Nodes, err = n.members()
	case OpPods:
		reply.Pods, err = n.pods()
	case OpPause:
		_, err = within(ctx, func(ctx context.Context) (struct{}, error) { return struct{}{}, n.agent.Pause(ctx, n.Pause) })
		reply.Status, _ = n.status()
	case OpFlows:
		reply, err = n.flows()
	case OpTrace:
		reply.Leg, err = n.trace()
	case OpDoctor:
		reply.Checks, err = n.doctor()
	case OpBundle:
		reply.Files = n.bundle()
	default:
		err = fmt.Errorf("this node's plaitctl is too old to know %q", n.Operation)
	}
	if err != nil {
		reply.Error = err.Error()
	}
	return reply
}

func within[T any](ctx context.Context, f func(context.Context) (T, error)) (T, error) {
	ctx, cancel := context.WithTimeout(ctx, answerTime)
	defer cancel()
	return f(ctx)
}

func connect[C interface{ Close() }](n *node, what string, dial func(context.Context) (C, error)) (C, error) {
	conn, err := within(n.ctx, dial)
	switch {
	case errors.Is(err, fs.ErrPermission):
		return conn, fmt.Errorf("reading the switch needs root: %w", err)
	case err != nil:
		return conn, fmt.Errorf("%s does not answer: %w", what, err)
	}
	n.closers = append(n.closers, conn.Close)
	return conn, nil
}

// paths are the agent's if it answers, and else the usual ones.
func (n *node) paths() api.Paths {
	status, err := n.status()
	p := status.Paths
	if err != nil {
		p = api.Paths{OVSRunDir: "/run/openvswitch", CNIConf: "/etc/cni/net.d/10-plait.conflist", CNIBinDir: "/opt/cni/bin", HostRoot: "/"}
	}
	p.OVSRunDir = cmp.Or(n.OVSRunDir, p.OVSRunDir)
	return p
}

func (n *node) name() string {
	status, _ := n.status()
	host, _ := os.Hostname()
	return cmp.Or(status.Node, host)
}

// pods asks the agent, or else reads the links.
func (n *node) pods() ([]api.Pod, error) {
	if list, err := within(n.ctx, n.agent.Pods); err == nil {
		return list, nil
	}
	found, err := pods.FromLinks()
	var list []api.Pod
	for _, pod := range found {
		list = append(list, api.Pod{Link: pod.Link, Name: pod.Name, Addresses: pod.Addresses, MTU: pod.MTU, Port: int(n.state().Ports[pod.Link].Number)})
	}
	slices.SortFunc(list, func(a, b api.Pod) int { return a.Addresses[0].Compare(b.Addresses[0]) })
	return list, err
}

// state is empty while the database does not answer.
func (n *node) state() (state ovs.BridgeState) {
	if db, err := n.database(); err == nil {
		state, _ = db.Bridge(api.Bridge)
	}
	return state
}

// address returns the node's end of its tunnels, as the bridge has it.
func (n *node) address() netip.Addr {
	addr, _ := netip.ParseAddr(n.state().Labels["plait-address"])
	return addr
}

func (n *node) entries() ([]openflow.Entry, error) {
	conn, err := n.bridge()
	if err != nil {
		return nil, err
	}
	return within(n.ctx, func(ctx context.Context) ([]openflow.Entry, error) { return conn.Dump(ctx, 0, 0) })
}

// peers asks the agent, or else reads the switch, where nodes have no names.
func (n *node) peers() (peers []api.Node) {
	members, err := n.members()
	if err == nil && len(members) > 0 {
		return slices.DeleteFunc(slices.Clone(members), func(m api.Node) bool { return m.Problem != "" || m.Name == n.name() })
	}
	entries, _ := n.entries()
	index := map[netip.Addr]int{}
	for _, e := range entries {
		if peer, ok := flows.PeerOf(e.Flow); ok {
			if _, known := index[peer.Address]; !known {
				index[peer.Address], peers = len(peers), append(peers, api.Node{Name: peer.Address.String(), Address: peer.Address})
			}
			peers[index[peer.Address]].Subnets = append(peers[index[peer.Address]].Subnets, peer.Subnet)
		}
	}
	return peers
}
