package inspect

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/host"
	"github.com/plait-net/plait/pkg/internal/ping"
	"github.com/plait-net/plait/pkg/internal/probe"
)

const (
	// minTunnelOverhead is a lower bound on the bytes that any of the tunnels adds to a packet.
	minTunnelOverhead = 40
	maxParallelPings  = 128
)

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

// checkProbes pings a bounded number of peers, over the underlay and through the tunnel.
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
		// checkPeerSettings has already reported a peer with another tunnel.
		if wanted && !usesOtherTunnel(status, peer) {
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
		overlaySize := mtus.gateway
		if peer.MTU > ping.SmallSize {
			overlaySize = min(overlaySize, peer.MTU)
		}
		underlaySize := min(mtus.underlay, overlaySize+minTunnelOverhead)
		gateway := probe.Gateway(d.subnets(), peer.Subnets)

		result := &results[i]
		start(peer.Address, ping.SmallSize, &result.underlaySmall)
		start(peer.Address, underlaySize, &result.underlayFull)
		start(gateway, ping.SmallSize, &result.overlaySmall)
		start(gateway, overlaySize, &result.overlayFull)
	}
	err := pings.Wait()
	return results, err
}

// reportProbe names the fault that explains a peer's missing answers, if any are missing.
func (d *doctor) reportProbe(peer api.Node, r probeResult) {
	const mtuRemedy = "correct the MTU along the path, or lower the mtu setting and recreate the pods"
	switch {
	case r.overlaySmall && r.overlayFull:
		// The tunnel works, so it does not matter whether the underlay answers pings.
	case !r.overlaySmall && !r.underlaySmall:
		d.failPeer(peer.Name, "check that the node is up, and the network between the two",
			"%s (%s) answers neither over the underlay nor through the tunnel: it is dead or cut off",
			peer.Name, peer.Address)
	case !r.overlaySmall:
		d.failPeer(peer.Name, "allow "+d.tunnelTraffic()+" in both directions between the two, and run plaitctl doctor there",
			"the underlay to %s (%s) works, but the tunnel does not: a firewall drops it, or Plait is not running there",
			peer.Name, peer.Address)
	case r.underlaySmall && !r.underlayFull:
		d.failPeer(peer.Name, mtuRemedy,
			"small packets reach %s, but large ones do not, even over the underlay: the path is an MTU black hole",
			peer.Name)
	default:
		d.failPeer(peer.Name, mtuRemedy,
			"small packets reach %s through the tunnel, but full-size ones do not: the path is an MTU black hole",
			peer.Name)
	}
}

// tunnelTraffic says what a firewall must let through. The switch knows that even while the agent is down.
func (d *doctor) tunnelTraffic() string {
	// The probes depend on ovsCheck, which has opened the database.
	db, _ := d.database()
	tunnel, _ := db.Interface(api.Tunnel)
	switch tunnel.Type {
	case "gre", "ip6gre":
		return "IP protocol 47 (GRE)"
	case "geneve":
		return "UDP " + cmp.Or(tunnel.Options["dst_port"], "6081") + " (Geneve)"
	}
	return "UDP " + cmp.Or(tunnel.Options["dst_port"], "4789") + " (VXLAN)"
}
