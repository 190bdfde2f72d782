package overlay

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/plan"
)

// tick is the step of the simulations' clocks.
const tick = 250 * time.Millisecond

// announced is an entry in the log of the API server.
type announced struct {
	author int
	tunnel config.Encapsulation
	offer  cluster.Offer
}

// tunnelNode does with its tunnels what Step and tellPeers do.
type tunnelNode struct {
	// firstRelease is true of a node that sends and receives by its one tunnel, whatever others announce.
	firstRelease bool
	goal         config.Encapsulation
	pausedUntil  time.Time

	// read is how much of the log it has read, and view is what that says.
	read   int
	view   []*cluster.Node
	census census

	tunnels tunnels
	working cluster.Tunnels
	// sendsBy has the tunnel in its flows for each peer.
	sendsBy map[int]config.Encapsulation

	// want is what it should announce, and inFlight is on its way to the API server.
	want     announced
	said     statement
	inFlight *announced
}

type tunnelCluster struct {
	random  *rand.Rand
	now     time.Time
	log     []announced
	nodes   []*tunnelNode
	history []string
}

func newTunnelCluster(seed uint64) *tunnelCluster {
	c := &tunnelCluster{random: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(0, 0)}
	size := 2 + c.random.IntN(3)
	for i := range size {
		n := &tunnelNode{
			firstRelease: c.random.IntN(4) == 0,
			goal:         vxlan,
			view:         make([]*cluster.Node, size),
			census:       newCensus(),
			tunnels:      tunnels{open: plan.Tunnels{vxlan}},
			working:      cluster.TunnelsOf(vxlan),
			sendsBy:      map[int]config.Encapsulation{},
			want:         announced{author: i, tunnel: vxlan},
		}
		c.nodes = append(c.nodes, n)
		c.log = append(c.log, n.want)
	}
	for i, n := range c.nodes {
		c.readLog(i, size)
		for peer := range c.nodes {
			if peer != i {
				n.sendsBy[peer] = vxlan
			}
		}
	}
	return c
}

func (c *tunnelCluster) note(format string, args ...any) {
	c.history = append(c.history, fmt.Sprint(c.now.Sub(time.Unix(0, 0)), ": ", fmt.Sprintf(format, args...)))
}

func (c *tunnelCluster) oneIn(n int) bool { return c.random.IntN(n) == 0 }

func (c *tunnelCluster) readLog(i, count int) {
	n := c.nodes[i]
	for _, entry := range c.log[n.read : n.read+count] {
		node := &cluster.Node{Tunnel: entry.tunnel.String(), Offer: &entry.offer}
		if old := n.view[entry.author]; old != nil && entry.author != i {
			n.census.count(old, -1)
		}
		if entry.author != i {
			n.census.count(node, 1)
		}
		n.view[entry.author] = node
	}
	n.read += count
	if count > 0 {
		c.note("node %d has read up to entry %d", i, n.read-1)
	}
}

func (c *tunnelCluster) step(i int) {
	n := c.nodes[i]
	settings := config.Settings{Tunnel: n.goal.Tunnel, TunnelPort: int(n.goal.Port)}
	d := n.census.demand(n.view[i], n.said, settings, false)
	before := n.tunnels.open
	n.tunnels.follow(c.now, d, func(config.Encapsulation) error { return nil })
	if n.tunnels.open != before {
		c.note("node %d has %s open", i, cluster.TunnelsOf(n.tunnels.open[:]...))
	}
	// A port is gone at once, and takes a while to come.
	var working []config.Encapsulation
	for _, tunnel := range n.tunnels.open.All {
		if n.working.Has(tunnel) || c.oneIn(3) {
			working = append(working, tunnel)
		}
	}
	n.working = cluster.TunnelsOf(working...)

	own := n.tunnels.own(d, n.working, cluster.Tunnels{})
	self := Self{Tunnel: own, Open: n.tunnels.open, Usable: n.tunnels.usable(d, n.working)}
	for peer := range c.nodes {
		if tunnel := chooseTunnel(self, n.view[peer], n.sendsBy[peer]); peer != i && tunnel != n.sendsBy[peer] {
			n.sendsBy[peer] = tunnel
			c.note("node %d sends to %d by %s", i, peer, tunnel)
		}
	}
	if n.working.Has(self.Tunnel) && d.maySpeak() {
		n.want.tunnel = self.Tunnel
		n.want.offer.Receives, n.want.offer.Sends = d.offered(self.Tunnel, n.working, slices.Collect(maps.Values(n.sendsBy)))
		n.said = statement{tunnel: n.want.tunnel, offer: n.want.offer}
	}
}

// announce goes by the node's own view of its Node, as the announcer does.
func (c *tunnelCluster) announce(i int) {
	n := c.nodes[i]
	have := n.view[i]
	switch {
	case n.inFlight == nil && (have.Tunnel != n.want.tunnel.String() || have.Offered() != n.want.offer):
		n.inFlight = new(n.want)
	case n.inFlight != nil && c.oneIn(2):
		entry := *n.inFlight
		n.inFlight = nil
		// The API server drops a patch that changes nothing.
		if entry != c.latest(i) {
			c.note("entry %d: node %d announces %s %s", len(c.log), i, entry.tunnel, entry.offer.Annotation(""))
			c.log = append(c.log, entry)
		}
	}
}

