package overlay

import (
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/cluster"
	"github.com/plait-net/plait/pkg/internal/hello"
)

// negotiation is a wire that a setting turns on, with this node's pairs on it. It belongs to the engine's goroutine.
//
//	State    The setting  wants  open  usable
//	on       asks         yes    yes   yes
//	leaving  does not     no     yes   yes     until no peer uses the wire
//	failed   asks         no     yes   no      while the host's part is tried again
//	closed   either       no     no    no      also where the plan does not allow it
type negotiation struct {
	stance
	exchange *hello.Exchange

	// open is true while the node needs the wire's port and its parts in the host.
	// usable is true unless it has had to give up on those.
	open, usable bool
	// inherited is true until it is known whether peers use a wire that an earlier agent has left.
	inherited bool
	// idleSince is when the last peer left a wire that is no longer wanted.
	idleSince time.Time

	// pairs is by the address of the peer's agent. busy has those that may have something to do.
	pairs, busy map[netip.Addr]*pair
}

func newNegotiation(top hello.Stage, wake func()) *negotiation {
	n := &negotiation{stance: stance{top: top, epoch: newEpoch()}, exchange: hello.NewExchange(wake)}
	n.forgetPairs()
	return n
}

// newEpoch is never 0, which is the echo of a node that has heard nothing.
func newEpoch() uint32 { return rand.Uint32() | 1 }

func (n *negotiation) forgetPairs() {
	n.pairs = map[netip.Addr]*pair{}
	n.busy = map[netip.Addr]*pair{}
}

// conditions is what decides whether a wire is open.
type conditions struct {
	// asked is true if the settings ask for it, and possible if the plan allows it.
	asked, possible bool
	// failed is true if the host's part does not work, and the node should do without the wire.
	failed bool
	// complete is true if the pairs cover the whole cluster.
	complete bool
}

// decide opens the wire, or closes it once no peer uses it.
func (n *negotiation) decide(now time.Time, c conditions) {
	wants := c.asked && c.possible && !c.failed
	if wants != n.wants {
		n.wants = wants
		n.restart()
	}
	if c.asked || !c.complete || len(n.busy) > 0 {
		n.idleSince = now
	}
	inUse := (n.open || n.inherited) && !c.failed && now.Sub(n.idleSince) < drainTime
	n.inherited = false
	n.open = c.possible && (c.asked || inUse)
	n.usable = n.open && !c.failed
	if !n.usable && len(n.pairs) > 0 {
		n.forgetPairs()
	}
}

// restart voids all that peers have said.
func (n *negotiation) restart() {
	n.epoch = newEpoch()
	for addr, p := range n.pairs {
		p.heard = false
		p.interval = 0
		n.busy[addr] = p
	}
}

// greetAll makes contact with every peer.
func (n *negotiation) greetAll() {
	for _, p := range n.pairs {
		p.greet = true
	}
	n.restart()
}

// pair returns nil if there is none.
func (n *negotiation) pair(subnet netip.Prefix) *pair { return n.pairs[hello.Address(subnet)] }

func (n *negotiation) agreement(subnet netip.Prefix) Agreement {
	if p := n.pair(subnet); p != nil {
		return Agreement{Shared: true, Stage: p.stage}
	}
	return Agreement{}
}

// begin makes a new pair, in place of any other for the subnet.
func (n *negotiation) begin(node *cluster.Node, subnet netip.Prefix, stage hello.Stage) {
	p := &pair{node: node, subnet: subnet, stage: stage}
	n.pairs[hello.Address(subnet)] = p
	n.busy[hello.Address(subnet)] = p
}

// greet makes contact with one peer.
func (n *negotiation) greet(p *pair) {
	p.greet = true
	p.interval = 0
	p.repeatAt = time.Time{}
	n.busy[hello.Address(p.subnet)] = p
}

// noteDeparture takes what a subnet's node announces.
func (n *negotiation) noteDeparture(subnet netip.Prefix, departure cluster.Departure) {
	if p := n.pair(subnet); p != nil && p.departure != departure {
		p.departure = departure
		p.lastNews = time.Now()
		p.interval = 0
		p.repeatAt = time.Time{}
		n.busy[hello.Address(subnet)] = p
	}
}

// departure returns what this node should announce.
func (n *negotiation) departure() cluster.Departure {
	if n.wants {
		return cluster.Staying
	}
	for _, p := range n.busy {
		if p.stage != hello.Admitting {
			return cluster.Leaving
		}
	}
	return cluster.Left
}

func (n *negotiation) end(subnet netip.Prefix) {
	delete(n.pairs, hello.Address(subnet))
	delete(n.busy, hello.Address(subnet))
}

// advance takes what peers have said, and returns the pairs whose stage has changed.
func (n *negotiation) advance(now time.Time, own []netip.Prefix) (changed []*pair) {
	for from, packet := range n.exchange.Take() {
		if p := n.pairs[from]; p != nil && packet.To == agentAddress(own, p.subnet) && isFrom(packet, p.node) {
			p.hear(now, n.stance, packet.Message)
			n.busy[from] = p
		}
	}
	for _, p := range n.busy {
		if p.advance(now, n.stance) {
			changed = append(changed, p)
		}
	}
	return changed
}

// isFrom checks a message's MAC as Guard would a pod's packet's: some links change it. WireGuard's have none.
func isFrom(packet hello.Packet, node *cluster.Node) bool {
	return packet.Sender == openflow.MAC{} || packet.Sender == node.Offered().MAC
}

// speak sends what is due. The switch and the host must hold all that the messages promise.
func (n *negotiation) speak(now time.Time, own []netip.Prefix) {
	for addr, p := range n.busy {
		if m, due := p.speak(now, n.stance); due {
			n.exchange.Send(hello.Packet{From: agentAddress(own, p.subnet), To: addr, Message: m}, p.node.Offered().MAC)
		}
		if p.settled(n.stance) {
			delete(n.busy, addr)
		}
	}
}

// agentAddress returns this node's in a subnet's family. It is not valid if the node lacks that family.
func agentAddress(own []netip.Prefix, subnet netip.Prefix) netip.Addr {
	for _, ours := range own {
		if sameFamily(ours.Addr(), subnet.Addr()) {
			return hello.Address(ours)
		}
	}
	return netip.Addr{}
}
