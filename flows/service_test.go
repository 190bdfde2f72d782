package flows

import (
	"net/netip"
	"slices"
	"testing"

	of "github.com/plait-net/plait/ovs/openflow"
)

func endpoints(count int) (list []netip.AddrPort) {
	for i := range count {
		list = append(list, netip.AddrPortFrom(netip.AddrFrom4([4]byte{10, 244, byte(2 + i>>8), byte(i)}), 8080))
	}
	return list
}

func TestSlotsAreSharedFairlyAndStayFew(t *testing.T) {
	total := 0
	for count := 2; count <= mostSlotted; count++ {
		// The lowest slots need no flow.
		shares := slices.Repeat([]int{1}, count)
		for _, flow := range SlotFlows(count) {
			index, _ := flow.Instructions.Sets(regEndpoint)
			shares[index.Uint()]++
			total++
		}
		least, most := slices.Min(shares), slices.Max(shares)
		if slots := count + len(SlotFlows(count)); slots != 1<<slotBits(count) || 8*most > 9*least {
			t.Errorf("%d endpoints share %d slots as %v", count, slots, shares)
		}
	}
	if total > 4500 {
		t.Errorf("all sizes together take %d flows", total)
	}
}

func TestFrontendsCanBeReadBackFromTheirFlows(t *testing.T) {
	for _, protocol := range []Protocol{TCP, UDP, SCTP} {
		for _, address := range []netip.AddrPort{addrPort("10.96.0.1:443"), addrPort("[fd00:96::a]:53")} {
			pool := Pool{Protocol: protocol, Frontends: []Frontend{{Address: address}}, Endpoints: endpoints(2)}
			found := 0
			for _, flow := range (Service{UID: "uid", Pools: []Pool{pool}}).Flows() {
				if read, readProtocol, ok := FrontendOf(flow); ok && read == address && readProtocol == protocol {
					found++
				}
			}
			if found != 1 {
				t.Errorf("%s of protocol %d is read back %d times", address, protocol, found)
			}
		}
	}
}

func TestAffinityKeysStayWithTheirEndpointsAndNeverRepeat(t *testing.T) {
	remembered := func(list []netip.AddrPort) map[of.Flow]bool {
		found := map[of.Flow]bool{}
		for _, flow := range (Service{UID: "uid", Pools: []Pool{{Protocol: TCP, Endpoints: list, Affinity: 60}}}).Flows() {
			if _, ok := flow.Match.Get(regRemembered); ok {
				found[flow] = true
			}
		}
		return found
	}
	all := remembered(endpoints(5))
	rest := remembered(endpoints(5)[1:])
	for flow := range rest {
		if !all[flow] || len(rest) != 4 {
			t.Errorf("without the first endpoint, %s is new among %d", flow, len(rest))
		}
	}
	keys := affinityKeys{}
	first := keys.next(endpoints(1)[0])
	if second := keys.next(endpoints(1)[0]); second == first {
		t.Error("two endpoints with one hash get one key")
	}
}
