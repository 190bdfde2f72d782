package suggest

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/plait-net/plait/pkg/api"
)

const (
	// maxRoutes bounds the memory for calls that have passed a node. Drops have as much again, so they crowd out none.
	maxRoutes = 50_000
	// maxGaps bounds the different gaps that are kept.
	maxGaps = 1000
)

// Traffic collects what the nodes report. It is not safe for concurrent use.
type Traffic struct {
	passes map[route]*passes
	drops  map[route]*drops
	// adminDenials has the routes that the Admin tier denies, or would but for audit mode.
	adminDenials map[route]map[adminDenial]bool
	// probes has the routes on which a node's own processes have called its pods.
	probes map[route]bool
	// unexplained has the open calls from a node to its own pods that no probe accounts for.
	unexplained map[route]ends
	// liveSince has the nodes that have sent all of their past, and when that ended by their own clocks.
	liveSince map[string]time.Time
	// gaps counts what was left out, for each node and cause.
	gaps map[gap]uint64
}

// route is what all nodes say alike about a call. They may differ in the names, since each is sure only of its own pods.
type route struct {
	protocol    string
	source      netip.Addr
	destination netip.Addr
	port        uint16
}

// ends are the parties of a call as one node names them. The source has no port.
type ends struct {
	source      api.Party
	destination api.Party
	// isPast is true in the history, when their addresses may have been other pods'.
	isPast bool
}

// evidence is what a report shows about a call that the reporting node has passed.
type evidence int

const (
	// sentOn is from the source's node, about a call that another node has yet to judge.
	sentOn evidence = iota + 1
	// sentOnEarlier is the same from the history. The other node keeps no record of letting it in, only of dropping it.
	sentOnEarlier
	// likely is from the last node, about a call that was open or audited. A policy may still drop its packets.
	likely
	// certain is from the last node, about a call that all policies have allowed.
	certain
)

// pass is one node's report of a call that it has passed.
type pass struct {
	node  string
	call  api.Call
	shown evidence
	// auditReason is "" unless the call was audited.
	auditReason string
	// isAllowed is true for a new connection that no policy of the node has objected to.
	isAllowed  bool
	isPast     bool
	isAnswered bool
}

// passes is the reports of nodes that have passed calls on one route.
type passes struct {
	best map[ends]evidence
	// senders has the source's names as its own node gives them.
	senders map[string]bool
	// audited has the reasons for which policies in audit mode would have dropped them.
	audited map[string]bool
	// allowedOn has the nodes whose policies have allowed them.
	allowedOn map[string]bool
	// answered has the calls that are open, and whose destination has replied.
	answered map[ends]bool
	services map[serviceUse]bool
}

type drops struct {
	ends    ends
	reasons map[string]bool
	// isLive is true if any of them came during the watch.
	isLive bool
}

type gap struct {
	node  string
	cause string
}

// NewTraffic returns one that has seen nothing.
func NewTraffic() *Traffic {
	return &Traffic{
		passes:       map[route]*passes{},
		drops:        map[route]*drops{},
		adminDenials: map[route]map[adminDenial]bool{},
		probes:       map[route]bool{},
		unexplained:  map[route]ends{},
		liveSince:    map[string]time.Time{},
		gaps:         map[gap]uint64{},
	}
}

// AddSighting takes a line of a node's watch.
func (t *Traffic) AddSighting(node string, line api.Sighting) {
	switch {
	case line.Event != nil:
		t.addEvent(*line.Event)
	case line.Gap != nil && !line.Gap.OnlyDrops:
		t.addGap(gap{node: node, cause: line.Gap.Cause}, line.Gap.LeftOut)
	case !line.Live.IsZero() && !t.isLive(node):
		t.liveSince[node] = line.Live
	}
}

func (t *Traffic) addEvent(e api.Event) {
	if e.Verdict == api.VerdictDropped {
		t.addDrop(e)
	} else {
		t.addPass(e)
	}
	t.addAdminDenials(e)
}

func (t *Traffic) isLive(node string) bool { return !t.liveSince[node].IsZero() }

// isPast reports whether an event is from the history, which has only drops and audited calls.
func (t *Traffic) isPast(e api.Event) bool {
	isKept := e.Verdict == api.VerdictDropped || e.Verdict == api.VerdictAudited
	return isKept && (!t.isLive(e.Node) || e.Time.Before(t.liveSince[e.Node]))
}

// AddGap records that a node's reports are missing, for some time or altogether.
func (t *Traffic) AddGap(node, cause string) { t.addGap(gap{node: node, cause: cause}, 0) }

