package overlay

import (
	"maps"
	"net/netip"
	"sync"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/plan"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// limits has the MTU of each destination that takes less than some pod here can send. While all
// MTUs agree there is none. The switch hands larger packets to the host, whose routes have the same limits.
type limits struct {
	// found has those that were read from the switch.
	found map[netip.Prefix]int
	// pods has the local addresses that have a limit.
	pods []netip.Prefix

	mu      sync.Mutex
	mtus    map[netip.Prefix]int
	version int
}

func newLimits() *limits { return &limits{mtus: map[netip.Prefix]int{}} }

func (l *limits) adopt(found []openflow.Flow) {
	l.found = map[netip.Prefix]int{}
	for _, flow := range found {
		if limit, ok := flows.SizeLimitOf(flow); ok {
			l.found[limit.Destination] = limit.MTU
		}
	}
}

// set takes a destination's MTU, or 0 for none, and returns the flows that this needs.
func (l *limits) set(destination netip.Prefix, mtu int, p plan.Plan) []openflow.Flow {
	if mtu >= p.LargestMTU {
		mtu = 0
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.mtus[destination] != mtu {
		l.version++
	}
	if mtu == 0 {
		delete(l.mtus, destination)
		return nil
	}
	l.mtus[destination] = mtu
	return flows.SizeLimit{Destination: destination, MTU: mtu, Userspace: p.Datapath == ovs.Userspace}.Flows()
}

// setPods limits the local pods whose MTU is not the largest.
func (l *limits) setPods(list []pods.Pod, p plan.Plan, wants *engine.Wants) {
	owner := func(addr netip.Prefix) engine.Owner { return engine.Owner{Kind: "the size limit of", Prefix: addr} }
	for _, addr := range l.pods {
		wants.SetFlows(owner(addr), l.set(addr, 0, p))
	}
	l.pods = nil
	for _, pod := range list {
		for _, addr := range pod.Addresses {
			prefix := netip.PrefixFrom(addr, addr.BitLen())
			if limit := l.set(prefix, pod.MTU, p); limit != nil {
				wants.SetFlows(owner(prefix), limit)
				l.pods = append(l.pods, prefix)
			}
		}
	}
}

// state returns whether there are any limits, and a number that rises when they change.
func (l *limits) state() (exist bool, version int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.mtus) > 0, l.version
}

// all returns them with that number. It may be called on any goroutine.
func (l *limits) all() (mtus map[netip.Prefix]int, version int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return maps.Clone(l.mtus), l.version
}

// podMTUs returns the smallest and the largest MTU of some pods, or zeros for none.
func podMTUs(list []pods.Pod) (smallest, largest int) {
	for _, pod := range list {
		if smallest == 0 || pod.MTU < smallest {
			smallest = pod.MTU
		}
		largest = max(largest, pod.MTU)
	}
	return smallest, largest
}
