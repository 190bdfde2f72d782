package cli

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/plait-net/plait/pkg/api"
	"github.com/plait-net/plait/pkg/internal/inspect"
)

// noBackend completes the sentence "Service NAME ...".
const noBackend = "has no ready backend"

// hostCall is a packet to a Service, as a host's proxy gets it. That is kube-proxy, or Plait's table in its place.
type hostCall struct {
	*service
	from   endpoint
	packet inspect.Packet
	// proxyNode is the node whose host translates the packet.
	proxyNode string
	// onClientNode is true if the packet comes from proxyNode, or first meets the cluster there.
	onClientNode bool
}

// traceInHost traces a packet to the host, and from there to each backend, as the host's proxy would send it on.
func (t *tracer) traceInHost(ctx context.Context, from, to endpoint, p inspect.Packet, s *service) (traceResult, error) {
	clientNode, err := t.nameOf(ctx, from.node)
	if err != nil {
		return traceResult{}, err
	}
	call := hostCall{service: s, from: from, packet: p, proxyNode: clientNode, onClientNode: true}
	if s.frontend.Kind == inspect.NodePort {
		call.proxyNode = to.node
		call.onClientNode = to.node == clientNode
	}
	result := traceResult{Outcome: inspect.ToHost, Source: p.Source, Destination: p.Destination, Service: s.name}

	if from.kind == endpointPod {
		// A host that applies egress rules does so once: to the backend's address if it translates
		// the packet, and otherwise to the node port. Beside a switch that serves Services, none does.
		if call.onClientNode && !s.fromAgent() {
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
		if call.keepsSource() && !t.inPodSubnet(p.Destination.Addr()) {
			call.packet.Source = netip.AddrPortFrom(t.hostAddress(clientNode, p.Source.Addr()), p.Source.Port())
		}
	}

	result.Verdict = fmt.Sprintf("handed to the host %s, where %s takes over: Service %s ", call.proxyNode, call.proxy(), s.name)
	if obstacle := call.obstacle(); obstacle != "" {
		result.Outcome = inspect.Dropped
		result.Verdict += obstacle
		return result, nil
	}
	backends := call.backends().Endpoints
	for _, backend := range firstN(backends, maxTracedBackends) {
		traced, err := t.traceBackend(ctx, call, backend)
		if err != nil {
			return traceResult{}, err
		}
		result.Backends = append(result.Backends, traced)
	}
	result.sumUpBackends(len(backends))
	return result, nil
}

// hostAddress returns the address under which a node masquerades its pod, or else the pod's if that is not known.
func (t *tracer) hostAddress(nodeName string, pod netip.Addr) netip.Addr {
	for _, node := range t.nodes {
		if node.Name == nodeName && node.Address.Is4() == pod.Is4() {
			return node.Address
		}
	}
	return pod
}

func (c hostCall) proxy() string {
	if c.mode == api.ServicesForAll {
		return "Plait's table plait-services"
	}
	return "kube-proxy"
}

// keepsSource is true for a client from elsewhere under externalTrafficPolicy Local.
func (c hostCall) keepsSource() bool {
	fromElsewhere := c.from.kind == endpointOutside || !c.onClientNode
	return fromElsewhere && c.frontend.Outside != nil
}

// masquerades reports whether the proxy gives a packet that it forwards the source of the node's own packets.
func (c hostCall) masquerades() bool {
	fromProxyNode := c.from.kind == endpointNode && c.onClientNode
	switch {
	case fromProxyNode, c.keepsSource():
		return false
	case c.frontend.Kind == inspect.ClusterIP:
		return c.mode == api.ServicesForAll
	}
	// Only an agent tells the traffic policy.
	return c.fromAgent() || c.frontend.Kind == inspect.NodePort
}

func (c hostCall) backends() api.Backends {
	if c.keepsSource() {
		return *c.frontend.Outside
	}
	return c.frontend.Backends
}

// obstacle completes the sentence "Service NAME ...", if the call reaches no backend.
func (c hostCall) obstacle() string {
	source := c.packet.Source.Addr()
	ranges := c.frontend.SourceRanges
	switch backends := c.backends(); {
	case c.missingPort != "":
		return "has no " + c.missingPort
	case len(ranges) > 0 && !slices.ContainsFunc(ranges, func(prefix netip.Prefix) bool { return prefix.Contains(source) }):
		return fmt.Sprintf("drops it, since %s is not in its loadBalancerSourceRanges", source)
	case backends.Drop:
		return "drops it, since its traffic policy is Local, and only other nodes have endpoints"
	case len(backends.Endpoints) == 0:
		return noBackend
	}
	return ""
}

// traceBackend translates a packet for one backend as the host's proxy would, and traces it from there.
func (t *tracer) traceBackend(ctx context.Context, call hostCall, backend netip.AddrPort) (traceResult, error) {
	server := t.locate(ctx, backend.Addr())
	p := call.packet
	p.Destination = backend

	switch {
	case server.kind != endpointPod && p.Client.IsValid():
		// The packet does not come back into the switch. Trace it from the pod, so that its egress rules apply.
	case backend.Addr() == p.Source.Addr():
		// A hairpin: the client is its own backend, and sees the packet come from the host.
		p.Side = inspect.FromHost
		p.Client = netip.Addr{}
	case call.masquerades():
		called := call.packet.Destination.Addr()
		fromNode := inspect.Packet{Side: inspect.FromHost, Source: netip.AddrPortFrom(called, p.Source.Port())}
		p.Side = inspect.FromGateway
		p.Source = t.sourceInSwitch(call.proxyNode, fromNode)
	case call.from.kind == endpointPod, call.keepsSource():
		p.Side = inspect.FromGateway
	}
	return t.traceConnection(ctx, call.proxyNode, server, p)
}
