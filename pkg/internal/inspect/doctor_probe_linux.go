package inspect

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/ping"
	"github.com/plait-net/plait/pkg/internal/probe"
)

const maxParallelPings = 128

// linkMTUs has the MTUs of the two links that probes leave by.
type linkMTUs struct {
	underlay int
	gateway  int
}

// probeResult says which of the four pings a peer has answered.
type probeResult struct {
	underlaySmall bool
	underlayFull  bool
	overlaySmall  bool
	overlayFull   bool
}

// checkProbes pings a bounded number of peers, over the underlay and by the path to each.
func (d *doctor) checkProbes() {
	mtus, err := d.readMTUs()
	if err != nil {
		d.unknown("%v", err)
		return
	}
	all, err := d.peers()
	if err != nil {
		d.unknown("cannot list the peers: %v", err)
		return
	}
	d.checkPeerNames(all)

	peers := d.choosePeers(all)
	results, err := d.probe(peers, mtus)
	if err != nil {
		d.unknown("cannot send probes: %v", err)
		return
	}
	for i, peer := range peers {
		d.reportProbe(peer, results[i])
	}
	d.pass("%d of %d peers were probed, and answer small and full-size packets", len(peers), len(all))
}

func (d *doctor) readMTUs() (linkMTUs, error) {
	survey, err := host.TakeSurvey()
	if err != nil {
		return linkMTUs{}, err
	}
	underlay, underlayErr := survey.Underlay("", d.address())
	gateway, gatewayErr := net.InterfaceByName(api.Gateway)
	if err := errors.Join(underlayErr, gatewayErr); err != nil {
		return linkMTUs{}, err
	}
	return linkMTUs{underlay: underlay.MTU, gateway: gateway.MTU}, nil
}

// checkPeerNames fails for each requested peer that does not exist. The node's own
// name is allowed, since the same request may go to every node.
func (d *doctor) checkPeerNames(all []api.Node) {
	for _, name := range d.request.Peers {
		exists := slices.ContainsFunc(all, func(peer api.Node) bool { return peer.Name == name })
		if !exists && name != d.name() {
			d.fail("plaitctl nodes lists them", "this node has no peer named %q", name)
		}
	}
}

// choosePeers returns the peers to probe.
func (d *doctor) choosePeers(all []api.Node) []api.Node {
	// If the agent is down, no peer counts as having another tunnel.
	status, _ := d.status()
	named := d.request.Peers
	var peers []api.Node
	for _, peer := range all {
		wanted := len(named) == 0 || slices.Contains(named, peer.Name)
		// checkPeerSettings has already reported a peer that has no path.
		if wanted && !hasNoPath(status, peer) {
			peers = append(peers, peer)
		}
	}

	// Each node starts with the peers that follow it by name, so that all nodes together cover the cluster.
	self := d.name()
	if next := slices.IndexFunc(peers, func(peer api.Node) bool { return peer.Name > self }); next > 0 {
		peers = slices.Concat(peers[next:], peers[:next])
	}
	limit := max(d.request.Probes, len(named))
	return peers[:min(len(peers), limit)]
}

// probe sends the four pings to each peer, in parallel. It returns an error if any of them could not be sent.
func (d *doctor) probe(peers []api.Node, mtus linkMTUs) ([]probeResult, error) {
	var pings errgroup.Group
	pings.SetLimit(maxParallelPings)
	start := func(to netip.Addr, size int, answered *bool) {
		if !to.IsValid() {
			// There is no address to try, which is not a fault of the path.
			*answered = true
			return
		}
		pings.Go(func() (err error) {
			*answered, err = ping.Answers(d.ctx, to, size)
			return err
		})
	}

	results := make([]probeResult, len(peers))
	for i, peer := range peers {
		gateway := probe.Gateway(d.subnets(), peer.Subnets)
		path := d.probedPath(peer)
		if path.Via == api.PathFlannel {
			// flannel makes the gateway with the first pod, but always has the address before it.
			gateway = gateway.Prev()
		}
		overlaySize := mtus.gateway
		for _, limit := range []int{path.MTU, peer.MTU} {
			if limit > ping.SmallSize {
				overlaySize = min(overlaySize, limit)
			}
		}
		underlaySize := min(mtus.underlay, overlaySize+overheadOf(path.Via, peer.Address))

		result := &results[i]
		start(peer.Address, ping.SmallSize, &result.underlaySmall)
		start(peer.Address, underlaySize, &result.underlayFull)
		start(gateway, ping.SmallSize, &result.overlaySmall)
		start(gateway, overlaySize, &result.overlayFull)
	}
	err := pings.Wait()
	return results, err
}

