package local

import (
	"slices"

	"github.com/plait-net/plait/flows"
	"github.com/plait-net/plait/ovs"
	"github.com/plait-net/plait/ovs/openflow"
	"github.com/plait-net/plait/pkg/internal/engine"
	"github.com/plait-net/plait/pkg/internal/pods"
)

// updatePorts asks for the ports of new and changed pods, and withdraws those of pods that are gone.
func updatePorts(before, now []pods.Pod, wants *engine.Wants) {
	// Both lists are in order, and usually differ in one pod.
	for len(before) > 0 && len(now) > 0 && samePort(before[0], now[0]) {
		before, now = before[1:], now[1:]
	}
	for len(before) > 0 && len(now) > 0 && samePort(before[len(before)-1], now[len(now)-1]) {
		before, now = before[:len(before)-1], now[:len(now)-1]
	}
	gone := map[string]pods.Pod{}
	for _, pod := range before {
		gone[pod.Link] = pod
	}
	for _, pod := range now {
		if old, existed := gone[pod.Link]; !existed || !samePort(old, pod) {
			wants.SetPort(portOf(pod))
		}
		delete(gone, pod.Link)
	}
	for link := range gone {
		wants.RemovePort(link)
	}
}

func samePort(a, b pods.Pod) bool {
	return a.Link == b.Link &&
		a.Index == b.Index &&
		a.Name == b.Name &&
		a.Bandwidth == b.Bandwidth &&
		slices.Equal(a.Addresses, b.Addresses)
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
