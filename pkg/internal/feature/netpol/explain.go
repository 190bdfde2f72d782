package netpol

import (
	"net/netip"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/pkg/api"
)

func (n *netpol) Decisions(met [2]flows.MetRules) []api.Decision {
	if src := n.source.Load(); src != nil {
		return src.store.Decisions(met)
	}
	return nil
}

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
