package flows

import of "github.com/plait-net/plait/ovs/openflow"

// state matches tracked packets by the conntrack bits that are set and clear.
func state(set, unset uint64) of.Term {
	return of.CTState.Masked(of.CTTracked|set, of.CTTracked|set|unset)
}

// track sends the packets of the node's address families through conntrack, which translates known connections.
func (n Node) track(r *rules) {
	for _, subnet := range n.Subnets {
		r.add(tableTrack, priorityNormal, of.Where(familyOf(subnet.Addr()).packets()), of.Do(of.TrackNAT(Zone, tableSteer)))
	}
	r.drop(tableTrack, priorityMiss, everything, dropUnsupported)
}

// steer returns replies to the host if their connection came through it, so that
// kube-proxy can undo its translation. That must not require +est, which ICMP errors lack.
func (n Node) steer(r *rules) {
	r.drop(tableSteer, priorityOverride, of.Where(state(of.CTInvalid, 0)), dropInvalid)
	for _, s := range []side{sidePod, sideTunnel} {
		replies := of.Where(from(s), state(of.CTReply, 0), marked(originGateway))
		r.add(tableSteer, priorityNormal, replies, toGateway(tableOutput))
		// The host must see both directions of these, or it finds them invalid.
		ofUnknownOrigin := of.Where(from(s), state(0, of.CTNew), marked(originUnknown))
		r.add(tableSteer, priorityNormal, ofUnknownOrigin, toGateway(tableOutput))
	}
	// Replies pass every policy, so there must be none to a call that policy has not let through.
	r.drop(tableSteer, priorityHigh, of.Where(state(of.CTReply, 0), marked(originUnjudged)), dropDeniedReply)
	untranslated := of.Where(from(sidePod), state(0, of.CTReply), marked(originDirect))
	r.add(tableSteer, priorityLow, untranslated, of.Goto(tableService))
	r.add(tableSteer, priorityMiss, everything, of.Goto(tableRoute))
}

// commit marks each connection with its origin, for steer. One whose origin changes is marked
// again: a UDP socket may talk to a pod directly, and then to the same pod through a Service.
func (n Node) commit(r *rules) {
	isNew := state(of.CTNew, 0)
	isForward := state(of.CTEstablished, of.CTReply)
	for _, subnet := range n.Subnets {
		f := familyOf(subnet.Addr())
		packets := func(s side, more ...of.Term) of.Match { return of.Where(append(more, f.packets(), from(s))...) }

		r.add(tableCommit, priorityNormal, packets(sideGateway, isNew), mark(originGateway))
		for _, direct := range []origin{originDirect, originNoService} {
			r.add(tableCommit, priorityNormal, packets(sideGateway, isForward, marked(direct)), mark(originGateway))
		}
		r.add(tableCommit, priorityHigher, packets(sidePod, state(0, of.CTReply), marked(originUnjudged)), mark(originService))
		r.add(tableCommit, priorityHigh, packets(sideGateway, isNew, marked(originUnknown)), of.Goto(tableOutput))
		for _, s := range []side{sidePod, sideTunnel} {
			r.add(tableCommit, priorityNormal, packets(s, isNew), mark(originDirect))
			r.add(tableCommit, priorityNormal, packets(s, isForward, marked(originGateway)), mark(originDirect))
			// The userspace datapath forgets its connections when it restarts. What
			// it then first sees may be a Service's reply, which only the host can translate.
			midStream := packets(s, to(sidePod), isNew, of.IPProto.Is(uint64(TCP)), of.TCPFlags.Masked(0, tcpSYN))
			r.add(tableCommit, priorityHigh, midStream, mark(originUnknown, of.Set(to(sideGateway))))
		}
	}
	r.add(tableCommit, priorityHigher, of.Where(marked(originService)), of.Goto(tableOutput))
	r.add(tableCommit, priorityMiss, everything, of.Goto(tableOutput))
	r.add(tableCollision, priorityMiss, everything, of.Goto(tableOutput))
}

const tcpSYN = 0x002

// mark records a connection with its origin, does more actions, and passes the packet on.
func mark(o origin, more ...of.Action) of.Instructions {
	commit := of.Commit(Zone, of.Set(marked(o)))
	return of.Do(append([]of.Action{commit}, more...)...).Goto(tableOutput)
}
