package netpol

import (
	"net/netip"

	"github.com/plait-net/plait/flows"
)

func (n *netpol) Isolating(pod netip.Addr, d flows.Direction) (names []string, byLabels bool) {
	if src := n.source.Load(); src != nil {
		return src.store.Isolating(pod, d)
	}
	return nil, false
}

func (n *netpol) PodAt(addr netip.Addr) (name string, listed bool) {
	if src := n.source.Load(); src != nil {
		return src.store.PodAt(addr)
	}
	return "", false
}
