package overlay

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/hello"
	"github.com/plait-net/plait/pkg/internal/plan"
)

// paths turns the peers into flows. It stores nothing for a peer that is simply reached by a tunnel.
type paths struct {
	view              *cluster.View
	direct, encrypted *negotiation
	limits            *limits
	// fromFile is true if a nodes file stands in for announcements.
	fromFile bool

	// These are what all paths follow from. stale is true if those must be chosen anew all the same.
	common   common
	plan     plan.Plan
	settings config.Settings
	stale    bool

	// found was read from the switch. It stands in until the cluster is known, and hasFound is true until then.
	found    []flows.Path
	hasFound bool
	// used has the tunnels that paths have named since all were last chosen.
	used map[config.Encapsulation]bool
	// last has each subnet's tunnel while several are open. A subnet that it lacks had sole, when that was the only one.
	last map[netip.Prefix]config.Encapsulation
	sole config.Encapsulation
	// version rises whenever a path may have changed.
	version int
}

// common is all that a change of which may change any path.
type common struct {
	self Self
	// wanted has the peers' tunnels.
	wanted            cluster.Tunnels
	migrateFrom       config.Network
	direct, encrypted bool
}

func newPaths(view *cluster.View, fromFile bool, wake func()) *paths {
	return &paths{
		view:      view,
		fromFile:  fromFile,
		direct:    newNegotiation(hello.Sending, wake),
		encrypted: newNegotiation(hello.Exclusive, wake),
		limits:    newLimits(),
		used:      map[config.Encapsulation]bool{},
	}
}

func peerOwner(subnet netip.Prefix) engine.Owner { return engine.Owner{Kind: "peer", Prefix: subnet} }

// adopt reads from the switch how far each pair had come. Until the cluster is loaded, its peers also stand in.
func (p *paths) adopt(found []openflow.Flow, loaded bool) {
	if loaded && !p.direct.open && !p.encrypted.open {
		return
	}
	p.found = slices.DeleteFunc(flows.PathsOf(found), func(path flows.Path) bool { return path.Subnet.IsSingleIP() })
	p.hasFound = true
	p.stale = true
	p.limits.adopt(found)
	p.direct.forgetPairs()
	p.encrypted.forgetPairs()
	for _, path := range p.found {
		if path.AdmitsDirect {
			p.direct.inherited = true
			p.direct.begin(nil, path.Subnet, stageOf(path, flows.WireDirect))
		}
		if path.AdmitsEncrypted {
			p.encrypted.inherited = true
			p.encrypted.begin(nil, path.Subnet, stageOf(path, flows.WireEncrypted))
		}
	}
}

func stageOf(path flows.Path, wire flows.Wire) hello.Stage {
	switch {
	case path.Wire != wire:
		return hello.Admitting
	case path.RefusesTunnels:
		return hello.Exclusive
	}
	return hello.Sending
}

// follow takes what all paths depend on.
func (p *paths) follow(in *engine.Inputs, self Self, wanted cluster.Tunnels) {
	next := common{self, wanted, in.Settings.MigrateFrom, p.direct.usable, p.encrypted.usable}
	if next != p.common || !in.Plan.Equal(p.plan) {
		p.stale = true
	}
	p.common = next
	if open := cluster.TunnelsOf(self.Open[:]...); !open[1].Valid() {
		p.last = nil
		p.sole = open[0]
	} else if p.last == nil {
		p.last = map[netip.Prefix]config.Encapsulation{}
	}
	p.plan = in.Plan
	p.settings = in.Settings.Settings
}

// standIn keeps the paths that were found.
func (p *paths) standIn(wants *engine.Wants) {
	if !p.stale {
		return
	}
	p.stale = false
	p.version++
	for _, path := range p.found {
		isTunnel := int(path.Wire) < len(p.plan.Tunnels)
		lostTunnel := isTunnel && !p.plan.Tunnels[path.Wire].Valid()
		if lostTunnel || path.Wire == flows.WireDirect && !p.direct.usable {
			path.Wire, _ = p.plan.Tunnels.Wire(p.plan.Tunnel)
		}
		limit := p.limits.set(path.Subnet, p.limits.found[path.Subnet], p.plan)
		wants.SetFlows(peerOwner(path.Subnet), append(path.Flows(), limit...))
	}
}

// step applies the cluster's changes, and those of the pairs.
func (p *paths) step(now time.Time, routes []cluster.Route, wants *engine.Wants) {
	isNew := p.newness(routes)
	sweep := p.stale
	for _, path := range p.found {
		p.withdraw(path.Subnet, wants)
	}
	for _, route := range routes {
		switch {
		case !route.Via.IsValid():
			p.withdraw(route.Subnet, wants)
			sweep = true
		case !p.stale:
			p.add(route.Node, route.Subnet, isNew(route.Node, route.Subnet), wants)
		}
	}
	if p.stale {
		clear(p.used)
		for _, node := range p.view.Peers() {
			for _, subnet := range node.Subnets {
				p.add(node, subnet, isNew(node, subnet), wants)
			}
		}
	}
	p.found = nil
	p.hasFound = false
	p.stale = false
	for _, n := range []*negotiation{p.direct, p.encrypted} {
		if sweep {
			p.endOrphans(n)
		}
		for _, pair := range n.advance(now, p.plan.Subnets) {
			p.setFlows(pair.node, pair.subnet, wants)
		}
	}
}

