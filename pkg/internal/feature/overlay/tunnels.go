package overlay

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/config"
	"github.com/plait-net/plait/pkg/internal/plan"
)

// Every node opens each tunnel that any node wants to be reached by, so nodes may differ for as long as they like.
//
// A tunnel closes without loss because all nodes see all announcements in one order. A node sends by a tunnel only
// after it has seen itself announce that, and closes one only after it has seen itself withdraw it. Whichever of the
// two announcements comes second, its author has seen the other. A node makes no announcement before it has seen its last.

// drainTime is how long a way stays open after its last use. The sender's datapath follows its flows a moment later.
const drainTime = 2 * time.Second

// census counts the peers' subnets by what their nodes announce.
type census struct {
	// wanted is by the tunnel that they want to be reached by, and sent by each that they may send by.
	wanted, sent map[config.Encapsulation]int
	flannel      int
}

func newCensus() census {
	return census{wanted: map[config.Encapsulation]int{}, sent: map[config.Encapsulation]int{}}
}

// count adds a subnet of a node for a change of 1, and removes it for -1.
func (c *census) count(n *cluster.Node, change int) {
	if tunnel, announced := tunnelOf(n); announced {
		addCount(c.wanted, tunnel, change)
	}
	for _, tunnel := range n.Offered().Sends {
		if tunnel.Valid() {
			addCount(c.sent, tunnel, change)
		}
	}
	if n.RunsFlannel() {
		c.flannel += change
	}
}

func addCount(counts map[config.Encapsulation]int, tunnel config.Encapsulation, change int) {
	counts[tunnel] += change
	if counts[tunnel] == 0 {
		delete(counts, tunnel)
	}
}

// statement is what a node announces of its paths.
type statement struct {
	tunnel config.Encapsulation
	offer  cluster.Offer
}

func (s statement) receives(tunnel config.Encapsulation) bool {
	return tunnel == s.tunnel || s.offer.Receives.Has(tunnel)
}

func (s statement) sends(tunnel config.Encapsulation) bool {
	return tunnel == s.tunnel || s.offer.Sends.Has(tunnel)
}

// demand is what the cluster asks of this node's tunnels.
type demand struct {
	// goal is the tunnel that the node should be reached by.
	goal config.Encapsulation
	// announced is the one that it is known by, if any, and offer is the rest of what it is known by.
	announced config.Encapsulation
	offer     cluster.Offer
	// said is its latest statement, which the cluster may have yet to show. It is zero until it has made one.
	said statement
	// wanted has those that peers are reached by, the most common first. sent has those that peers may send by.
	wanted, sent []config.Encapsulation
	// complete is false until the cluster is known.
	complete bool
}

func (c *census) demand(self *cluster.Node, said statement, settings config.Settings, fromFile bool) demand {
	d := demand{goal: settings.Encapsulation(), said: said, complete: self != nil}
	if self == nil {
		return d
	}
	d.announced, _ = tunnelOf(self)
	d.offer = self.Offered()
	if fromFile && d.announced.Valid() {
		d.goal = d.announced
	}
	d.wanted = slices.SortedFunc(maps.Keys(c.wanted), func(a, b config.Encapsulation) int {
		return cmp.Or(cmp.Compare(c.wanted[b], c.wanted[a]), a.Compare(b))
	})
	if settings.MigrateFrom == config.Flannel && c.flannel > 0 {
		d.wanted = append(d.wanted, config.FlannelVXLAN)
	}
	d.sent = slices.Collect(maps.Keys(c.sent))
	return d
}

// toOpen returns the tunnels that should be open, the most important first.
func (d demand) toOpen() []config.Encapsulation {
	if !d.complete {
		return nil
	}
	return slices.Concat([]config.Encapsulation{d.announced}, d.wanted, []config.Encapsulation{d.goal}, d.offer.Receives[:])
}

// holds reports whether an open tunnel must stay open.
func (d demand) holds(tunnel config.Encapsulation) bool {
	return !d.complete || slices.Contains(d.toOpen(), tunnel) || slices.Contains(d.sent, tunnel) || d.said.receives(tunnel)
}

func (d demand) seen() statement { return statement{tunnel: d.announced, offer: d.offer} }

// maySpeak reports whether the node may make another statement.
func (d demand) maySpeak() bool { return !d.said.tunnel.Valid() || d.said == d.seen() }