// AddOpen takes the connections that a node has open.
func (t *Traffic) AddOpen(open api.Connections) {
	for _, call := range open.Calls {
		switch {
		case isFromOwnNode(call.Call):
			t.addOpenFromOwnNode(call.Call)
		case endsOn(open.Node, call.Call):
			t.record(pass{node: open.Node, call: call.Call, shown: likely, isAnswered: call.Count > call.Unanswered})
		default:
			t.record(pass{node: open.Node, call: call.Call, shown: sentOn})
		}
	}
	if open.LeftOut > 0 {
		t.addGap(gap{node: open.Node, cause: "it has too many open connections to list"}, uint64(open.LeftOut))
	}
}

// addOpenFromOwnNode takes a probe or a masqueraded client, which conntrack does not tell apart.
// Only a probe that has been reported already can account for a connection that is open now.
func (t *Traffic) addOpenFromOwnNode(call api.Call) {
	if r := routeOf(call); !t.probes[r] && len(t.unexplained) < maxRoutes {
		t.unexplained[r] = endsOf(call, false)
	}
}

func (t *Traffic) addPass(e api.Event) {
	isLast := endsOn(e.Node, e.Call)
	isAudited := e.Verdict == api.VerdictAudited
	if isFromOwnNode(e.Call) && !e.Masqueraded && !isAudited {
		// No policy keeps a node's own processes from its pods.
		if len(t.probes) < maxRoutes {
			t.probes[routeOf(e.Call)] = true
		}
		return
	}
	report := pass{node: e.Node, call: e.Call, shown: sentOn, isAllowed: !isAudited, isPast: t.isPast(e)}
	if isAudited {
		report.auditReason = e.Reason
	}
	switch {
	case isAudited && isLast:
		report.shown = likely
	case report.isPast:
		report.shown = sentOnEarlier
	case isLast && e.Verdict == api.VerdictAllowed:
		report.shown = certain
	}
	t.record(report)
}

// endsOn reports whether a node is the last one whose policies judge a call.
func endsOn(node string, call api.Call) bool {
	return call.Destination.Kind != api.PartyPod || call.Destination.Node == node
}

func isFromOwnNode(call api.Call) bool {
	return call.Source.Kind == api.PartyNode && call.Source.Name == call.Destination.Node
}

func (t *Traffic) record(report pass) {
	call := report.call
	r := routeOf(call)
	p := t.passes[r]
	if p == nil {
		if len(t.passes) >= maxRoutes {
			t.addGap(gap{cause: fmt.Sprintf("only %d different calls are kept", maxRoutes)}, 1)
			return
		}
		p = &passes{
			best:      map[ends]evidence{},
			senders:   map[string]bool{},
			audited:   map[string]bool{},
			allowedOn: map[string]bool{},
			answered:  map[ends]bool{},
			services:  map[serviceUse]bool{},
		}
		t.passes[r] = p
	}
	e := endsOf(call, report.isPast)
	p.best[e] = max(p.best[e], report.shown)
	if call.Source.Node == report.node && call.Source.Name != "" {
		p.senders[call.Source.Name] = true
	}
	if report.auditReason != "" {
		p.audited[report.auditReason] = true
	}
	if report.isAllowed {
		p.allowedOn[report.node] = true
	}
	if report.isAnswered {
		p.answered[e] = true
	}
	if call.Service != "" && call.Destination.Kind != api.PartyService {
		frontend := Frontend{Service: call.Service, Protocol: call.Protocol, Address: call.Frontend}
		p.services[serviceUse{caller: call.Source.Name, frontend: frontend}] = true
	}
}

func (t *Traffic) addDrop(e api.Event) {
	if !dropsWholeCall[e.Reason] {
		return
	}
	r := routeOf(e.Call)
	if t.drops[r] == nil {
		if len(t.drops) >= maxRoutes && t.passes[r] == nil {
			return
		}
		t.drops[r] = &drops{ends: endsOf(e.Call, t.isPast(e)), reasons: map[string]bool{}}
	}
	t.drops[r].reasons[e.Reason] = true
	if !t.isPast(e) {
		t.drops[r].isLive = true
	}
}

func (t *Traffic) addGap(g gap, leftOut uint64) {
	if _, known := t.gaps[g]; known || len(t.gaps) < maxGaps {
		t.gaps[g] += leftOut
	}
}

func (t *Traffic) gapTexts() []string {
	var texts []string
	for g, leftOut := range t.gaps {
		text := g.cause
		if g.node != "" {
			text = g.node + ": " + text
		}
		if leftOut > 0 {
			text += fmt.Sprintf(" (%d left out)", leftOut)
		}
		texts = append(texts, text)
	}
	return texts
}

func routeOf(call api.Call) route {
	return route{
		protocol:    call.Protocol,
		source:      call.Source.Address,
		destination: call.Destination.Address,
		port:        call.Destination.Port,
	}
}

func endsOf(call api.Call, isPast bool) ends {
	call.Source.Port = 0
	return ends{source: call.Source, destination: call.Destination, isPast: isPast}
}
