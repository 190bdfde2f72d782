package flows

import (
	"net/netip"

	of "github.com/plait-net/plait/ovs/openflow"
)

// HostTTL marks what the node's own processes send to its pods. Forwarding lowers
// every TTL, so nothing from elsewhere has it, and unlike a packet mark it
// survives the way into the userspace datapath.
const HostTTL = 255

// IsolationFlow returns the one of Flows that drops what no rule allows to or from an isolated address.
func (p Policies) IsolationFlow(d Direction, addr netip.Addr) of.Flow {
	flow := of.Flow{Table: d.table(), Priority: priorityLow, Match: d.pod(addr)}
	flow.Cookie, flow.Instructions = p.refusal(d, addr, d.Drop())
	return flow
}

// refusal returns what makes a flow drop a pod's packets, or count them if it is audited.
func (p Policies) refusal(d Direction, pod netip.Addr, why Drop) (of.Cookie, of.Instructions) {
	if p.Audits(pod) {
		return cookie(KindAudit, uint64(why)), d.audit(why)
	}
	return cookie(KindDrop, uint64(why)), why.instructions()
}

// BypassFlows returns those of Flows that pass what needs no rule. Every packet of a
// connection's forward direction does need one, so a permission ends when its rule or its peer goes.
func (p Policies) BypassFlows() []of.Flow {
	r := &rules{cookie: KindPolicy.Cookie()}
	for _, d := range directions {
		if len(p.Isolated[d]) == 0 {
			continue
		}
		r.add(d.table(), priorityOverride, of.Where(state(of.CTReply, 0)), d.pass())
		r.add(d.table(), priorityOverride, of.Where(state(of.CTRelated, of.CTReply)), d.pass())
		if d == Egress && !p.AllInSwitch {
			r.flows = append(r.flows, HostJudgesFlows()...)
		}
		for _, f := range families {
			// These come from conntrack behind their first fragment, and are of no use without it.
			r.add(d.table(), priorityHigher, of.Where(f.packets(), of.LaterFragment()), d.pass())
			if d == Ingress {
				r.add(d.table(), priorityHigh, of.Where(f.packets(), from(sideGateway), of.IPTTL.Is(HostTTL)), d.pass())
			}
		}
	}
	return r.flows
}

// HostJudgesFlows returns those of BypassFlows that leave it to the host to judge what passes through it.
func HostJudgesFlows() []of.Flow {
	r := &rules{cookie: KindPolicy.Cookie()}
	r.add(Egress.table(), priorityHigh, of.Where(from(sideGateway)), Egress.pass())
	r.add(Egress.table(), priorityHigh, of.Where(from(sidePod), to(sideGateway)), Egress.pass())
	return r.flows
}
