package local

import (
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// ports has, by link, the pods whose ports the engine has been asked for.
type ports map[string]pods.Pod

// update asks for the ports of new and changed pods, and withdraws those of pods that are gone.
func (p *ports) update(list []pods.Pod, wants *engine.Wants) {
	old := *p
	next := make(ports, len(list))
	for _, pod := range list {
		next[pod.Link] = pod
		if before, existed := old[pod.Link]; !existed || !samePort(before, pod) {
			wants.SetPort(portOf(pod))
		}
	}
	for link := range old {
		if _, exists := next[link]; !exists {
			wants.RemovePort(link)
		}
	}
	*p = next
}

func samePort(a, b pods.Pod) bool {
	return a.Index == b.Index && a.Name == b.Name && a.Bandwidth == b.Bandwidth && slices.Equal(a.Addresses, b.Addresses)
}

func portOf(pod pods.Pod) engine.Port {
	limited := func(number openflow.Port) flows.LimitedPod {
		return flows.LimitedPod{
			Pod:         flows.Pod{Port: number, Addresses: pod.Addresses},
			IngressKbps: pod.Bandwidth.IngressKbps,
			EgressKbps:  pod.Bandwidth.EgressKbps,
		}
	}
	return engine.Port{
		Row:         ovs.Port{Name: pod.Link, Device: pod.Index},
		Description: "pod " + pod.String(),
		Flows: func(number openflow.Port, metered bool) []openflow.Flow {
			if metered {
				return limited(number).Flows()
			}
			return limited(number).Pod.Flows()
		},
		Meters: func(number openflow.Port) map[openflow.MeterID]openflow.Meter { return limited(number).Meters() },
	}
}
