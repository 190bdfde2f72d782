package flows

import (
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// A pod may call a backend both directly and through a Service, from one source port. Both connections would then
// look alike to the backend, so the later one needs another port. Conntrack sees to that if it translates that one.
// A direct connection must ask for it, by a source translation that changes nothing unless it has to.
//
// The userspace datapath of older releases of OVS aborts on a translation that has changed nothing. So there a
// second zone records translated connections as their backends see them, and only one that is in it asks.

// TranslatedZone is that second conntrack zone.
const TranslatedZone = Zone + 1

// ServiceNode is a node whose switch may translate Services.
type ServiceNode struct {
	Subnets []netip.Prefix
	// Userspace is true on the userspace datapath.
	Userspace bool
	// Translating is false while Services are kube-proxy's, so that any connection may turn out to lead to one.
	Translating bool
}

// Flows returns those that record a new connection which the switch does not translate, in place of Node's.
func (n ServiceNode) Flows() []of.Flow {
	r := &rules{cookie: KindPipeline.Cookie()}
	fromPod := originDirect
	if n.Translating {
		fromPod = originNoService
	}
	for _, subnet := range n.Subnets {
		f := familyOf(subnet.Addr())
		n.open(r, f, sidePod, fromPod)
		n.open(r, f, sideGateway, originGateway) // the host has the address under which a pod reaches itself
		if n.Userspace {
			recordTranslated(r, f)
		}
	}
	return r.flows
}

func (n ServiceNode) open(r *rules, f *family, s side, o origin) {
	packets := func(more ...of.Term) of.Match { return of.Where(append(more, f.packets(), from(s))...) }
	isNew := state(of.CTNew, of.CTSourceNAT)
	onAFreePort := []of.Action{of.SourceNAT(netip.Addr{}), of.Set(marked(o))}

	// A repeat of the first packet has its port already.
	r.add(tableCommit, priorityRaised, packets(state(of.CTNew|of.CTSourceNAT, 0)), of.Goto(tableOutput))
	if !n.Userspace {
		r.add(tableCommit, priorityRaised, packets(isNew), of.Do(of.Commit(Zone, onAFreePort...)).Goto(tableOutput))
		return
	}
	r.add(tableCommit, priorityRaised, packets(isNew), of.Do(of.Track(TranslatedZone, tableCollision)))
	// A SYN is invalid for the connection that it collides with, and a datagram gets its mark.
	r.add(tableCollision, priorityHigh, packets(state(of.CTNew, 0), marked(originDirect)), mark(o))
	r.add(tableCollision, priorityNormal, packets(), of.Do(of.CommitThen(Zone, tableOutput, onAFreePort...)))
}

// recordTranslated shows the second zone both directions, so that its entries last as long as the first one's.
// It leaves out fragments, which each lookup would reassemble anew.
func recordTranslated(r *rules, f *family) {
	whole := of.NoFragment()
	inBothZones := of.Do(of.Observe(TranslatedZone), of.TrackNAT(Zone, tableSteer))
	r.add(tableTrack, priorityHigh, of.Where(f.packets(), whole), inBothZones)
	// The commit leaves the packet untracked, so the second lookup delivers it.
	record := of.Do(of.Commit(TranslatedZone, of.Set(marked(originService))), of.Resubmit(tableOutput))
	r.add(tableOutput, priorityOverride, of.Where(f.packets(), whole, state(of.CTDestinationNAT, of.CTReply)), record)
	r.add(tableOutput, priorityHigher, of.Where(f.packets(), whole, state(of.CTSourceNAT, of.CTReply)), record)
}