func (c *tunnelCluster) latest(author int) announced {
	for _, entry := range slices.Backward(c.log) {
		if entry.author == author {
			return entry
		}
	}
	return announced{}
}

// advance gives each agent that runs a turn.
func (c *tunnelCluster) advance() {
	c.now = c.now.Add(tick)
	for _, i := range c.random.Perm(len(c.nodes)) {
		n := c.nodes[i]
		if n.firstRelease || c.now.Before(n.pausedUntil) {
			continue
		}
		if c.oneIn(2) {
			c.readLog(i, c.random.IntN(len(c.log)-n.read+1))
		}
		c.step(i)
		c.announce(i)
	}
}

func (c *tunnelCluster) disturb(goals []config.Encapsulation) {
	i := c.random.IntN(len(c.nodes))
	switch n := c.nodes[i]; {
	case n.firstRelease:
		n.firstRelease = !c.oneIn(50)
	case c.oneIn(6):
		n.goal = goals[c.random.IntN(len(goals))]
		c.note("node %d wants %s", i, n.goal)
	case c.oneIn(20):
		n.pausedUntil = c.now.Add(time.Duration(c.random.Int64N(int64(4 * drainTime))))
		c.note("node %d pauses", i)
	}
}

func (c *tunnelCluster) loss() error {
	for i, n := range c.nodes {
		for peer, tunnel := range n.sendsBy {
			if far := c.nodes[peer].working; !n.working.Has(tunnel) || !far.Has(tunnel) {
				return fmt.Errorf("node %d sends to %d by %s, but the two have %s and %s", i, peer, tunnel, n.working, far)
			}
		}
	}
	return nil
}

func (c *tunnelCluster) leftovers(goal config.Encapsulation) error {
	for i, n := range c.nodes {
		open, last := cluster.TunnelsOf(n.tunnels.open[:]...), c.latest(i)
		if open != cluster.TunnelsOf(goal) || last != (announced{author: i, tunnel: goal}) {
			return fmt.Errorf("node %d has %s open, and announces %s %s", i, open, last.tunnel, last.offer.Annotation(""))
		}
	}
	return nil
}

// change has nodes pick among some goals for a while, and then gives all the first of those.
func (c *tunnelCluster) change(goals ...config.Encapsulation) error {
	const unrest, calm = 100, 150
	for i := range unrest + calm {
		switch {
		case i < unrest:
			c.disturb(goals)
		case i == unrest:
			c.note("all want %s", goals[0])
			for _, n := range c.nodes {
				n.firstRelease = false
				n.goal = goals[0]
			}
		}
		c.advance()
		if err := c.loss(); err != nil {
			return err
		}
	}
	return c.leftovers(goals[0])
}

func lastLines(history []string) string {
	return strings.Join(history[max(0, len(history)-40):], "\n")
}

func TestNodesChangeTunnelsInAnyOrderWithoutLossAndEndWithOne(t *testing.T) {
	for seed := range uint64(100) {
		c := newTunnelCluster(seed)
		for _, goal := range []config.Encapsulation{geneve, gre, vxlan} {
			if err := c.change(goal); err != nil {
				t.Fatalf("seed %d: %v, after:\n%s", seed, err, lastLines(c.history))
			}
		}
	}
}

func TestNodesChangeTheirMindsAtAnyTimeWithoutLoss(t *testing.T) {
	for _, goals := range [][]config.Encapsulation{{vxlan, geneve}, {geneve, vxlan, gre, config.FlannelVXLAN}} {
		for seed := range uint64(200) {
			c := newTunnelCluster(seed)
			if err := c.change(goals...); err != nil {
				t.Fatalf("seed %d of %v: %v, after:\n%s", seed, goals, err, lastLines(c.history))
			}
		}
	}
}

func TestTunnelIsRefusedWhileItsPortOrAllPlacesAreTaken(t *testing.T) {
	another := config.Encapsulation{Tunnel: config.VXLAN, Port: 1}
	for _, c := range []struct {
		open     plan.Tunnels
		goal     config.Encapsulation
		obstacle error
		want     string
	}{
		{plan.Tunnels{vxlan}, config.Encapsulation{Tunnel: config.Geneve, Port: vxlan.Port}, nil, "cannot share a port"},
		{plan.Tunnels{vxlan, geneve, gre, config.FlannelVXLAN}, another, nil, "no more can be open"},
		{plan.Tunnels{vxlan}, geneve, errors.New("another device has the port"), "another device"},
	} {
		working := cluster.TunnelsOf(c.open[:]...)
		d := demand{goal: c.goal, announced: vxlan, wanted: working.List(), complete: true}
		state := tunnels{open: c.open}
		state.follow(time.Now(), d, func(config.Encapsulation) error { return c.obstacle })
		own := state.own(d, working, cluster.Tunnels{})
		if state.open != c.open || own != vxlan || !strings.Contains(fmt.Sprint(state.refused[c.goal]), c.want) {
			t.Errorf("%s beside %s leaves %v open, with %s announced: %v", c.goal, working, state.open, own, state.refused)
		}
	}
}
