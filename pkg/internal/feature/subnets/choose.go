package subnets

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/kube"
)

// Agents take subnets in two writes to their own Node, each of which fails if that Node has changed meanwhile:
//
//  1. An agent picks subnets that no other Node has or claims, and claims them in an annotation.
//  2. When its watch shows that claim, and the subnets are still free, it moves them into spec.podCIDRs.
//     Otherwise it picks again.
//
// A watch shows writes in the order in which they were made. Of two agents with claims that overlap, the one that
// wrote later therefore sees the other's claim, or the podCIDRs that it has become, before its own. It cannot
// take step 2. Nothing here depends on time, so an agent may stall or die at any point.

// request is what a node asks of the address space.
type request struct {
	// pools has one for each subnet that the node needs.
	pools []config.Pool
	// previous has the subnets that the node had before its Node was deleted. Its pods may still use them.
	previous  []netip.Prefix
	apiServer []netip.Addr
}

// choose returns the subnets that self should claim. If it claims just those already, it may take them.
func (r request) choose(self kube.Holder, all []kube.Holder, random *rand.Rand) ([]netip.Prefix, error) {
	// A wide choice keeps agents that start together apart, and a narrow one keeps the range in one piece.
	const leastChoices, choicesPerNode = 16, 4
	choices := max(leastChoices, choicesPerNode*countWaiting(all))
	others := heldByOthers(self, all)

	var chosen []netip.Prefix
	for _, pool := range r.pools {
		room := cluster.Rules{ClusterCIDRs: pool.Ranges, APIServer: r.apiServer}.Room(others)
		if kept, ok := r.keep(pool, room, self.Claim); ok {
			chosen = append(chosen, kept)
			continue
		}
		free := lowestFree(room, pool, choices)
		if len(free) == 0 {
			return nil, fmt.Errorf("the Node %q can get no pod subnet: clusterCIDR %v has no free /%d left; "+
				"delete the Nodes that are gone for good, or see docs/subnets.md for the steps to add a range",
				self.Name, pool.Ranges, pool.Length)
		}
		chosen = append(chosen, free[random.IntN(len(free))])
	}
	// Kubernetes expects the first of podCIDRs to be of the node's primary family.
	if len(self.Addresses) > 0 && self.Addresses[0].Is6() {
		slices.Reverse(chosen)
	}
	return chosen, nil
}

// keep returns a subnet that the node has had or has claimed, if there is one that it can still take from the pool.
func (r request) keep(pool config.Pool, room *netipx.IPSet, claim []netip.Prefix) (netip.Prefix, bool) {
	for _, subnet := range r.previous {
		if subnet.Bits() >= pool.Widest && pool.Holds(subnet) && room.ContainsPrefix(subnet) {
			return subnet, true
		}
	}
	for _, subnet := range claim {
		if subnet.Bits() == pool.Length && pool.Holds(subnet) && room.ContainsPrefix(subnet) {
			return subnet, true
		}
	}
	return netip.Prefix{}, false
}

// heldByOthers returns the nodes with their claims for subnets, and self with its addresses alone.
func heldByOthers(self kube.Holder, all []kube.Holder) []cluster.Node {
	nodes := make([]cluster.Node, len(all))
	for i, holder := range all {
		nodes[i] = holder.Node
		if len(holder.Subnets) == 0 && holder.Name != self.Name {
			nodes[i].Subnets = holder.Claim
		}
	}
	return nodes
}

// countWaiting counts the Nodes that have no subnet.
func countWaiting(all []kube.Holder) (count int) {
	for _, holder := range all {
		if len(holder.Subnets) == 0 {
			count++
		}
	}
	return count
}

// lowestFree returns the pool's first subnets that fit into room, up to a limit.
func lowestFree(room *netipx.IPSet, pool config.Pool, limit int) (free []netip.Prefix) {
	for _, block := range room.Prefixes() {
		if block.Bits() > pool.Length {
			continue
		}
		for start := block.Addr(); block.Contains(start) && len(free) < limit; {
			subnet := netip.PrefixFrom(start, pool.Length)
			if pool.Holds(subnet) {
				free = append(free, subnet)
			}
			start = netipx.PrefixLastIP(subnet).Next()
		}
	}
	return free
}
