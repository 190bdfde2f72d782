package service

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
)

// claim is a Service's wish for a frontend. Only the API server's own addresses and ports are sure to be unique.
type claim struct {
	service string
	created int64
	kind    Kind
}

// compare puts the claim that wins first.
func (c claim) compare(other claim) int {
	return cmp.Or(cmp.Compare(c.kind, other.kind), cmp.Compare(c.created, other.created), cmp.Compare(c.service, other.service))
}

// claims has those on each key, in the order of claim.compare.
type claims map[Key][]claim

// winners has the claim that won each of some keys at an earlier time. It is zero for a key that had none.
type winners map[Key]claim

func (c claims) winner(key Key) claim {
	if all := c[key]; len(all) > 0 {
		return all[0]
	}
	return claim{}
}

// note adds the present winner of a key to before, unless that has the key.
func (c claims) note(key Key, before winners) {
	if _, noted := before[key]; !noted {
		before[key] = c.winner(key)
	}
}

func (c claims) add(wish *wish, before winners) {
	for key, own := range wish.claims {
		c.note(key, before)
		if at, found := slices.BinarySearchFunc(c[key], own, claim.compare); !found {
			c[key] = slices.Insert(c[key], at, own)
		}
	}
}

func (c claims) remove(wish *wish, before winners) {
	for key, own := range wish.claims {
		c.note(key, before)
		if at, found := slices.BinarySearchFunc(c[key], own, claim.compare); found {
			c[key] = slices.Delete(c[key], at, at+1)
		}
		if len(c[key]) == 0 {
			delete(c, key)
		}
	}
}

// affected yields the Services that claim a key whose winner has changed.
func (c claims) affected(before winners) func(func(string) bool) {
	return func(yield func(string) bool) {
		for key, winner := range before {
			if winner == c.winner(key) {
				continue
			}
			for _, claim := range c[key] {
				if !yield(claim.service) {
					return
				}
			}
		}
	}
}

// wish is a Service with all frontends that it asks for.
type wish struct {
	*Served
	service *Service
}

// claims yields a claim for each frontend. A cluster IP is claimed even if it is not served, so that nobody else gets it.
func (w *wish) claims(yield func(Key, claim) bool) {
	of := func(kind Kind) claim { return claim{service: w.Name, created: w.service.created, kind: kind} }
	for _, clusterIP := range w.service.clusterIPs {
		for _, p := range w.service.ports {
			if !yield(Key{Address: netip.AddrPortFrom(clusterIP, p.number), Protocol: p.protocol}, of(ClusterIP)) {
				return
			}
		}
	}
	for _, frontend := range w.Frontends {
		if frontend.Kind != ClusterIP && !yield(frontend.Key, of(frontend.Kind)) {
			return
		}
	}
}

// grant returns a Service with the frontends that it wins, each once.
func (c claims) grant(wish *wish) *Served {
	granted := *wish.Served
	granted.Frontends = make([]Frontend, 0, len(wish.Frontends))
	taken := map[Key]bool{}
	for _, frontend := range wish.Frontends {
		switch winner := c.winner(frontend.Key); {
		case winner.service != wish.Name:
			granted.Problem = cmp.Or(granted.Problem,
				fmt.Sprintf("its address %s is refused, since Service %s has that", frontend.Key, winner.service))
		case winner.kind == frontend.Kind && !taken[frontend.Key]:
			taken[frontend.Key] = true
			granted.Frontends = append(granted.Frontends, frontend)
		}
	}
	if len(granted.Frontends) == len(wish.Frontends) {
		return wish.Served // as nearly always, and it saves a copy
	}
	return &granted
}
