package subnets

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/kube"
)

func prefixes(texts ...string) (list []netip.Prefix) {
	for _, text := range texts {
		list = append(list, netip.MustParsePrefix(text))
	}
	return list
}

func pools(ipv4Length int, cidrs ...string) []config.Pool {
	settings := config.Settings{
		ClusterCIDRs:     prefixes(cidrs...),
		SubnetLengthIPv4: ipv4Length,
		SubnetLengthIPv6: 64,
		WidestIPv4:       16,
		WidestIPv6:       48,
	}
	return settings.Pools()
}

func owner(subnets ...string) kube.Holder {
	return kube.Holder{Node: cluster.Node{Name: "other", Subnets: prefixes(subnets...)}}
}

func claimant(name string, claim ...string) kube.Holder {
	return kube.Holder{Node: cluster.Node{Name: name}, Claim: prefixes(claim...)}
}

func at(h kube.Holder, address string) kube.Holder {
	h.Addresses = []netip.Addr{netip.MustParseAddr(address)}
	return h
}

func TestChoiceAvoidsAllThatIsTaken(t *testing.T) {
	self := claimant("self")
	two := request{pools: pools(24, "10.0.0.0/23")}
	wide := request{pools: pools(24, "10.0.0.0/8")}
	leftover := owner("10.0.0.0/24")
	leftover.Claim = prefixes("10.0.1.0/24")
	for name, c := range map[string]struct {
		request     request
		self, other kube.Holder
		want        string
	}{
		"a subnet":                  {two, self, owner("10.0.0.0/24"), "[10.0.1.0/24]"},
		"a narrower subnet":         {two, self, owner("10.0.1.64/26"), "[10.0.0.0/24]"},
		"a wider subnet":            {two, self, owner("10.0.0.0/16"), "clusterCIDR [10.0.0.0/23] has no free /24 left"},
		"a claim":                   {two, self, claimant("other", "10.0.0.0/24"), "[10.0.1.0/24]"},
		"a claim beside a subnet":   {two, self, leftover, "[10.0.1.0/24]"},
		"another node's address":    {two, self, at(owner(), "10.0.1.9"), "[10.0.0.0/24]"},
		"its own address":           {two, at(self, "10.0.0.9"), owner(), "[10.0.1.0/24]"},
		"its own claim":             {wide, claimant("self", "10.9.9.0/24"), owner(), "[10.9.9.0/24]"},
		"a claim that has a rival":  {two, claimant("self", "10.0.0.0/24"), claimant("other", "10.0.0.0/24"), "[10.0.1.0/24]"},
		"a claim of another length": {two, claimant("self", "10.0.1.0/25"), owner("10.0.0.0/24"), "[10.0.1.0/24]"},
		"a claim outside the range": {two, claimant("self", "10.7.0.0/24"), owner("10.0.0.0/24"), "[10.0.1.0/24]"},
		"the API server": {
			request{pools: two.pools, apiServer: []netip.Addr{netip.MustParseAddr("10.0.0.1")}}, self, owner(), "[10.0.1.0/24]",
		},
		"link-local addresses": {request{pools: pools(16, "169.254.0.0/15")}, self, owner(), "[169.255.0.0/16]"},
		"two ranges that only touch": {
			request{pools: pools(24, "10.0.0.0/25", "10.0.0.128/25", "10.0.1.0/24")}, self, owner("10.0.1.0/24"), "no free /24",
		},
		"its previous subnet": {
			request{pools: wide.pools, previous: prefixes("10.9.8.0/23")},
			claimant("self", "10.0.0.0/24"), owner(), "[10.9.8.0/23]",
		},
		"a previous subnet that is taken": {
			request{pools: two.pools, previous: prefixes("10.0.0.0/24")}, self, owner("10.0.0.0/24"), "[10.0.1.0/24]",
		},
		"one full family": {request{pools: pools(24, "10.0.0.0/16", "fd00::/64")}, self, owner("fd00::/64"), "no free /64"},
		"the top of the address space": {
			request{pools: pools(24, "255.255.254.0/23")}, self, owner(), "[255.255.254.0/24]",
		},
		"an IPv6 node": {
			request{pools: pools(24, "10.0.0.0/24", "fd00::/64")}, at(self, "2001:db8::1"), owner(), "[fd00::/64 10.0.0.0/24]",
		},
	} {
		for seed := range uint64(10) {
			chosen, err := c.request.choose(c.self, []kube.Holder{c.self, c.other}, rand.New(rand.NewPCG(seed, 0)))
			if got := fmt.Sprint(chosen, err); !strings.Contains(got, c.want) {
				t.Fatalf("%s: got %s, and not %s", name, got, c.want)
			}
		}
	}
}

// history has the Nodes after each write, as a watch would show them.
type history [][]kube.Holder

// write stores a Node, unless it has changed since it was read.
func (h *history) write(i int, node kube.Holder) {
	nodes := slices.Clone((*h)[len(*h)-1])
	if nodes[i].Version != node.Version {
		return
	}
	node.Version = strconv.Itoa(len(*h))
	nodes[i] = node
	*h = append(*h, nodes)
}

// Agents act in any order on views of any age. A restarted agent may even get an older view than it had.
func TestAgentsWithStaleViewsNeverOverlap(t *testing.T) {
	const agents, mostSteps = 12, 20_000
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 1))
		h := history{make([]kube.Holder, agents)}
		requests := make([]request, agents)
		for i := range agents {
			h[0][i] = claimant(strconv.Itoa(i))
			// There is just enough IPv6 space for all.
			requests[i].pools = pools(24+random.IntN(3), "10.0.0.0/20", "fd00::/61", "fd00:1::/62")
		}

		for step := 0; countWaiting(h[len(h)-1]) > 0; step++ {
			if step == mostSteps {
				t.Fatalf("seed %d: some agents never get a subnet: %v", seed, h[len(h)-1])
			}
			i := random.IntN(agents)
			view := h[max(0, len(h)-1-random.IntN(agents))]
			self := view[i]
			if len(self.Subnets) > 0 {
				continue
			}
			chosen, err := requests[i].choose(self, view, random)
			if err == nil && slices.Equal(chosen, self.Claim) {
				self.Subnets = chosen
				chosen = nil
			}
			self.Claim = chosen
			h.write(i, self)
		}

		var taken []netip.Prefix
		for _, node := range h[len(h)-1] {
			for _, subnet := range node.Subnets {
				if slices.ContainsFunc(taken, subnet.Overlaps) {
					t.Fatalf("seed %d: %s overlaps one of %v", seed, subnet, taken)
				}
				taken = append(taken, subnet)
			}
		}
		if len(taken) != 2*agents {
			t.Fatalf("seed %d: the agents have %v", seed, taken)
		}
	}
}
