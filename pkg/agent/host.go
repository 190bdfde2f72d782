package agent

import (
	"context"
	"net/netip"
	"slices"

	"go.uber.org/zap"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
	"github.com/plait-net/plait/pkg/internal/nft"
	"github.com/plait-net/plait/pkg/internal/plan"
)

// assignHost tells the duties outside the switch what the plan asks of them.
func (l *loop) assignHost() {
	d, p := l.duties, l.plan
	d.uplink.Want(uplink{p.Uplink, p.Underlay, p.Port, l.flows.syncedAt})
	if p.Uplink && l.todo&(dirtyDatabase|dirtyLinks) != 0 {
		d.uplink.Trigger()
	}
	d.gateway.Want(host.Gateway{Subnets: p.Subnets, TunnelDevice: p.TunnelDevice(), Root: l.flags.HostRoot})
	d.forwarding.Want(p.Subnets)
	d.firewalld.Want(p)
	if want := l.policing(); l.policy.loaded || want.standIn != [2]string{} {
		d.policies.Want(want)
	}

	routes := routing{own: p.Subnets, clusterCIDRs: l.config.ClusterCIDRs, standIn: l.peers.standIn, version: l.peers.version}
	if l.kube != nil {
		routes.apiServer = l.kube.Servers()
	}
	d.routes.Want(routes)

	rules := host.Rules{
		Underlay: p.Underlay.Address, Subnets: p.Subnets, Peers: l.peers.standIn, Port: p.Port, Uplink: p.Uplink,
		Masquerade: l.config.Masquerade, RandomPorts: l.config.MasqueradeRandomPorts, Exempt: l.config.MasqueradeExempt,
	}
	if rules.NeedsNodes() && !l.peers.loaded {
		rules.Nodes = l.standInAddresses()
	}
	d.firewall.Want(firewalling{rules, l.peers.version})
}

// standInAddresses returns the addresses of the peers that were read from the switch.
func (l *loop) standInAddresses() []netip.Addr {
	if l.peers.standInAddresses == nil {
		for flow := range l.flows.table.All() {
			if peer, ok := flows.PeerOf(flow); ok {
				l.peers.standInAddresses = append(l.peers.standInAddresses, peer.Address)
			}
		}
	}
	return l.peers.standInAddresses
}

// routing is what the host's routes follow from.
type routing struct {
	own, clusterCIDRs, standIn []netip.Prefix
	apiServer                  []netip.Addr
	// version is that of the view, or 0 until it has loaded.
	version int
}

func (a *agent) routeKeeper() func(context.Context, routing, *keep.Outcome) error {
	return func(ctx context.Context, want routing, out *keep.Outcome) error {
		peers, version := a.view.Routed()
		if version != want.version {
			return keep.ErrStale
		}
		all := host.Routing{Own: want.own, Peers: append(peers, want.standIn...), Complete: version != 0, APIServer: want.apiServer}
		if all.Complete {
			all.ClusterCIDRs = a.freeOfHosts(ctx, want.clusterCIDRs, want.apiServer)
		}
		return a.routes.Keep(all, out)
	}
}

// freeOfHosts returns the cluster CIDRs that may be routed whole. One that holds a node or
// the API server would take that host into the switch, so its subnets are routed one by one.
func (a *agent) freeOfHosts(ctx context.Context, cidrs []netip.Prefix, apiServer []netip.Addr) []netip.Prefix {
	if len(cidrs) > 0 && a.kube != nil {
		// The agent may know the API server only by its Service address.
		advertised, err := a.kube.Advertised(ctx)
		if err != nil {
			a.log.Debug("the cluster CIDR is not routed whole", zap.Error(err))
			return nil
		}
		apiServer = slices.Concat(apiServer, advertised)
	}
	return slices.DeleteFunc(slices.Clone(cidrs), func(cidr netip.Prefix) bool {
		return slices.ContainsFunc(apiServer, cidr.Contains) || a.view.HasNodeIn(cidr)
	})
}

// firewalling is what Plait's nftables table follows from.
type firewalling struct {
	// rules has stand-ins for the peers and the nodes until the view has loaded.
	rules host.Rules
	// version is that of the view, or 0 until it has loaded.
	version int
}

func (a *agent) firewallKeeper() func(context.Context, firewalling, *keep.Outcome) error {
	firewall := host.NewFirewall(a.nftables, func() { a.duties.firewall.Trigger() })
	return func(_ context.Context, want firewalling, out *keep.Outcome) error {
		rules := want.rules
		if want.version == 0 && firewall.Inherited() {
			return nil // the previous agent's table knows more of the cluster than the stand-ins do
		}
		if want.version != 0 {
			rules.Peers, _ = a.view.Routed()
			if rules.NeedsNodes() {
				rules.Nodes = a.view.Addresses()
			}
		}
		return firewall.Keep(rules, out)
	}
}

// watchFirewalld warns while firewalld runs and does not let the node's pods through.
func (a *agent) watchFirewalld() func(context.Context, plan.Plan, *keep.Outcome) error {
	var advice []string
	var generation uint32
	var port int
	return func(_ context.Context, p plan.Plan, out *keep.Outcome) error {
		if now := nft.Generation(); now != generation || p.Port != port {
			advice = host.FirewalldAdvice(p.Subnets[0], p.Port)
			generation = now
			port = p.Port
		}
		out.Warnings = advice
		return nil
	}
}
