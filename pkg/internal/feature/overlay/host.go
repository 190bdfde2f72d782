package overlay

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// hostNetwork keeps the overlay's part outside the switch. Each reconciler has its own
// goroutine, so that neither a slow disk nor a slow program holds up a flow.
type hostNetwork struct {
	source *source
	limits *limits
	root   string

	gateway    *keep.Reconciler[host.Gateway]
	routes     *keep.Reconciler[routing]
	firewall   *keep.Reconciler[firewallRules]
	firewalld  *keep.Reconciler[firewalldNeeds]
	forwarding *keep.Reconciler[[]netip.Prefix]
	dropIns    *keep.Reconciler[string]
}

func newHostNetwork(deps feature.Deps, source *source, limits *limits) *hostNetwork {
	h := &hostNetwork{source: source, limits: limits, root: deps.Flags.HostRoot}
	routes := &routeKeeper{deps: deps, view: source.view, limits: limits}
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

// mayConfigure is false at first. NetworkManager takes over a link that gets
// an address while it is reading its new drop-in, and never lets go.
func (h *hostNetwork) mayConfigure() bool {
	_, err := h.dropIns.State()
	return !errors.Is(err, keep.ErrPending)
}

// carriesTunnels reports whether the host has followed the plan as far as its tunnels need.
func (h *hostNetwork) carriesTunnels() bool { return works(h.gateway) && works(h.firewall) }

// hostNeeds is what the paths ask of the host.
type hostNeeds struct {
	standInSubnets   []netip.Prefix
	standInAddresses []netip.Addr
	flannel          cluster.Flannel
	wired, encrypts  bool
}

// want tells the reconcilers what the plan and the paths ask of them.
func (h *hostNetwork) want(in *engine.Inputs, needs hostNeeds) {
	p, settings := in.Plan, in.Settings
	limited, limitsVersion := h.limits.state()
	gateway := host.Gateway{Subnets: p.Subnets, Root: h.root}
	rules := host.Rules{
		Underlay:    p.Underlay.Address,
		Subnets:     p.Subnets,
		Peers:       needs.standInSubnets,
		Wired:       needs.wired,
		Encrypts:    needs.encrypts,
		Limited:     limited,
		Uplink:      p.Uplink,
		Masquerade:  settings.Masquerade,
		RandomPorts: settings.MasqueradeRandomPorts,
		Exempt:      settings.MasqueradeExempt,
		Isolated:    in.Isolated,
	}
	for _, tunnel := range p.Tunnels.All {
		rules.Ports = append(rules.Ports, tunnel.Port)
		if device := p.TunnelDevice(tunnel); device != "" {
			gateway.TunnelDevices = append(gateway.TunnelDevices, device)
		}
	}
	for _, end := range []cluster.FlannelEnd{needs.flannel.IPv4, needs.flannel.IPv6} {
		if settings.MigrateFrom == config.Flannel && end.Address.IsValid() && end.Address != rules.Underlay {
			rules.OtherEnds = append(rules.OtherEnds, end.Address)
		}
	}
	if rules.NeedsNodes() {
		rules.Nodes = needs.standInAddresses
	}
	firewalld := firewalldNeeds{subnet: p.Subnets[0], ports: slices.Clone(rules.Ports)}
	if needs.encrypts {
		firewalld.ports = append(firewalld.ports, api.WireGuardPort)
	}
	h.gateway.Want(gateway)
	h.forwarding.Want(p.Subnets)
	h.firewalld.Want(firewalld)
	h.firewall.Want(firewallRules{rules: rules, viewVersion: in.ClusterVersion})
	h.routes.Want(routing{
		own:           p.Subnets,
		clusterCIDRs:  settings.ClusterCIDRs,
		standIns:      needs.standInSubnets,
		apiServer:     h.source.apiServer(),
		viewVersion:   in.ClusterVersion,
		limitsVersion: limitsVersion,
	})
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
