package suggest

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"github.com/plait-net/plait/pkg/api"
)

var portProtocols = []corev1.Protocol{corev1.ProtocolTCP, corev1.ProtocolUDP, corev1.ProtocolSCTP}

// plan collects what each workload of the namespace must be allowed.
type plan struct {
	cluster Cluster
	directory
	ingress map[*workload]grants
	egress  map[*workload]grants
	notes   notes

	// withRule has the descriptions of the calls that have passed, and withoutRule the topic for each other one.
	withRule    map[string]bool
	withoutRule map[string]topic
}

// grants is a set of what one workload may call, or may be called by.
type grants map[grant]bool

type grant struct {
	peer peer
	port port
}

// peer is a workload, or else an address that is no pod's.
type peer struct {
	workload *workload
	address  netip.Addr
}

type port struct {
	protocol corev1.Protocol
	number   int32
}

// end is a party of a call, with what Kubernetes says about it.
type end struct {
	peer
	party api.Party
	// pod is set if the workload is.
	pod Pod
}

func (e end) String() string {
	switch {
	case e.workload != nil:
		return e.workload.String()
	case e.party.Kind == api.PartyNode:
		return fmt.Sprintf("node %s (%s)", e.party.Name, e.party.Address)
	case e.party.Kind != "":
		return fmt.Sprintf("%s %s", e.party.Kind, cmp.Or(e.party.Name, e.party.Address.String()))
	}
	return e.party.Address.String()
}

func (e end) isUnknownPod() bool { return e.party.Kind == api.PartyPod && e.workload == nil }

func newPlan(cluster Cluster) *plan {
	return &plan{
		cluster:     cluster,
		directory:   newDirectory(cluster.Pods),
		ingress:     map[*workload]grants{},
		egress:      map[*workload]grants{},
		notes:       notes{},
		withRule:    map[string]bool{},
		withoutRule: map[string]topic{},
	}
}

func (p *plan) endOf(party api.Party, isPast bool) end {
	if party.Kind != api.PartyPod {
		return end{party: party, peer: peer{address: party.Address}}
	}
	m := p.find(party, isPast)
	return end{party: party, peer: peer{workload: m.workload}, pod: m.pod}
}

// isOurs reports whether an end is a pod of the namespace.
func (p *plan) isOurs(e end) bool {
	return e.party.Kind == api.PartyPod && cmp.Or(e.pod.Namespace, e.party.Namespace()) == p.cluster.Namespace
}

// add takes a call that the nodes have reported.
func (p *plan) add(c call) {
	// A pod always reaches itself.
	if c.source.Address != c.destination.Address {
		p.addCall(c)
	}
	if c.outcome == passed {
		p.addEndpoints(c)
	}
}

// addCall gives a call its rules, or notes why it gets none.
func (p *plan) addCall(c call) {
	from, to := p.endOf(c.source, c.isPast), p.endOf(c.destination, c.isPast)
	called := port{protocol: corev1.Protocol(c.protocol), number: int32(c.destination.Port)}
	if !p.isOurs(from) && !p.isOurs(to) {
		return
	}
	text := fmt.Sprintf("%s -> %s, %s", from, to, c.protocol)
	if called.number != 0 {
		text += fmt.Sprint(" ", called.number)
	}

	switch {
	case len(c.denials) > 0:
		for _, denial := range c.denials {
			p.notes.add(topicAdminDenied, text+", by "+denial.rule)
		}
	case p.cluster.DNS.isLookup(to, called):
		// All lookups are allowed, seen or not.
	case c.outcome == dropped:
		p.withoutRule[text] = topicDropped
	case c.outcome == unconfirmed:
		p.withoutRule[text] = cmp.Or(p.withoutRule[text], topicUnconfirmed)
	case c.outcome == maybeProbe:
		p.withoutRule[text] = cmp.Or(p.withoutRule[text], topicMaybeProbe)
	case !slices.Contains(portProtocols, called.protocol) || called.number == 0:
		p.notes.add(topicProtocol, text)
	case c.destination.Kind == api.PartyService:
		p.notes.add(topicNoEndpoint, text)
	case from.isUnknownPod() || to.isUnknownPod():
		p.notes.add(topicUnknownPod, text)
	default:
		p.allow(from, to, called, text)
	}
}

func (p *plan) allow(from, to end, called port, text string) {
	p.withRule[text] = true
	selectable := true
	for _, e := range []end{from, to} {
		if e.workload != nil && !e.workload.canBeSelected() {
			p.notes.add(topicNoLabels, e.String())
			selectable = false
		}
	}
	if !selectable {
		return
	}
	if p.isOurs(from) {
		addGrant(p.egress, from.workload, grant{peer: to.peer, port: called})
	}
	if p.isOurs(to) {
		addGrant(p.ingress, to.workload, grant{peer: from.peer, port: called})
	}
	p.noteUnstable(from, to, called, text)
}

func addGrant(byWorkload map[*workload]grants, w *workload, g grant) {
	if byWorkload[w] == nil {
		byWorkload[w] = grants{}
	}
	byWorkload[w][g] = true
}
