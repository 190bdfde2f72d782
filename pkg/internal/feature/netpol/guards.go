package netpol

import (
	"net/netip"

	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// guards knows which local addresses have flows of one kind.
type guards struct {
	have map[netip.Addr]bool
}

// set makes each address's flows the guard of its pod's port, so that no pod is ever on the switch without them.
func (g *guards) set(kind string, byAddress map[netip.Addr][]openflow.Flow, local []pods.Pod, wants *engine.Wants) {
	for addr := range g.have {
		if byAddress[addr] == nil {
			wants.SetFlows(engine.OwnerAt(kind, addr), nil)
		}
	}
	g.have = map[netip.Addr]bool{}
	for _, pod := range local {
		for _, addr := range pod.Addresses {
			if guard := byAddress[addr]; guard != nil {
				wants.SetGuard(engine.OwnerAt(kind, addr), pod.Link, guard)
				g.have[addr] = true
			}
		}
	}
}
