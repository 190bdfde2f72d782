package suggest

import (
	"fmt"
	"net/netip"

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
	// live has the nodes that have sent all of their past.
	live map[string]bool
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

// passes is the reports of nodes that have passed calls on one route.
type passes struct {
	best map[ends]evidence
	// senders has the source's names as its own node gives them.
	senders map[string]bool
	// audited has the reasons for which policies in audit mode would have dropped them.
	audited map[string]bool
}

type drops struct {
	ends    ends
	reasons map[string]bool
}

type gap struct {
	node  string
	cause string
}

// NewTraffic returns one that has seen nothing.
func NewTraffic() *Traffic {
	return &Traffic{passes: map[route]*passes{}, drops: map[route]*drops{}, live: map[string]bool{}, gaps: map[gap]uint64{}}
}

// AddSighting takes a line of a node's watch.
func (t *Traffic) AddSighting(node string, line api.Sighting) {
	switch {
	case line.Event != nil && line.Event.Verdict == api.VerdictDropped:
		t.addDrop(*line.Event)
	case line.Event != nil:
		t.addPass(*line.Event)
	case line.Gap != nil && !line.Gap.OnlyDrops:
		t.addGap(gap{node: node, cause: line.Gap.Cause}, line.Gap.LeftOut)
	case !line.Live.IsZero():
		t.live[node] = true
	}
}

// AddGap records that a node's reports are missing, for some time or altogether.
func (t *Traffic) AddGap(node, cause string) { t.addGap(gap{node: node, cause: cause}, 0) }

// AddOpen takes the connections that a node has open.
func (t *Traffic) AddOpen(open api.Connections) {
	for _, call := range open.Calls {
		switch {
		case isFromOwnNode(call.Call):
			// Conntrack does not tell a probe from a masqueraded client.
		case endsOn(open.Node, call.Call):
			t.record(open.Node, call.Call, likely, "")
		default:
			t.record(open.Node, call.Call, sentOn, "")
		}
	}
	if open.LeftOut > 0 {
		t.addGap(gap{node: open.Node, cause: "it has too many open connections to list"}, uint64(open.LeftOut))
	}
}

func (t *Traffic) addPass(e api.Event) {
	isLast := endsOn(e.Node, e.Call)
	isAudited := e.Verdict == api.VerdictAudited
	switch {
	case isFromOwnNode(e.Call) && !e.Masqueraded && !isAudited:
		// No policy keeps a node's own processes from its pods.
	case isAudited && isLast:
		t.record(e.Node, e.Call, likely, e.Reason)
	case isAudited && !t.live[e.Node]:
		t.record(e.Node, e.Call, sentOnEarlier, e.Reason)
	case isAudited:
		t.record(e.Node, e.Call, sentOn, e.Reason)
	case isLast && e.Verdict == api.VerdictAllowed:
		t.record(e.Node, e.Call, certain, "")
	default:
		t.record(e.Node, e.Call, sentOn, "")
	}
}

// endsOn reports whether a node is the last one whose policies judge a call.
func endsOn(node string, call api.Call) bool {
	return call.Destination.Kind != api.PartyPod || call.Destination.Node == node
}

func isFromOwnNode(call api.Call) bool {
	return call.Source.Kind == api.PartyNode && call.Source.Name == call.Destination.Node
}

// record takes a node's report. auditReason is "" unless the call was audited.
func (t *Traffic) record(node string, call api.Call, shown evidence, auditReason string) {
	r := routeOf(call)
	p := t.passes[r]
	if p == nil {
		if len(t.passes) >= maxRoutes {
			t.addGap(gap{cause: fmt.Sprintf("only %d different calls are kept", maxRoutes)}, 1)
			return
		}
		p = &passes{best: map[ends]evidence{}, senders: map[string]bool{}, audited: map[string]bool{}}
		t.passes[r] = p
	}
	e := endsOf(call)
	p.best[e] = max(p.best[e], shown)
	if call.Source.Node == node && call.Source.Name != "" {
		p.senders[call.Source.Name] = true
	}
	if auditReason != "" {
		p.audited[auditReason] = true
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
		t.drops[r] = &drops{ends: endsOf(e.Call), reasons: map[string]bool{}}
	}
	t.drops[r].reasons[e.Reason] = true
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

func endsOf(call api.Call) ends {
	call.Source.Port = 0
	return ends{source: call.Source, destination: call.Destination}
}
