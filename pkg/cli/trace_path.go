package cli

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// traceConnection traces a packet that enters the switch of a node, and then its reply.
func (t *tracer) traceConnection(ctx context.Context, node string, to endpoint, p inspect.Packet) (traceResult, error) {
	if p.Side != inspect.FromPod {
		toGateway := to.kind == endpointNode && t.inPodSubnet(p.Destination.Addr())
		if to.kind != endpointPod && !toGateway {
			return traceResult{
				Verdict:     "left to the host: traffic between hosts never enters the switch",
				Outcome:     inspect.ToHost,
				Source:      p.Source,
				Destination: p.Destination,
			}, nil
		}
		name, err := t.nameOf(ctx, node)
		if err != nil {
			return traceResult{}, err
		}
		p.Source = t.sourceInSwitch(name, p)
	}

	request, err := t.follow(ctx, node, p)
	if err != nil {
		return traceResult{}, err
	}
	result := traceResult{
		Verdict:     request.verdict,
		Outcome:     request.outcome(),
		Source:      p.Source,
		Destination: p.Destination,
		Request:     request.legs,
		cutShort:    request.cutShort,
	}

	back, comesBack := t.replyTo(p, request)
	if !comesBack {
		return result, nil
	}
	reply, err := t.followReply(ctx, request, back)
	if err != nil {
		return traceResult{}, err
	}
	result.addReply(reply)
	return result, nil
}

// replyTo returns the reply to a packet, if that is sure to come back through the switch.
func (t *tracer) replyTo(p inspect.Packet, request packetPath) (inspect.Packet, bool) {
	back := inspect.Packet{Protocol: p.Protocol, Source: p.Destination, Destination: p.Source, Reply: true}
	translation := request.legs[0].Translation
	if translation != nil {
		back.Source = translation.Backend
	}
	switch outcome := request.outcome(); {
	case outcome == inspect.Delivered:
		back.Side = inspect.FromPod
	case outcome != inspect.ToHost, translation != nil && translation.Refused:
		return back, false
	case t.inPodSubnet(back.Source.Addr()):
		back.Side = inspect.FromHost
	case translation != nil:
		back.Side = inspect.FromGateway
	default:
		return back, false
	}
	return back, true
}

// followReply is follow for the reply to a request. The switch that has translated the request knows its connection.
func (t *tracer) followReply(ctx context.Context, request packetPath, back inspect.Packet) (packetPath, error) {
	atClient := back
	if translation := request.legs[0].Translation; translation != nil {
		atClient.Marks = translation.Marks
	}
	if len(request.legs) == 1 {
		return t.followAs(ctx, request.lastNode, atClient, back)
	}
	return t.followAs(ctx, request.lastNode, back, atClient)
}

func (r *traceResult) addReply(reply packetPath) {
	r.Reply = reply.legs
	switch {
	case reply.outcome() == inspect.Dropped:
		r.Outcome = inspect.Dropped
		r.Verdict += ", but the reply is " + reply.verdict
	case reply.cutShort:
		r.cutShort = true
		r.Verdict += ", but the reply is " + reply.verdict
	default:
		r.Verdict += ", and the reply comes back"
	}
}

// sourceInSwitch returns the source that a packet has when the host of the named node passes it to the switch.
func (t *tracer) sourceInSwitch(nodeName string, p inspect.Packet) netip.AddrPort {
	for _, node := range t.nodes {
		if node.Name != nodeName {
			continue
		}
		for _, subnet := range node.Subnets {
			if !needsSNAT(p, subnet) {
				continue
			}
			translated := flows.Gateway(subnet)
			if p.Side == inspect.FromGateway {
				// A client that is only routed through the node must not pass for the node itself.
				translated = subnet.Addr()
			}
			p.Source = netip.AddrPortFrom(translated, p.Source.Port())
		}
	}
	return p.Source
}

// needsSNAT reports whether the host replaces a packet's source by an address from one of its pod subnets.
func needsSNAT(p inspect.Packet, subnet netip.Prefix) bool {
	source := p.Source.Addr()
	destination := p.Destination.Addr()
	switch {
	case subnet.Addr().Is4() != source.Is4():
		return false
	case source == destination: // a hairpin
		return true
	case subnet.Contains(source):
		return false
	case p.Side == inspect.FromHost:
		return true
	}
	// A forwarded packet keeps its source on the way to a pod of this node.
	return !subnet.Contains(destination)
}

// packetPath is the way of one packet, through one switch or two.
type packetPath struct {
	legs []inspect.Leg
	// lastNode is the node that traced the last leg.
	lastNode string
	verdict  string
	// cutShort is true if the far end could not be asked. The verdict then has the error.
	cutShort bool
}

func (p packetPath) outcome() inspect.Outcome { return p.legs[len(p.legs)-1].Outcome }

// follow traces a packet through a node. If it leaves for a peer, follow goes on at that far end where it can.
func (t *tracer) follow(ctx context.Context, node string, p inspect.Packet) (packetPath, error) {
	return t.followAs(ctx, node, p, p)
}

// followAs is follow for a packet that the far end sees differently.
func (t *tracer) followAs(ctx context.Context, node string, near, far inspect.Packet) (packetPath, error) {
	first, err := t.traceLeg(ctx, node, near)
	if err != nil {
		return packetPath{}, err
	}
	path := packetPath{legs: []inspect.Leg{first}, lastNode: node, verdict: verdictOf(first)}
	// A node that still runs flannel has no switch to ask.
	if first.Outcome != inspect.Tunnelled || !t.reachesOtherNodes() || first.Crossing.Via == api.PathFlannel {
		return path, nil
	}

	far.Side = inspect.FromTunnel
	far.Peer = first.Address
	far.Crossing = first.Crossing
	far.Client = netip.Addr{}
	if first.Translation != nil {
		far.Destination = first.Translation.Backend
	}
	second, err := t.traceLeg(ctx, first.To, far)
	if err != nil {
		path.cutShort = true
		path.verdict += fmt.Sprintf(", where it cannot be followed: %v", err)
		return path, nil
	}
	return packetPath{legs: []inspect.Leg{first, second}, lastNode: first.To, verdict: verdictOf(second)}, nil
}

func (t *tracer) traceLeg(ctx context.Context, node string, p inspect.Packet) (inspect.Leg, error) {
	progress("tracing on %s", cmp.Or(node, "this node"))
	reply, err := t.ask(ctx, node, inspect.Request{Operation: inspect.OpTrace, Packet: p, Service: t.serviceName})
	return reply.Leg, err
}

func verdictOf(leg inspect.Leg) string {
	switch leg.Outcome {
	case inspect.Delivered:
		return fmt.Sprintf("delivered to %s on %s", leg.To, leg.Node)
	case inspect.ToHost:
		return "handed to the host " + leg.Node
	case inspect.Dropped:
		return fmt.Sprintf("dropped on %s in %s: %s", leg.Node, leg.Table, leg.Reason)
	case inspect.Tunnelled:
		if via := leg.Crossing.Via; !inspect.IsOwnTunnel(via) {
			return fmt.Sprintf("sent to %s (%s) by %s", leg.To, leg.Peer, inspect.DescribePath(via))
		}
		return fmt.Sprintf("tunnelled to %s (%s)", leg.To, leg.Peer)
	}
	return ""
}
