package overlay

import (
	"context"
	"net/netip"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/nft"
)

// firewallRules is what Plait's nftables table follows from.
type firewallRules struct {
	// rules has stand-ins for the peers and the nodes until the cluster is known.
	rules host.Rules
	// viewVersion stands for the real ones. It is 0 until then.
	viewVersion int
}

type firewallKeeper struct {
	view  *cluster.View
	table *host.Firewall
}

func (k *firewallKeeper) apply(_ context.Context, want firewallRules, out *keep.Outcome) error {
	rules := want.rules
	if want.viewVersion == 0 && k.table.Inherited() {
		return nil // the previous agent's table knows more of the cluster than the stand-ins do
	}
	if want.viewVersion != 0 {
		rules.Peers, _ = k.view.Routed()
		if rules.NeedsNodes() {
			rules.Nodes = k.view.Addresses()
		}
	}
	return k.table.Keep(rules, out)
}

// firewalldNeeds is what firewalld must let through.
type firewalldNeeds struct {
	subnet netip.Prefix
	ports  []uint16
}

// firewalldCheck warns while firewalld runs and does not let the node's pods through.
type firewalldCheck struct {
	// blocks was found for subnet, when nftables had the given generation.
	blocks     bool
	subnet     netip.Prefix
	generation uint32
}

func (c *firewalldCheck) apply(_ context.Context, needs firewalldNeeds, out *keep.Outcome) error {
	generation := nft.Generation()
	if generation != c.generation || needs.subnet != c.subnet {
		c.blocks = host.FirewalldBlocks(needs.subnet)
		c.subnet = needs.subnet
		c.generation = generation
	}
	if c.blocks {
		out.Warn("%s; %s", host.FirewalldProblem, host.FirewalldRemedy(needs.ports))
	}
	return nil
}
