package flows

import of "github.com/plait-net/plait/ovs/openflow"

// WirePort is the port of a wire, on a node.
type WirePort struct {
	Node Node
	Wire Wire
	Port of.Port
	// MAC is that of the node's link, for WireDirect.
	MAC of.MAC
	// Flannel is true of the tunnel that also serves WireFlannel.
	Flannel bool
}

// Flows returns those that name the port.
func (w WirePort) Flows() []of.Flow {
	r := &rules{cookie: KindPipeline.Cookie()}
	switch w.Wire {
	case WireDirect:
		w.classify(r, w.enter())
		w.output(r, w.Wire, of.Set(of.EthSrc.MAC(w.MAC)))
	case WireEncrypted:
		w.classify(r, w.enter())
		// The host ignores frames for another address, so these go nowhere if nothing passes them on to WireGuard.
		w.output(r, w.Wire, of.Set(of.EthDst.MAC(NextHopMAC())))
	default:
		w.tunnel(r)
	}
	return r.flows
}

func (w WirePort) tunnel(r *rules) {
	overlay := of.TunID.Is(tunnelID)
	w.classify(r, enter(sideTunnel), overlay)
	// Peers know us by Address, whichever source our routes prefer.
	source := familyOf(w.Node.Address).tunSrc.Addr(w.Node.Address)
	w.output(r, w.Wire, of.Set(source), of.Set(overlay))
	if w.Flannel {
		w.output(r, WireFlannel, of.Set(overlay))
	}
}

// enter has a packet treated like one from a tunnel, and tells Guard where it really came from.
func (w WirePort) enter() of.Instructions {
	return of.Do(of.Set(from(sideTunnel)), of.Set(w.Wire.entry())).Goto(tableGuard)
}

// classify admits packets only for our own subnets, so none can go back to a peer.
func (w WirePort) classify(r *rules, enter of.Instructions, more ...of.Term) {
	for _, subnet := range w.Node.Subnets {
		f := familyOf(subnet.Addr())
		forUs := append([]of.Term{inPort(w.Port), f.packets(), f.dst.Prefix(subnet)}, more...)
		r.add(tableClassify, priorityNormal, of.Where(forUs...), enter)
	}
	r.drop(tableClassify, priorityLow, of.Where(inPort(w.Port)), dropMisdirected)
}

func (w WirePort) output(r *rules, wire Wire, first ...of.Action) {
	actions := append(first,
		// A packet mark would pass to the outer packet, where kube-proxy's asks for masquerade.
		of.Set(of.PktMark.Is(0)),
		// The kernel reuses a packet that is too big for its "too big" answer, which would inherit the connection.
		of.ClearConntrack(),
		of.Output(w.Port),
	)
	r.add(tableOutput, priorityNormal, of.Where(to(wire.side())), of.Do(actions...))
}
