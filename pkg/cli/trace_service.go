package cli

import (
	"context"
	"fmt"
	"net/netip"

	"github.com/plait-net/plait/pkg/internal/inspect"
)

const maxTracedBackends = 5

// serviceCall is a packet to a Service, as kube-proxy gets it.
type serviceCall struct {
	from   endpoint
	packet inspect.Packet
	// proxyNode is the node whose kube-proxy translates the packet.
	proxyNode string
	nodePort  bool
	// onClientNode is true if proxyNode is the client's own node.
	onClientNode bool
}

// traceService traces a packet to the host, and from there to each backend, as kube-proxy would send it on.
func (t *tracer) traceService(ctx context.Context, from, to endpoint, p inspect.Packet, s *service) (traceResult, error) {
	clientNode, err := t.nameOf(ctx, from.node)
	if err != nil {
		return traceResult{}, err
	}
	call := serviceCall{from: from, packet: p, proxyNode: clientNode, onClientNode: true}
	if to.kind == endpointNode {
		call.nodePort = true
		call.proxyNode = to.node
		call.onClientNode = to.node == clientNode
	}
	result := traceResult{Outcome: inspect.ToHost, Source: p.Source, Destination: p.Destination}

	if from.kind == endpointPod {
		// The client's node applies its egress rules once: to the backend's address
		// if that node translates the packet, and otherwise to the node port.
		if call.onClientNode {
			p.Client = netip.Addr{}
		} else {
			call.packet.Client = netip.Addr{}
		}
		toHost, err := t.follow(ctx, from.node, p)
		if err != nil {
			return traceResult{}, err
		}
		result.Request = toHost.legs
		if toHost.cutShort || toHost.outcome() == inspect.Dropped {
			result.Outcome = toHost.outcome()
			result.Verdict = toHost.verdict
			return result, nil
		}
	}

	result.Verdict = fmt.Sprintf("handed to the host %s, where kube-proxy takes over: Service %s ", call.proxyNode, s.name)
	if s.problem != "" {
		result.Outcome = inspect.Dropped
		result.Verdict += s.problem
		return result, nil
	}
	for _, backend := range firstN(s.backends, maxTracedBackends) {
		traced, err := t.traceBackend(ctx, call, backend)
		if err != nil {
			return traceResult{}, err
		}
		result.Backends = append(result.Backends, traced)
	}
	result.sumUpBackends(len(s.backends))
	return result, nil
}

// traceBackend translates a packet for one backend as kube-proxy would, and traces it from there.
func (t *tracer) traceBackend(ctx context.Context, call serviceCall, backend netip.AddrPort) (traceResult, error) {
	server := t.locate(ctx, backend.Addr())
	p := call.packet
	p.Destination = backend
	fromProxyNode := call.from.kind == endpointNode && call.onClientNode

	switch {
	case server.kind != endpointPod && p.Client.IsValid():
		// The packet does not come back into the switch. Trace it from the pod, so that its egress rules apply.
	case backend.Addr() == p.Source.Addr():
		// A hairpin: the client is its own backend, and sees the packet come from the host.
		p.Side = inspect.FromHost
		p.Client = netip.Addr{}
	case call.nodePort && !fromProxyNode:
		// kube-proxy masquerades the packet, which then has the source that the node's own packets have.
		nodeAddress := call.packet.Destination.Addr()
		fromNode := inspect.Packet{Side: inspect.FromHost, Source: netip.AddrPortFrom(nodeAddress, p.Source.Port())}
		p.Side = inspect.FromGateway
		p.Source = t.sourceInSwitch(call.proxyNode, fromNode)
	case call.from.kind == endpointPod:
		p.Side = inspect.FromGateway
	}
	return t.traceConnection(ctx, call.proxyNode, server, p)
}

// sumUpBackends completes a Service's verdict from the backends that were traced, out of a total.
func (r *traceResult) sumUpBackends(total int) {
	reached := 0
	unknown := 0
	for _, backend := range r.Backends {
		switch {
		case backend.Outcome == inspect.Dropped:
			r.Outcome = inspect.Dropped
		case backend.cutShort:
			unknown++
		default:
			reached++
		}
	}
	r.Verdict += fmt.Sprintf("can reach %d of the %d backends traced", reached, len(r.Backends))
	if total > len(r.Backends) {
		r.Verdict += fmt.Sprintf(", of %d in all", total)
	}
	if unknown > 0 {
		r.Verdict += fmt.Sprintf(", and %d cannot be followed", unknown)
	}
}
