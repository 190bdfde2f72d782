package flows

import of "github.com/plait-net/plait/ovs/openflow"

// FirstMeter is the lowest number of Plait's meters. Those below are the operator's.
const FirstMeter of.MeterID = 1000

// firstPodMeter comes after CopyMeters.
const firstPodMeter = FirstMeter + 100

// PodOfMeter returns the port of the pod that a meter limits, and the direction. It returns false for any other meter.
func PodOfMeter(id of.MeterID) (of.Port, Direction, bool) {
	index := id - firstPodMeter
	return of.Port(index / 2), Direction(index % 2), id >= firstPodMeter
}

const (
	// burstsPerSecond makes a burst last longer than TCP's shortest wait before
	// it sends again, 200 ms, so that a connection loses none of its rate by waiting.
	burstsPerSecond = 4
	// leastBurst, in kilobits, holds two packets of 64 KiB. The kernel datapath
	// meters those before it cuts them into segments, and a smaller burst would pass none.
	leastBurst = 1100
)

// LimitedPod is a pod that may have bandwidth limits.
type LimitedPod struct {
	Pod
	// IngressKbps and EgressKbps limit what it receives and sends, in kilobits a second. 0 is no limit.
	IngressKbps, EgressKbps uint32
}

func (p LimitedPod) ingressMeter() of.MeterID { return firstPodMeter + 2*of.MeterID(p.Port) }
func (p LimitedPod) egressMeter() of.MeterID  { return p.ingressMeter() + 1 }

// Flows returns the pod's flows, with its limits. The switch needs its Meters first.
func (p LimitedPod) Flows() []of.Flow {
	send := of.Goto(tableTrack)
	if p.EgressKbps > 0 {
		send = send.Metered(p.egressMeter())
	}
	r := p.flows(send)
	if p.IngressKbps > 0 {
		// This comes after the policies, so that what they deny takes nothing from the pod's rate.
		deliver := of.Do(of.Set(of.EthSrc.MAC(GatewayMAC())), of.Output(p.Port))
		r.add(tableOutput, priorityHigh, of.Where(to(sidePod), regPort.Is(uint64(p.Port))), deliver.Metered(p.ingressMeter()))
	}
	return r.flows
}

// Meters returns the meters that the pod's flows use.
func (p LimitedPod) Meters() map[of.MeterID]of.Meter {
	meters := map[of.MeterID]of.Meter{}
	if p.IngressKbps > 0 {
		meters[p.ingressMeter()] = meterFor(p.IngressKbps)
	}
	if p.EgressKbps > 0 {
		meters[p.egressMeter()] = meterFor(p.EgressKbps)
	}
	return meters
}

func meterFor(kbps uint32) of.Meter {
	return of.Meter{Rate: kbps, Burst: max(kbps/burstsPerSecond, leastBurst)}
}