// tunnels decides which are open.
type tunnels struct {
	open plan.Tunnels
	// heldAt is when each was last known to be needed.
	heldAt [cluster.MostTunnels]time.Time
	// refused says why some that should be open are not.
	refused map[config.Encapsulation]error
}

// follow opens and closes tunnels. obstacle says why the host has no room for one.
func (t *tunnels) follow(now time.Time, d demand, obstacle func(config.Encapsulation) error) {
	for wire, tunnel := range t.open.All {
		switch held := d.holds(tunnel); {
		case held && d.complete:
			t.heldAt[wire] = now
		case !held && now.Sub(t.heldAt[wire]) >= drainTime:
			t.open[wire] = config.Encapsulation{}
		}
	}
	t.refused = nil
	for _, tunnel := range d.toOpen() {
		if _, isOpen := t.open.Wire(tunnel); isOpen || !tunnel.Valid() {
			continue
		}
		if err := cmp.Or(t.conflict(tunnel), obstacle(tunnel)); err != nil {
			t.refuse(tunnel, err)
			continue
		}
		wire := slices.Index(t.open[:], config.Encapsulation{})
		t.open[wire] = tunnel
		t.heldAt[wire] = now
	}
	// A node has a tunnel in any case. If this one cannot work, the plan says why.
	if t.open == (plan.Tunnels{}) {
		t.open[0] = d.goal
		t.refused = nil
	}
}

func (t *tunnels) refuse(tunnel config.Encapsulation, cause error) {
	if t.refused == nil {
		t.refused = map[config.Encapsulation]error{}
	}
	t.refused[tunnel] = cause
}

// conflict returns why a tunnel cannot be opened beside the others.
func (t *tunnels) conflict(tunnel config.Encapsulation) error {
	if other, shared := t.sharesPort(tunnel); shared {
		return fmt.Errorf("%s is still in use, and two types cannot share a port; "+
			"move to another port first, or go by %s with confirm: [tunnel=%s]", other, tunnel.Detour(), tunnel.Tunnel)
	}
	if !slices.Contains(t.open[:], config.Encapsulation{}) {
		return fmt.Errorf("%d others are still in use, and no more can be open", len(t.open))
	}
	return nil
}

// sharesPort returns the open tunnel of another type that has a tunnel's port, if there is one.
func (t *tunnels) sharesPort(tunnel config.Encapsulation) (config.Encapsulation, bool) {
	for _, other := range t.open.All {
		if other != tunnel && other.Port == tunnel.Port {
			return other, true
		}
	}
	return config.Encapsulation{}, false
}

// own returns the tunnel that the node wants to be reached by: its goal once that works, and until then the one that it has.
func (t *tunnels) own(d demand, working, failed cluster.Tunnels) config.Encapsulation {
	_, hasGoal := t.open.Wire(d.goal)
	_, hasAnnounced := t.open.Wire(d.announced)
	switch {
	case working.Has(d.goal):
		return d.goal
	case hasAnnounced:
		return d.announced
	case hasGoal && !failed.Has(d.goal):
		return d.goal
	}
	return cmp.Or(working[0], cluster.TunnelsOf(t.open[:]...)[0])
}

// usable returns the tunnels that the node may send by.
func (t *tunnels) usable(d demand, working cluster.Tunnels) cluster.Tunnels {
	if open := cluster.TunnelsOf(t.open[:]...); !open[1].Valid() {
		return open // there is no choice
	}
	unsafe := func(tunnel config.Encapsulation) bool {
		withdrawn := d.said.tunnel.Valid() && !d.said.sends(tunnel)
		return !d.seen().sends(tunnel) || withdrawn
	}
	return cluster.TunnelsOf(slices.DeleteFunc(working.List(), unsafe)...)
}

// offered returns what the node should announce. used has the tunnels that its paths name.
// Both sets are empty if it has no tunnel but its own.
func (d demand) offered(
	own config.Encapsulation, working cluster.Tunnels, used []config.Encapsulation,
) (receives, sends cluster.Tunnels) {
	isDown := func(tunnel config.Encapsulation) bool { return !working.Has(tunnel) }
	sending := slices.DeleteFunc(slices.Concat([]config.Encapsulation{own}, used, d.wanted), isDown)
	receiving := slices.DeleteFunc(slices.Concat(sending, d.sent), isDown)
	if cluster.TunnelsOf(receiving...) == cluster.TunnelsOf(own) {
		return cluster.Tunnels{}, cluster.Tunnels{}
	}
	return cluster.TunnelsOf(receiving...), cluster.TunnelsOf(sending...)
}
