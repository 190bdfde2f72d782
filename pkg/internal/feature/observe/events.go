package observe

import (
	"slices"
	"time"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/api"
)

// The reason for a policy's drop if no Pod's status has the source's address, so that no rule can select it.
const (
	reasonUnreported  = "address_unreported"
	explainUnreported = "a NetworkPolicy selects peers by labels, and no Pod's status has the source's address yet, " +
		"as while a postStart hook runs"
	explainUnreportedToTier = "no Pod's status has the source's address yet, as while a postStart hook runs"
)

// explainShutGate is for a tier's drop that no rule has asked for.
const explainShutGate = "the switch has lost the ClusterNetworkPolicies' rules, so the pod is closed until the agent reads them"

// recordCopy makes an event of a packet that the switch has copied.
func (o *observe) recordCopy(packet openflow.PacketIn) {
	c, ok := flows.CopyOf(packet)
	if !ok {
		return
	}
	headers := parseFrame(packet.Frame)
	event := o.newEvent(verdictOf(c), headers.call)
	event.Frontend = c.Frontend
	if c.Topic != flows.TopicConnection {
		event.Reason = c.Reason.String()
		event.Explanation = c.Reason.Meaning()
	}
	event.Call = o.directory.nameAtOnce(event.Call)
	event.Decisions = o.directory.decisions(c.Met)

	sender := flows.Sender{Port: c.Port, Address: event.Source.Address}
	if !c.SharedPort {
		// The port says who has sent it, whichever address it bears.
		pod := o.directory.podOn(c.Port)
		pod.Address = event.Source.Address
		pod.Port = event.Source.Port
		event.Source = pod
	}
	event.Masqueraded = event.Source.Kind == api.PartyNode && event.Source.Name == event.Node &&
		event.Destination.Node == event.Node && headers.isIP && headers.ttl != flows.HostTTL
	if !c.SharedPort || !headers.isIP {
		sender = flows.Sender{Port: c.Port}
	}
	o.meters.received(c, sender, &event)
	routineProbe := c.Topic == flows.TopicConnection && isProbe(event.Call)
	if !headers.housekeeping && !routineProbe {
		o.record(event)
	}
}

func verdictOf(c flows.Copy) api.Verdict {
	switch {
	case c.Topic == flows.TopicDrop:
		return api.VerdictDropped
	case c.Topic != flows.TopicConnection:
		return api.VerdictAudited
	case c.Tunnelled:
		return api.VerdictForwarded
	}
	return api.VerdictAllowed
}

// recordPacket makes an event of a packet that the host has dropped or audited. It takes the packet from its IP header on.
func (o *observe) recordPacket(verdict api.Verdict, reason, explanation string, ipPacket []byte) {
	event := o.newEvent(verdict, o.directory.nameAtOnce(parseIP(ipPacket).call))
	event.Reason = reason
	event.Explanation = explanation
	o.record(event)
}

// recordCounted makes an event of dropped packets of which there is only a count. The call may lack either end.
func (o *observe) recordCounted(reason, explanation string, call api.Call, count uint64) {
	event := o.newEvent(api.VerdictDropped, o.directory.nameAtOnce(call))
	event.Reason = reason
	event.Explanation = explanation
	event.Count = count
	o.record(event)
}

func (o *observe) recordGap(gap api.Gap) { o.recorder.addGap(gap) }

func (o *observe) newEvent(verdict api.Verdict, call api.Call) api.Event {
	return api.Event{Time: time.Now(), Count: 1, Node: o.directory.self, Verdict: verdict, Call: call}
}

// record takes an event whose ends are named as far as they can be at once.
func (o *observe) record(event api.Event) {
	o.metrics.count(event, o.directory.self)
	switch event.Reason {
	case flows.Ingress.Drop().String():
		o.explainIngress(&event)
	case flows.Egress.Drop().String():
		event.Policies = o.directory.isolationOf(event.Source.Address, flows.Egress).policies
	case flows.Ingress.TierDrop().String():
		o.explainDenial(&event, flows.Ingress)
	case flows.Egress.TierDrop().String():
		o.explainDenial(&event, flows.Egress)
	}
	o.recorder.add(event)
}

func (o *observe) explainIngress(event *api.Event) {
	isolation := o.directory.isolationOf(event.Destination.Address, flows.Ingress)
	event.Policies = isolation.policies
	if isolation.byLabels && o.directory.isUnreported(event.Source) {
		event.Reason = reasonUnreported
		event.Explanation = explainUnreported
	}
}

// explainDenial corrects the reason for a tier's drop, unless a rule has denied the packet as it is written.
func (o *observe) explainDenial(event *api.Event, direction flows.Direction) {
	i := slices.IndexFunc(event.Decisions, func(d api.Decision) bool {
		return d.Direction == direction.String() && d.Action == flows.Deny.String()
	})
	if i < 0 {
		event.Explanation = explainShutGate
		return
	}
	byDoubt := event.Decisions[i].Cause == flows.ByDoubt.Cause()
	if byDoubt && direction == flows.Ingress && o.directory.isUnreported(event.Source) {
		event.Reason = reasonUnreported
		event.Explanation = explainUnreportedToTier
	}
}
