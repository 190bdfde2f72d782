package suggest

import (
	"maps"
	"slices"

	"github.com/plait-net/plait/pkg/api"
)

// reasonForgedTunnel is the host's reason to drop a call that the switch has already reported as allowed.
const reasonForgedTunnel = "forged_tunnel"

// dropsWholeCall has the reasons that can stop a call which some node has passed. Others are about stray packets.
var dropsWholeCall = map[string]bool{
	"ingress_policy":         true,
	"egress_policy":          true,
	"ingress_cluster_policy": true,
	"egress_cluster_policy":  true,
	"address_unreported":     true,
	reasonForgedTunnel:       true,
}

// outcome is what has become of a call, by the reports of all nodes.
type outcome int

const (
	passed outcome = iota
	dropped
	// unconfirmed has gone into the tunnel, and no more is known.
	unconfirmed
	// maybeProbe is open from a node to its own pod, and needs a rule only if it is a masqueraded client's.
	maybeProbe
)

type call struct {
	ends
	protocol string
	outcome  outcome
	// frontends has those through which the source has made it.
	frontends []Frontend
	// denials has the Admin tier's, if it is dropped.
	denials []adminDenial
}

// calls returns each call with its outcome, in no order.
func (t *Traffic) calls() []call {
	var calls []call
	for r, p := range t.passes {
		for e := range p.best {
			c := call{ends: p.withTrueSource(e), protocol: r.protocol, outcome: t.outcomeOf(r, e)}
			c.frontends = p.frontendsOf(c.source)
			if c.outcome == dropped {
				c.denials = t.standingDenials(r)
			}
			calls = append(calls, c)
		}
	}
	for r, e := range t.unexplained {
		calls = append(calls, call{ends: e, protocol: r.protocol, outcome: maybeProbe})
	}
	for r, d := range t.drops {
		if t.passes[r] == nil {
			calls = append(calls, call{ends: d.ends, protocol: r.protocol, outcome: dropped, denials: t.standingDenials(r)})
		}
	}
	// The source's node may have named a call otherwise than the node that has let it in.
	return slices.DeleteFunc(calls, func(c call) bool { return c.outcome != passed && t.hasPassedAs(c) })
}

func (t *Traffic) outcomeOf(r route, e ends) outcome {
	p, d := t.passes[r], t.drops[r]
	switch shown := p.best[e]; {
	case t.auditsAdminDenial(r):
		return dropped
	case d != nil && !d.isLive && p.answered[e]:
		return passed
	case d != nil && d.reasons[reasonForgedTunnel]:
		return dropped
	case shown == certain:
		return passed
	case d != nil && !p.auditsAll(d.reasons):
		return dropped
	case shown == likely:
		return passed
	case shown == sentOnEarlier && t.isLive(e.destination.Node):
		return passed
	}
	return unconfirmed
}

// auditsAll reports whether each of some drops is from before its policies went into audit mode.
func (p *passes) auditsAll(reasons map[string]bool) bool {
	for reason := range reasons {
		if !p.audited[reason] {
			return false
		}
	}
	return true
}

// withTrueSource prefers the name that the source's own node gives. Another node learns late that an address has passed on.
func (p *passes) withTrueSource(e ends) ends {
	if e.source.Kind == api.PartyPod && len(p.senders) == 1 {
		e.source.Name = slices.Collect(maps.Keys(p.senders))[0]
	}
	return e
}

// hasPassedAs reports whether another report of the same source on the same route shows that it has passed.
func (t *Traffic) hasPassedAs(c call) bool {
	r := routeOf(api.Call{Protocol: c.protocol, Source: c.source, Destination: c.destination})
	p := t.passes[r]
	if p == nil {
		return false
	}
	for e := range p.best {
		if t.outcomeOf(r, e) == passed && p.withTrueSource(e).source == c.source {
			return true
		}
	}
	return false
}
