package policy

import (
	"cmp"
	"net/netip"
	"slices"
)

// claims has the pods that report each address. Nearly all addresses have one, which so takes no slice.
type claims struct {
	strongest map[netip.Addr]*Pod
	weaker    map[netip.Addr][]*Pod
}

func newClaims() claims {
	return claims{strongest: map[netip.Addr]*Pod{}, weaker: map[netip.Addr][]*Pod{}}
}

func (c claims) add(addr netip.Addr, pod *Pod) {
	if c.strongest[addr] == nil {
		c.strongest[addr] = pod
		return
	}
	c.set(addr, append(c.at(addr), pod))
}

func (c claims) remove(addr netip.Addr, pod *Pod) {
	c.set(addr, slices.DeleteFunc(c.at(addr), func(claimant *Pod) bool { return claimant == pod }))
}

func (c claims) at(addr netip.Addr) []*Pod {
	if c.strongest[addr] == nil {
		return nil
	}
	return append(c.weaker[addr], c.strongest[addr])
}

func (c claims) set(addr netip.Addr, pods []*Pod) {
	delete(c.strongest, addr)
	delete(c.weaker, addr)
	if len(pods) == 0 {
		return
	}
	last := len(pods) - 1
	strongest := slices.Index(pods, slices.MaxFunc(pods, byStrengthOfClaim))
	pods[strongest], pods[last] = pods[last], pods[strongest]
	c.strongest[addr] = pods[last]
	if last > 0 {
		c.weaker[addr] = pods[:last]
	}
}

// byStrengthOfClaim prefers the newer of two pods. One that is ending may still report an address that another has by now.
func byStrengthOfClaim(a, b *Pod) int {
	switch {
	case a.Leaving && !b.Leaving:
		return -1
	case b.Leaving && !a.Leaving:
		return +1
	}
	return cmp.Or(cmp.Compare(a.Created, b.Created), cmp.Compare(a.Name, b.Name))
}
