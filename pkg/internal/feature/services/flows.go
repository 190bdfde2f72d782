package services

import (
	"math"
	"net/netip"
	"reflect"
	"slices"
	"strconv"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/plan"
	"github.com/plait-net/plait/pkg/internal/service"
)

var (
	adoptedOwner = engine.Owner{Kind: "the Services that were found"}
	nodeOwner    = engine.Owner{Kind: "what all Services need"}
)

func serviceOwner(name string) engine.Owner { return engine.Owner{Kind: "Service " + name} }

func slotsOwner(size int) engine.Owner {
	return engine.Owner{Kind: "the slots for " + strconv.Itoa(size) + " endpoints"}
}

// switchFlows knows which flows the engine has been asked for.
type switchFlows struct {
	// subnets are the node's. The switch carries no other family.
	subnets []netip.Prefix
	node    flows.ServiceNode
	// sizes counts the frontends that have each number of endpoints.
	sizes map[int]int

	// switchRead is true once it is known what the switch held, and inherited if that was a pipeline.
	switchRead, inherited bool
	// hasAdopted is true while flows that were found stand in for the Services.
	hasAdopted bool
}

// Adopt keeps the Services that the switch holds, until the real ones are known.
func (s *services) Adopt(_ *engine.Inputs, found []openflow.Flow, wants *engine.Wants) {
	adopted := make([]openflow.Flow, 0, len(found))
	var frontends []service.Key
	for _, flow := range found {
		if flows.KindOf(flow.Cookie) == flows.KindService {
			adopted = append(adopted, flow)
		}
		if address, protocol, ok := flows.FrontendOf(flow); ok {
			frontends = append(frontends, service.Key{Address: address, Protocol: protocol})
		}
	}
	s.sweeper.noteFormer(frontends)
	s.host.sweeper.noteFormer(frontends)
	s.flows.switchRead = true
	s.flows.inherited = len(found) > 0
	if s.watch != nil && s.phase == waiting {
		s.flows.hasAdopted = len(adopted) > 0
		wants.SetFlows(adoptedOwner, adopted)
	}
}

func (f *switchFlows) dropAdopted(wants *engine.Wants) {
	wants.SetFlows(adoptedOwner, nil)
	f.hasAdopted = false
}

func (f *switchFlows) followSubnets(subnets []netip.Prefix) (changed bool) {
	changed = !slices.Equal(f.subnets, subnets)
	f.subnets = subnets
	return changed
}

// wantNode sets the flows that depend on no Service.
func (f *switchFlows) wantNode(p plan.Plan, phase phase, wants *engine.Wants) {
	node := flows.ServiceNode{
		Subnets:     p.Subnets,
		Userspace:   p.Datapath == ovs.Userspace,
		Translating: phase == translating || f.hasAdopted,
	}
	if !reflect.DeepEqual(node, f.node) {
		f.node = node
		wants.SetFlows(nodeOwner, node.Flows())
	}
}

// rebuild is for when the subnets have changed.
func (f *switchFlows) rebuild(all []*service.Served, wants *engine.Wants) {
	for _, served := range all {
		wants.SetFlows(serviceOwner(served.Name), f.translate(served).Flows())
	}
}

func (f *switchFlows) apply(change service.Change, wants *engine.Wants) {
	var wanted []openflow.Flow
	if change.New != nil {
		wanted = f.translate(change.New).Flows()
		f.countSizes(change.New, +1, wants)
	}
	if change.Old != nil {
		f.countSizes(change.Old, -1, wants)
	}
	wants.SetFlows(serviceOwner(subject(change).Name), wanted)
}

// countSizes keeps the slots of the sizes that are in use.
func (f *switchFlows) countSizes(served *service.Served, step int, wants *engine.Wants) {
	if f.sizes == nil {
		f.sizes = map[int]int{}
	}
	for _, frontend := range served.Frontends {
		size := len(frontend.Backends.Endpoints)
		if f.sizes[size] == 0 {
			wants.SetFlows(slotsOwner(size), flows.SlotFlows(size))
		}
		f.sizes[size] += step
		if f.sizes[size] == 0 {
			wants.SetFlows(slotsOwner(size), nil)
			delete(f.sizes, size)
		}
	}
}

// translate groups a Service's frontends by their backends.
func (f *switchFlows) translate(served *service.Served) flows.Service {
	result := flows.Service{UID: served.UID}
	poolOf := map[*service.Backends]int{}
	for _, frontend := range served.Frontends {
		gateway, carried := f.gatewayFor(frontend.Address.Addr())
		if !carried {
			continue
		}
		i, exists := poolOf[frontend.Backends]
		if !exists {
			i = len(result.Pools)
			poolOf[frontend.Backends] = i
			result.Pools = append(result.Pools, newPool(frontend, served.Affinity, gateway))
		}
		pool := &result.Pools[i]
		pool.Frontends = append(pool.Frontends, flows.Frontend{Address: frontend.Address, Sources: frontend.SourceRanges})
	}
	return result
}

func newPool(frontend service.Frontend, affinity uint32, gateway netip.Addr) flows.Pool {
	backends := frontend.Backends
	if len(backends.Endpoints) == 0 && !backends.Drop {
		refusing := netip.AddrPortFrom(gateway, flows.RefusingPort)
		return flows.Pool{Protocol: frontend.Protocol, Endpoints: []netip.AddrPort{refusing}}
	}
	// A flow's timeout has 16 bits.
	return flows.Pool{Protocol: frontend.Protocol, Endpoints: backends.Endpoints, Affinity: uint16(min(affinity, math.MaxUint16))}
}

// gatewayFor returns false if the node's pods lack the family of an address.
func (f *switchFlows) gatewayFor(addr netip.Addr) (netip.Addr, bool) {
	for _, subnet := range f.subnets {
		if subnet.Addr().Is4() == addr.Is4() {
			return flows.Gateway(subnet), true
		}
	}
	return netip.Addr{}, false
}
