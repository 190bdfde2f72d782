package hook

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
)

const (
	// maxPeers is how many other pods each one calls. In a small cluster that is all of them.
	maxPeers = 8
	// maxCallers is how many pods make their calls at the same time.
	maxCallers = 64
)

// echoPod is the test's pod on one node.
type echoPod struct {
	node string
	// addrs has at least one address.
	addrs []netip.Addr
}

// Verify checks that every agent is ready, and that pods on the agents' nodes reach each other.
// Those pods belong to a DaemonSet that Helm has made, and run ServeEcho on the given port.
func Verify(ctx context.Context, c *Client, port uint16, patience time.Duration, out io.Writer) error {
	var pods []echoPod
	err := await(ctx, patience, func() (faults, error) {
		all, err := c.pods(ctx)
		if err != nil {
			return nil, err
		}
		var found faults
		pods, found = echoPods(all)
		if len(found) > 0 {
			return found, nil
		}
		if len(pods) == 0 {
			return nil, errors.New("no node has a pod of Plait's agent; check the chart's nodeSelector and tolerations")
		}
		return echo{port: port}.callAround(ctx, pods), nil
	})
	if err != nil {
		return fmt.Errorf("the test has failed:\n%w\nplaitctl doctor looks for the cause", err)
	}
	if len(pods) == 1 {
		_, err = fmt.Fprintln(out, "The agent is ready, and the node reaches a pod. There is no other node to call.")
		return err
	}
	_, err = fmt.Fprintf(out, "All %d agents are ready, and a pod on each node reaches pods on %d of the others.\n",
		len(pods), len(peersOf(pods, 0)))
	return err
}

// echoPods returns the test's pods in the order of their nodes, and what keeps a node from taking part.
func echoPods(all []corev1.Pod) ([]echoPod, faults) {
	agents := podsByNode(all, componentAgent)
	echoes := podsByNode(all, componentEcho)
	nodes := podsByNode(all, componentOVS)
	maps.Copy(nodes, agents)
	maps.Copy(nodes, echoes)

	var pods []echoPod
	found := faults{}
	for _, node := range slices.Sorted(maps.Keys(nodes)) {
		agent, hasAgent := agents[node]
		pod, hasPod := echoes[node]
		addrs := addressesOf(pod)
		switch {
		case !hasAgent:
			found[node] = "it has no agent"
		case !ready(agent):
			found[node] = "its agent is not ready: " + whyUnready(agent)
		case !hasPod:
			found[node] = "it has no test pod"
		case !ready(pod):
			found[node] = "its test pod is not ready: " + whyUnready(pod)
		case len(addrs) == 0:
			found[node] = "its test pod has no address"
		default:
			pods = append(pods, echoPod{node: node, addrs: addrs})
		}
	}
	return pods, found
}

func addressesOf(pod corev1.Pod) []netip.Addr {
	var addrs []netip.Addr
	for _, ip := range pod.Status.PodIPs {
		if addr, err := netip.ParseAddr(ip.IP); err == nil {
			addrs = append(addrs, addr)
		}
	}
	return addrs
}

// peersOf returns the pods that follow the one at an index, with the first following the last.
func peersOf(pods []echoPod, index int) []echoPod {
	var peers []echoPod
	for step := 1; step < len(pods) && step <= maxPeers; step++ {
		peers = append(peers, pods[(index+step)%len(pods)])
	}
	return peers
}

// callAround has each pod call its peers.
func (e echo) callAround(ctx context.Context, pods []echoPod) faults {
	results := make([]error, len(pods))
	var group errgroup.Group
	group.SetLimit(maxCallers)
	for i, pod := range pods {
		group.Go(func() error {
			results[i] = e.callPeers(ctx, pod, peersOf(pods, i))
			return nil
		})
	}
	_ = group.Wait() // the errors are in results

	found := faults{}
	for i, err := range results {
		if err != nil {
			found[pods[i].node] = err.Error()
		}
	}
	return found
}

// callPeers has one pod call its peers, in each family that both have. It stops at the first fault.
func (e echo) callPeers(ctx context.Context, pod echoPod, peers []echoPod) error {
	if err := e.ask(ctx, pod.addrs[0], "/attached"); err != nil {
		return fmt.Errorf("its test pod fails when called from a node: %w", err)
	}
	for _, peer := range peers {
		for _, to := range peer.addrs {
			if !slices.ContainsFunc(pod.addrs, func(own netip.Addr) bool { return own.Is4() == to.Is4() }) {
				continue
			}
			if err := e.ask(ctx, pod.addrs[0], "/call/"+to.String()); err != nil {
				return fmt.Errorf("its test pod does not reach the one on %s: %w", peer.node, err)
			}
		}
	}
	return nil
}
