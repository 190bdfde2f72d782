package service

import (
	"cmp"
	"encoding/binary"
	"hash/fnv"
	"math/rand/v2"
	"net/netip"
	"slices"
	"strings"

	"github.com/plait-net/plait/flows"
)

// candidate is an endpoint of one of a Service's ports.
type candidate struct {
	*endpoint
	target netip.AddrPort
	// order is its place among the others on this node.
	order uint64
}

// lastResort reports whether it takes new connections while no endpoint is ready.
func (e *endpoint) lastResort() bool { return e.serving && e.terminating }

// rank is lower for the version of an endpoint that counts, where two slices have it.
func (e *endpoint) rank() int {
	rank := 0
	for _, wanted := range []bool{e.ready, e.lastResort(), e.serving, e.local} {
		rank *= 2
		if !wanted {
			rank++
		}
	}
	return rank
}

// portKey is what a Service's port and a slice's have in common.
type portKey struct {
	name     string
	protocol flows.Protocol
}

// source is a slice, with the number that one of the Service's ports has in it.
type source struct {
	slice  *Slice
	number uint16
}

func sourcesByPort(all []*Slice) map[portKey][]source {
	sources := map[portKey][]source{}
	for _, slice := range all {
		for _, p := range slice.ports {
			key := portKey{p.name, p.protocol}
			sources[key] = append(sources[key], source{slice: slice, number: p.number})
		}
	}
	return sources
}

// candidates has the endpoints of one port and family, each once.
type candidates []candidate

// candidatesOf returns those of the same family as an address. Their order differs from node to node, so that
// the endpoints which get a spare slot do too, and so do those of clients that all use one source port.
func candidatesOf(sources []source, family netip.Addr, node string) candidates {
	var all candidates
	for _, source := range sources {
		for i := range source.slice.endpoints {
			e := &source.slice.endpoints[i]
			if sameFamily(e.address, family) {
				target := netip.AddrPortFrom(e.address, source.number)
				all = append(all, candidate{endpoint: e, target: target, order: orderOf(target, node)})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b candidate) int {
		if a.target == b.target {
			return cmp.Compare(a.rank(), b.rank())
		}
		return cmp.Or(cmp.Compare(a.order, b.order), a.target.Compare(b.target))
	})
	return slices.CompactFunc(all, func(a, b candidate) bool { return a.target == b.target })
}

func orderOf(target netip.AddrPort, node string) uint64 {
	address := target.Addr().As16()
	h := fnv.New64a()
	h.Write(binary.BigEndian.AppendUint16(address[:], target.Port()))
	h.Write([]byte(node))
	// The hash alone would put similar addresses into much the same order on every node.
	return rand.NewPCG(h.Sum64(), h.Sum64()).Uint64()
}

func sameFamily(a, b netip.Addr) bool { return a.Is4() == b.Is4() }

// where returns the endpoints that fit.
func (c candidates) where(fits func(candidate) bool) []netip.AddrPort {
	var targets []netip.AddrPort
	for _, one := range c {
		if fits(one) {
			targets = append(targets, one.target)
		}
	}
	return slices.Clone(targets) // without spare room, since it is kept
}

// cluster returns the backends under the traffic policy Cluster.
func (c candidates) cluster(zone string) *Backends {
	near := c.topology(zone)
	endpoints := c.where(func(one candidate) bool { return one.ready && near(one) })
	if len(endpoints) == 0 {
		endpoints = c.where(candidate.lastResort)
	}
	return &Backends{Endpoints: endpoints}
}

// local returns the backends under the traffic policy Local, which goes by no hint.
func (c candidates) local() *Backends {
	endpoints := c.where(func(one candidate) bool { return one.local && one.ready })
	if len(endpoints) == 0 {
		endpoints = c.where(func(one candidate) bool { return one.local && one.lastResort() })
	}
	anyUsable := slices.ContainsFunc(c, func(one candidate) bool { return one.ready || one.lastResort() })
	return &Backends{Endpoints: endpoints, Drop: len(endpoints) == 0 && anyUsable}
}

// serving returns those that a UDP socket may stay with.
func (c candidates) serving() []netip.AddrPort {
	return c.where(func(one candidate) bool { return one.ready || one.serving })
}

// topology returns the test for the endpoints that this node should use.
func (c candidates) topology(zone string) func(candidate) bool {
	hasNodeHints := func(one candidate) bool { return one.hasNodeHints }
	forThisNode := func(one candidate) bool { return one.hintedHere }
	if c.canFollow(hasNodeHints, forThisNode) {
		return forThisNode
	}
	listed := "," + zone + ","
	hasZoneHints := func(one candidate) bool { return one.zoneHints != "" }
	forThisZone := func(one candidate) bool { return strings.Contains(one.zoneHints, listed) }
	if zone != "" && c.canFollow(hasZoneHints, forThisZone) {
		return forThisZone
	}
	return func(candidate) bool { return true }
}

// canFollow reports whether all ready endpoints have a kind of hint, and one of them is meant for us.
func (c candidates) canFollow(hasHint, isForUs func(candidate) bool) bool {
	found := false
	for _, one := range c {
		if one.ready && !hasHint(one) {
			return false
		}
		found = found || one.ready && isForUs(one)
	}
	return found
}
