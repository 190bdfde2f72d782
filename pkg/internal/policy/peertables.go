package policy

import (
	"net/netip"
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs/openflow"
)

// peerTables is what the switch's Peer tables hold. They are empty unless a cluster policy has pods for peers.
type peerTables struct {
	inUse      []flows.Direction
	identities identities
	// subnets has those of the other nodes, as of subnetsVersion.
	subnets        map[netip.Prefix]bool
	subnetsVersion int

	// stale has the addresses that may have another identity.
	stale map[netip.Addr]bool
}

func newPeerTables() peerTables {
	return peerTables{identities: newIdentities(), stale: map[netip.Addr]bool{}}
}

func (p *peerTables) touch(addrs ...netip.Addr) {
	if len(p.inUse) == 0 {
		return
	}
	for _, addr := range addrs {
		p.stale[addr] = true
	}
}

// touchAllIdentities is for when who has an address may have changed without an event about that address.
func (s *Store) touchAllIdentities() {
	p := &s.tiers.peers
	if len(p.inUse) == 0 {
		return
	}
	for addr := range p.identities.byAddress {
		p.touch(addr)
	}
	for addr := range s.claims.strongest {
		p.touch(addr)
	}
	for addr := range s.compiled.local {
		p.touch(addr)
	}
}

// updatePeerTables takes the directions that need them. It adds to changed the flows that may differ.
func (s *Store) updatePeerTables(node Node, inUse []flows.Direction, changed map[Part][]openflow.Flow) (c identityChanges) {
	p := &s.tiers.peers
	makeAnew := !slices.Equal(p.inUse, inUse)
	if makeAnew {
		s.touchAllIdentities() // to withdraw what the tables have
		p.inUse = inUse
		s.touchAllIdentities()
	}
	for addr := range p.stale {
		var pod *Pod
		var namespace Labels
		if len(inUse) > 0 {
			pod = s.holder(addr)
		}
		if pod != nil {
			namespace = s.namespaces.objects[pod.Namespace].Labels
		}
		if p.identities.set(addr, pod, namespace, &c) || makeAnew {
			part, all := p.identities.flowsAt(addr, inUse)
			changed[part] = all
		}
	}
	p.stale = map[netip.Addr]bool{}
	if makeAnew || len(inUse) > 0 && node.PeersVersion != p.subnetsVersion {
		p.updateSubnets(node, makeAnew, changed)
	}
	return c
}

func (p *peerTables) updateSubnets(node Node, makeAnew bool, changed map[Part][]openflow.Flow) {
	set := func(subnet netip.Prefix, inUse []flows.Direction) {
		part, all := subnetFlows(subnet, inUse)
		changed[part] = all
	}
	next := map[netip.Prefix]bool{}
	if len(p.inUse) > 0 && node.PeersVersion != 0 {
		for _, subnet := range node.PeerSubnets() {
			next[subnet] = true
			if makeAnew || !p.subnets[subnet] {
				set(subnet, p.inUse)
			}
		}
	}
	for subnet := range p.subnets {
		if !next[subnet] {
			set(subnet, nil)
		}
	}
	p.subnets = next
	p.subnetsVersion = node.PeersVersion
}
