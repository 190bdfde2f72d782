package overlay

import (
	"context"
	"net/netip"
	"slices"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/feature"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/keep"
)

// routing is what the host's routes follow from.
type routing struct {
	own, clusterCIDRs, standIns []netip.Prefix
	apiServer                   []netip.Addr
	// viewVersion stands for the peers, which are too many to compare at each step. It is 0 until they are known.
	viewVersion int
	// limitsVersion stands for the size limits.
	limitsVersion int
}

type routeKeeper struct {
	deps   feature.Deps
	view   *cluster.View
	limits *limits
	// gatewayChanged is set when the gateway's link or addresses have changed, which costs it its routes.
	gatewayChanged atomic.Bool
}

func (k *routeKeeper) apply(ctx context.Context, want routing, out *keep.Outcome) error {
	peers, version := k.view.Routed()
	limits, limitsVersion := k.limits.all()
	if version != want.viewVersion || limitsVersion != want.limitsVersion {
		return keep.ErrStale
	}
	all := host.Routing{
		Own:       want.own,
		Peers:     append(peers, want.standIns...),
		Limits:    limits,
		Complete:  version != 0,
		APIServer: want.apiServer,
	}
	if all.Complete {
		all.ClusterCIDRs = k.freeOfHosts(ctx, want.clusterCIDRs, want.apiServer)
	}
	// The gateway's repair is the one to report then. Counting this one too would make a fight out of unrelated faults.
	changedBefore := k.gatewayChanged.Swap(false)
	err := k.deps.Host.Routes.Keep(all, out)
	out.Expected = out.Expected || changedBefore || k.gatewayChanged.Load()
	if err != nil && changedBefore {
		k.gatewayChanged.Store(true)
	}
	return err
}

// freeOfHosts returns the cluster CIDRs that may be routed whole. One that holds a node or
// the API server would take that host into the switch, so its subnets are routed one by one.
func (k *routeKeeper) freeOfHosts(ctx context.Context, cidrs []netip.Prefix, apiServer []netip.Addr) []netip.Prefix {
	if len(cidrs) > 0 && k.deps.Kube != nil {
		// The agent may know the API server only by its Service address.
		advertised, err := k.deps.Kube.Advertised(ctx)
		if err != nil {
			k.deps.Log.Debug("the cluster CIDR is not routed whole", zap.Error(err))
			return nil
		}
		apiServer = slices.Concat(apiServer, advertised)
	}
	return slices.DeleteFunc(slices.Clone(cidrs), func(cidr netip.Prefix) bool {
		return slices.ContainsFunc(apiServer, cidr.Contains) || k.view.HasNodeIn(cidr)
	})
}