// newness returns a test for the subnets that had no path before these routes, or had one to another
// node. On a switch that was found empty, as after a reboot, all are new. Only encryption needs to know.
func (p *paths) newness(routes []cluster.Route) func(*cluster.Node, netip.Prefix) bool {
	if !p.encrypted.wants {
		return func(*cluster.Node, netip.Prefix) bool { return false }
	}
	if p.hasFound {
		known := map[flows.Peer]bool{}
		for _, path := range p.found {
			known[path.Peer] = true
			if path.Wire == flows.WireFlannel {
				known[flows.Peer{Subnet: path.Subnet}] = true // flannel may know the node by another address
			}
		}
		return func(node *cluster.Node, subnet netip.Prefix) bool {
			return !known[flows.Peer{Subnet: subnet, Address: node.Underlay}] && !known[flows.Peer{Subnet: subnet}]
		}
	}
	// A subnet that had a path is first withdrawn from its node. One that the routes leave alone has a path too.
	earlierNode := map[netip.Prefix]string{}
	for _, route := range slices.Backward(routes) {
		earlierNode[route.Subnet] = ""
		if !route.Via.IsValid() {
			earlierNode[route.Subnet] = route.Node.Name
		}
	}
	return func(node *cluster.Node, subnet netip.Prefix) bool {
		name, touched := earlierNode[subnet]
		return touched && name != node.Name
	}
}

// withdraw leaves the subnet's pairs, since most subnets are withdrawn only to be added again.
func (p *paths) withdraw(subnet netip.Prefix, wants *engine.Wants) {
	wants.SetFlows(peerOwner(subnet), nil)
	p.limits.set(subnet, 0, p.plan)
	p.version++
}

// endOrphans ends the pairs of the subnets that no peer has any more.
func (p *paths) endOrphans(n *negotiation) {
	if len(n.pairs) == 0 {
		return
	}
	current := map[*cluster.Node]bool{}
	for _, node := range p.view.Peers() {
		current[node] = true
	}
	for _, pair := range n.pairs {
		if !current[pair.node] {
			n.end(pair.subnet)
		}
	}
}

func (p *paths) add(node *cluster.Node, subnet netip.Prefix, isNew bool, wants *engine.Wants) {
	// No packet passes between this node and a subnet of a family that it lacks.
	if agentAddress(p.plan.Subnets, subnet).IsValid() {
		p.pairDirectly(node, subnet)
		p.pairEncrypted(node, subnet, isNew)
		p.direct.noteDeparture(subnet, node.Offered().Direct)
		p.encrypted.noteDeparture(subnet, node.Offered().WireGuard)
	}
	p.setFlows(node, subnet, wants)
}

// pairDirectly begins anew for another MAC, since nothing shows yet that the link reaches it.
func (p *paths) pairDirectly(node *cluster.Node, subnet netip.Prefix) {
	n := p.direct
	switch pair := n.pair(subnet); {
	case !n.usable || !offersDirect(p.common.self, node):
		n.end(subnet)
	case pair == nil || pair.subnet != subnet || pair.node != nil && pair.node.Offered().MAC != node.Offered().MAC:
		n.begin(node, subnet, hello.Admitting)
	default:
		pair.node = node
	}
}

// pairEncrypted uses plaintext only with a node that is known to have no key, or that has been using it so far.
func (p *paths) pairEncrypted(node *cluster.Node, subnet netip.Prefix, isNew bool) {
	n := p.encrypted
	key := node.Offered().Key
	isSilent := !p.fromFile && node.Tunnel == "" && !node.RunsFlannel()
	mayEncrypt := key.Valid() || isSilent && n.wants
	switch pair := n.pair(subnet); {
	case !n.usable || !mayEncrypt:
		n.end(subnet)
	case isNew && n.wants:
		n.begin(node, subnet, hello.Exclusive)
		n.greet(n.pair(subnet)) // the peer may be on its way off the wire
	case pair != nil && pair.subnet == subnet:
		// WireGuard repeats a refused handshake only after five seconds, and this starts one at once.
		if pair.node != nil && pair.node.Offered().Key != key {
			n.greet(pair)
		}
		pair.node = node
	case key.Valid():
		n.begin(node, subnet, hello.Admitting)
	}
}

func (p *paths) choose(node *cluster.Node, subnet netip.Prefix) Path {
	peer := Peer{
		Node:       node,
		Subnet:     subnet,
		LastTunnel: cmp.Or(p.last[subnet], p.sole),
		Direct:     p.direct.agreement(subnet),
		Encrypted:  p.encrypted.agreement(subnet),
	}
	return Choose(p.common.self, peer, p.settings)
}

func (p *paths) setFlows(node *cluster.Node, subnet netip.Prefix, wants *engine.Wants) {
	path := p.choose(node, subnet)
	p.used[path.Tunnel] = true
	if p.last != nil {
		p.last[subnet] = path.Tunnel
	}
	p.version++
	wants.SetFlows(peerOwner(subnet), append(path.Flows(), p.limits.set(subnet, path.MTU, p.plan)...))
}

func (p *paths) usedTunnels() []config.Encapsulation { return slices.Collect(maps.Keys(p.used)) }

// standIns returns the subnets and the addresses of the peers that were found.
func (p *paths) standIns() (subnets []netip.Prefix, addresses []netip.Addr) {
	for _, path := range p.found {
		subnets = append(subnets, path.Subnet)
		addresses = append(addresses, path.Address)
	}
	return subnets, addresses
}

// allPeersIn reports whether a network holds all peers, so that none needs a tunnel.
func (p *paths) allPeersIn(network netip.Prefix) bool {
	needsTunnel := func(n *cluster.Node) bool { return !network.Contains(n.Underlay) || n.RunsFlannel() }
	peers, version := p.view.PeersAt()
	if version != 0 {
		return !slices.ContainsFunc(peers, needsTunnel)
	}
	return !slices.ContainsFunc(p.found, func(path flows.Path) bool { return !network.Contains(path.Address) })
}
