package overlay

import (
	"context"
	"errors"
	"net/netip"

	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// hostNetwork keeps the overlay's part outside the switch. Each reconciler has its own
// goroutine, so that neither a slow disk nor a slow program holds up a flow.
type hostNetwork struct {
	source *source
	root   string

	gateway    *keep.Reconciler[host.Gateway]
	routes     *keep.Reconciler[routing]
	firewall   *keep.Reconciler[firewallRules]
	firewalld  *keep.Reconciler[firewalldNeeds]
	forwarding *keep.Reconciler[[]netip.Prefix]
	dropIns    *keep.Reconciler[string]
}

func newHostNetwork(deps feature.Deps, source *source) *hostNetwork {
	h := &hostNetwork{source: source, root: deps.Flags.HostRoot}
	routes := &routeKeeper{deps: deps, view: source.view}
	firewall := &firewallKeeper{view: source.view, table: host.NewFirewall(deps.NFT, func() { h.firewall.Trigger() })}
	h.gateway = keep.NewReconciler(deps.Keep, "gateway", feature.PollEvery, host.KeepGateway).UndoneByRestarts()
	h.routes = keep.NewReconciler(deps.Keep, "routes", feature.CheckEvery, routes.apply).UndoneByRestarts()
	h.firewall = keep.NewReconciler(deps.Keep, "firewall", feature.CheckEvery, firewall.apply)
	h.firewalld = keep.NewReconciler(deps.Keep, "firewalld check", feature.PollEvery, new(firewalldCheck).apply).Unpausable()
	h.forwarding = keep.NewReconciler(deps.Keep, "FORWARD chain", feature.PollEvery, onlyWarn(new(host.Forwarding).Keep))
	h.dropIns = keep.NewReconciler(deps.Keep, "drop-ins", feature.PollEvery, new(host.DropIns).Keep)
	h.dropIns.Want(h.root)
	deps.Host.Subscribe(host.ChangedGateway, h.gateway.Trigger)
	deps.Host.Subscribe(host.ChangedGatewayLink, func() { routes.gatewayChanged.Store(true) })
	deps.Host.Subscribe(host.ChangedRoutes, h.routes.Trigger)
	return h
}

// required returns the reconcilers without which a new pod would not work.
func (h *hostNetwork) required() []keep.Worker {
	return []keep.Worker{h.gateway, h.routes, h.firewall, h.forwarding}
}

func (h *hostNetwork) optional() []keep.Worker { return []keep.Worker{h.firewalld, h.dropIns} }

// want tells the reconcilers what the plan asks of them.
func (h *hostNetwork) want(in *engine.Inputs, peers *peers) {
	// NetworkManager takes over a link that gets an address while it is reading its new drop-in, and never lets go.
	if _, err := h.dropIns.State(); errors.Is(err, keep.ErrPending) {
		return
	}
	p, settings := in.Plan, in.Settings
	h.gateway.Want(host.Gateway{Subnets: p.Subnets, TunnelDevice: p.TunnelDevice(), Root: h.root})
	h.forwarding.Want(p.Subnets)
	h.firewalld.Want(firewalldNeeds{subnet: p.Subnets[0], port: p.Port})
	h.routes.Want(routing{
		own:          p.Subnets,
		clusterCIDRs: settings.ClusterCIDRs,
		standIns:     peers.standIns.subnets,
		apiServer:    h.source.apiServer(),
		viewVersion:  peers.version,
	})
	rules := host.Rules{
		Underlay:    p.Underlay.Address,
		Subnets:     p.Subnets,
		Peers:       peers.standIns.subnets,
		Port:        p.Port,
		Uplink:      p.Uplink,
		Masquerade:  settings.Masquerade,
		RandomPorts: settings.MasqueradeRandomPorts,
		Exempt:      settings.MasqueradeExempt,
		Isolated:    in.Isolated,
	}
	if rules.NeedsNodes() {
		rules.Nodes = peers.standIns.addresses
	}
	h.firewall.Want(firewallRules{rules: rules, viewVersion: peers.version})
}

// onlyWarn turns the failure of something that most nodes can do without into a warning.
func onlyWarn[W any](apply keep.Apply[W]) keep.Apply[W] {
	return func(ctx context.Context, want W, out *keep.Outcome) error {
		if err := apply(ctx, want, out); err != nil {
			out.Warn("%v", err)
		}
		return nil
	}
}