// probedPath returns the path to the subnet that a peer is probed in.
func (d *doctor) probedPath(peer api.Node) api.Path {
	gateway := probe.Gateway(d.subnets(), peer.Subnets)
	for i, subnet := range peer.Subnets {
		if subnet.Contains(gateway) && i < len(peer.Paths) {
			return peer.Paths[i]
		}
	}
	// An agent that gives no paths is of a release that has one tunnel.
	return api.Path{Via: d.pathThrough(api.Tunnel)}
}

// overheadOf returns how many bytes a path adds to a packet for a peer's address.
func overheadOf(via string, address netip.Addr) int {
	switch via {
	case api.PathDirect:
		return 0
	case api.PathWireGuard:
		return config.WireGuardOverhead(address)
	}
	return tunnelOf(via).Overhead(address)
}

// tunnelOf returns the tunnel of a path that has one. It takes one that it cannot read for the default.
func tunnelOf(via string) config.Encapsulation {
	if via == api.PathFlannel {
		return config.FlannelVXLAN
	}
	tunnel, err := config.ParseEncapsulation(via)
	if err != nil {
		return config.Settings{}.Encapsulation()
	}
	return tunnel
}

// reportProbe names the fault that explains a peer's missing answers, if any are missing.
func (d *doctor) reportProbe(peer api.Node, r probeResult) {
	const (
		mtuRemedy = "correct the MTU along the path, or lower the mtu setting and recreate the pods"
		natLimit  = "; nodes behind one-to-one NAT are not supported"
	)
	via := d.probedPath(peer).Via
	way := DescribePath("")
	if !IsOwnTunnel(via) {
		way = DescribePath(via)
	}
	switch {
	case r.overlaySmall && r.overlayFull:
		// The path works, so it does not matter whether the underlay answers pings.
	case !r.overlaySmall && !r.underlaySmall:
		d.failPeer(peer.Name, "check that the node is up, and the network between the two"+natLimit,
			"%s (%s) answers neither over the underlay nor through %s: it is dead or cut off",
			peer.Name, peer.Address, way)
	case !r.overlaySmall:
		remedy := "allow " + trafficOf(via) + " in both directions between the two, and run plaitctl doctor there"
		d.failPeer(peer.Name, remedy+natLimit,
			"the underlay to %s (%s) works, but %s does not: a firewall drops it, or Plait is not running there",
			peer.Name, peer.Address, way)
	case r.underlaySmall && !r.underlayFull:
		d.failPeer(peer.Name, mtuRemedy,
			"small packets reach %s, but large ones do not, even over the underlay: the path is an MTU black hole",
			peer.Name)
	default:
		d.failPeer(peer.Name, mtuRemedy,
			"small packets reach %s through %s, but full-size ones do not: the path is an MTU black hole",
			peer.Name, way)
	}
}

// trafficOf says what a firewall must let through for a path.
func trafficOf(via string) string {
	switch via {
	case api.PathDirect:
		return "packets with pods' addresses"
	case api.PathWireGuard:
		return fmt.Sprintf("UDP %d (WireGuard)", api.WireGuardPort)
	}
	tunnel := tunnelOf(via)
	switch tunnel.Tunnel {
	case config.GRE:
		return "IP protocol 47 (GRE)"
	case config.Geneve:
		return fmt.Sprintf("UDP %d (Geneve)", tunnel.Port)
	}
	return fmt.Sprintf("UDP %d (VXLAN)", tunnel.Port)
}
